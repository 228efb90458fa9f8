"""Checks each layer of one recording against float64, so that a trace can speak for itself."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from divergence.diagnosis.experiments import Doctor, Symptom
from divergence.diagnosis.noise_floor import Reference, has_kinks
from divergence.diagnosis.pair import Index, is_poisoned
from divergence.diagnosis.verdict import listed
from divergence.errors import ReplayError
from divergence.numerics.formats import Array, coarsest
from divergence.numerics.limits import Limit
from divergence.numerics.measure import measure
from divergence.numerics.pattern import pattern
from divergence.sides.opening import Session
from divergence.terms import Slot
from divergence.trace.schema import NESTED, Call, Check, Entry, Recording, SideInfo, Store


class SelfCheck:
    """Fills in the recording's checks and diagnoses. It must be the session's last pass."""

    def __init__(self, session: Session, info: SideInfo, recording: Recording, store: Store) -> None:
        self._session, self._info, self._store, self._index = session, info, store, Index(recording)
        self._tf32_seen = False

    def run(self, skip_root: bool = False) -> None:
        recording = self._index.recording
        failures: dict[str, list[str]] = {}
        for call in recording.calls[skip_root:]:
            try:
                self._check(call)
                call.checked = True
            except ReplayError as error:
                failures.setdefault(str(error), []).append(call.layer)
        for reason, layers in failures.items():
            recording.notes.append(f"No float64 check for {listed(layers)}: {reason}.")

    def _check(self, call: Call) -> None:
        made = {phase: self._index.made.get((call.key, phase), []) for phase in ("forward", "backward")}
        if not any(made.values()):
            return
        if NESTED in call.ops:
            raise ReplayError("its fast path skips padded positions, which float64 does not")
        if "_cudnn_rnn" in call.ops and call.training and call.arguments.get("dropout", "0.0") != "0.0":
            raise ReplayError("its dropout is hidden inside cuDNN")
        reference = Reference(self._session, call.key, bool(made["backward"]))
        entries = [
            e for found in made.values() for e in found if e.slot in reference.values and e.role != "index"
        ]
        dtype = coarsest([call.dtype, call.inner]) or "float32"
        nominal = Limit.nominal(dtype)
        errors = {
            e.slot: measure(reference.values[e.slot], self._store.get(e.tensor), screen=nominal.worst)
            for e in entries
        }
        suspects = {slot: error for slot, error in errors.items() if not nominal.admits(error)}
        limits = reference.limits(suspects, dtype, has_kinks(call.ops))
        for entry in entries:
            entry.check = Check(errors[entry.slot], limits.get(entry.slot, nominal))
        for phase in made:
            if failed := [e for e in entries if e.phase == phase and e.check and e.check.failed]:
                self._diagnose(call, phase, failed, reference.values)
        if not call.builtin and made["forward"]:
            with suppress(ReplayError):
                call.gain = reference.gain()

    def _diagnose(self, call: Call, phase: str, failed: list[Entry], truth: dict[Slot, Array]) -> None:
        wrong = {entry.slot: self._store.get(entry.tensor) for entry in failed}
        checks = {entry.slot: entry.check for entry in failed if entry.check}
        first, slot = failed[0], failed[0].slot
        doctor = Doctor(
            self._session,
            self._info,
            Symptom(call, phase, wrong, [truth], {s: c.limit for s, c in checks.items()}),
        )
        if self._tf32_seen and (quick := doctor.tf32_only()):
            call.diagnoses.append(quick)
            return
        inherited = any(c.error.nonfinite for c in checks.values()) and is_poisoned(
            self._index, self._store, call.key, phase
        )
        diagnosis = None if inherited else doctor.diagnose()
        if diagnosis is None or not (diagnosis.reproduced or diagnosis.spread):
            for entry in failed:
                entry.check = None
            if diagnosis is None:
                return
            raise ReplayError("running it again on its own gives another result")
        self._tf32_seen |= diagnosis.tf32
        error, limit = measure(truth[slot], wrong[slot], ulp=True), checks[slot].limit
        first.check = Check(error, limit)
        where = None if error.mismatched else pattern(truth[slot], wrong[slot], error, limit)
        call.diagnoses.append(replace(diagnosis, pattern=where))
