"""Checks each layer of one recording against float64, so that a trace can speak for itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from divergence.diagnosis.checks.noise_floor import NoiseFloor, Values
from divergence.diagnosis.explain.experiments import Experimenter, WrongResults
from divergence.diagnosis.index import Index, is_poisoned, listed
from divergence.errors import ReplayError
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import Limit, piece_share
from divergence.numerics.measure import measure
from divergence.numerics.pattern import pattern
from divergence.reasons import Reason
from divergence.sides.base import Pass
from divergence.terms import LAYER_PHASES, Phase, Slot
from divergence.trace import traits
from divergence.trace.result import Finding
from divergence.trace.schema import Call, Check, Entry, Inner, Recording, Store

_INT8_OVERFLOW = "the runtime's int8 products overflow 16 bits on this processor, as on any x86 without VNNI"


def optimisation_faults(
    recordings: Sequence[Recording], name: Callable[[int, str], str] = lambda _, layer: layer
) -> list[Finding]:
    """For each side that is wrong only as it runs unwatched. `name` gives side 0's name for a side's node."""
    found = []
    for side, inner in enumerate(recording.optimised for recording in recordings):
        if inner and (len(recordings) == 1 or not _is_same_fault(inner, recordings[1 - side].optimised)):
            reason: Reason = "kernel"
            detail = (
                f"the node {inner.layer} ({inner.type}) is right by itself, and wrong after {inner.stage}"
            )
            if inner.stage == traits.EXPORT_KERNEL:
                reason, detail = "int8_overflow", _INT8_OVERFLOW
            finding = Finding(
                name(side, inner.layer), 0, "forward", reason, side=side, confirmed=True, detail=detail
            )
            finding.tensor, finding.difference, finding.limit = inner.tensor, inner.error, inner.limit
            finding.stage, finding.counterpart = inner.stage, inner.layer
            found.append(replace(finding, experiments=[replace(e, side=side) for e in inner.experiments]))
    return found


def _is_same_fault(a: Inner, b: Inner | None) -> bool:
    return b is not None and a.layer == b.layer and math.isclose(a.error.rel, b.error.rel, rel_tol=0.01)


class Float64Check:
    """Fills in the checks and diagnoses of a free pass."""

    def __init__(self, done: Pass, store: Store) -> None:
        self._done, self._store, self._index = done, store, Index(done.recording)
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
        made = {phase: self._index.made.get((call.key, phase), []) for phase in LAYER_PHASES}
        if not any(made.values()):
            return
        if traits.skips_padding(call):
            raise ReplayError("its fast path skips padded positions, which float64 does not")
        if traits.has_unseen_dropout(call):
            raise ReplayError("its dropout is hidden inside a kernel")
        floor = NoiseFloor(self._done, call.key, bool(made["backward"]))
        entries = [e for found in made.values() for e in found if e.slot in floor.truth and e.role != "index"]
        dtypes = {e.slot: coarsest([call.inner or call.dtype, e.tensor.dtype]) or "float32" for e in entries}
        least = {slot: Limit.nominal(dtype) for slot, dtype in dtypes.items()}
        errors = {
            e.slot: least[e.slot].measure(floor.truth[e.slot], self._store.get(e.tensor)) for e in entries
        }
        if any(errors[slot].mismatched and floor.size_change(slot, dtypes[slot]) for slot in errors):
            raise ReplayError("rounding changes the shape of its results")
        suspects = {slot: error for slot, error in errors.items() if not least[slot].admits(error)}
        limits = {**least, **floor.limits(suspects, dtypes, traits.has_an_inner_kink([call]))}
        for entry in entries:
            entry.check = Check(errors[entry.slot], limits[entry.slot])
        for phase in made:
            if failed := [e for e in entries if e.phase == phase and e.check and e.check.failed]:
                self._diagnose(call, phase, failed, floor.truth)
            elif traits.is_one_piece(call):
                self._look_inside(call, phase, [e for e in entries if e.phase == phase], dtypes, floor.truth)

    def _look_inside(
        self, call: Call, phase: Phase, entries: list[Entry], dtypes: dict[Slot, str], truth: Values
    ) -> None:
        """A compiled call's floor adds up many layers', so one may be at fault well below its limit."""
        tight = {
            e.slot: Check(
                e.check.error, e.check.limit * piece_share(dtypes[e.slot]) | Limit.nominal(dtypes[e.slot])
            )
            for e in entries
            if e.check
        }
        if doubted := [entry for entry in entries if tight[entry.slot].failed]:
            wrong = {entry.slot: self._store.get(entry.tensor) for entry in doubted}
            limits = {slot: check.limit for slot, check in tight.items()}
            diagnosis = Experimenter(self._done, WrongResults(call, phase, wrong, [truth], limits)).diagnose()
            if diagnosis.opaque:
                raise ReplayError("its parts cannot be compiled alone")
            if diagnosis.inner:
                call.diagnoses.append(diagnosis)
                for entry in doubted:
                    entry.check = tight[entry.slot]

    def _diagnose(self, call: Call, phase: Phase, failed: list[Entry], truth: Values) -> None:
        wrong = {entry.slot: self._store.get(entry.tensor) for entry in failed}
        checks = {entry.slot: entry.check for entry in failed if entry.check}
        first, slot = failed[0], failed[0].slot
        limits = {slot: check.limit for slot, check in checks.items()}
        experimenter = Experimenter(self._done, WrongResults(call, phase, wrong, [truth], limits))
        if self._tf32_seen and (quick := experimenter.tf32_only()):
            call.diagnoses.append(quick)
            return
        inherited = any(c.error.nonfinite for c in checks.values()) and is_poisoned(
            self._index, self._store, call.key, phase
        )
        diagnosis = None if inherited else experimenter.diagnose()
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
