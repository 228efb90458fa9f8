"""Turns the differences of a guided pass into findings. Each was made by one call's own code."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from divergence.diagnosis import causes, drift, setup
from divergence.diagnosis.experiments import Doctor, Symptom, has_tf32
from divergence.diagnosis.noise_floor import Reference, has_kinks
from divergence.diagnosis.pair import Index, Pair, is_poisoned, label
from divergence.diagnosis.verdict import Judgement
from divergence.errors import ReplayError
from divergence.numerics.formats import Array, coarsest, format_of
from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference, measure
from divergence.numerics.pattern import pattern
from divergence.sides.opening import Session
from divergence.terms import TOTALS, CallKey, Slot
from divergence.trace.result import Finding
from divergence.trace.schema import Call, Diagnosis, Entry, SideInfo, Unchecked

_UNSIZED = 16  # with no noise floor, a difference must be this far over the nominal limit to count


@dataclass
class Party:
    """One side. A trace has no session."""

    info: SideInfo
    session: Session | None


class Judge:
    """`pair` holds the leader's recording and the follower's guided one, in the order of the sides."""

    def __init__(self, pair: Pair, free: Pair, parties: list[Party], lead: int) -> None:
        self._pair, self._free, self._parties, self._lead = pair, free, parties, lead
        self._leader, self._guided = pair.sides[lead], pair.sides[1 - lead]
        session = parties[1 - lead].session
        assert session is not None
        self._session = session
        self._infos = [party.info for party in parties]
        self._tf32_seen = self._nonfinite_seen = False
        self.verdict = Judgement()
        for party in parties:
            if party.session:
                party.session.absorb(list(pair.structure.absorbed))

    def run(
        self, calls: list[Call], excused: Collection[CallKey], known: Collection[tuple[CallKey, str]]
    ) -> Judgement:
        wanted, found = {call.key for call in calls}, {}
        # In the order of the results, so that the first inf or NaN is met before what it spoils.
        for (key, phase), entries in sorted(self._guided.made.items(), key=self._when):
            compared = [entry for entry in entries if entry.own_error]
            if key not in wanted or not compared:
                continue
            floats = [
                (e.own_error.reversed() if self._lead else e.own_error).rel
                for e in compared
                if e.own_error and e.role != "index"
            ]
            self.verdict.note_own(key, phase, max(floats, default=0.0), 0.0)
            if key not in excused and (key, phase) not in known:
                found[key, phase] = self._examine(self._guided.calls[key], phase, compared)
        for key in dict.fromkeys(key for key, _ in found):
            self.verdict.findings += causes.with_backward(
                found.get((key, "forward"), []), found.get((key, "backward"), [])
            )
        return self.verdict

    def _when(self, item: tuple[tuple[CallKey, str], list[Entry]]) -> int:
        odd = next((entry for entry in item[1] if entry.own_error and entry.own_error.nonfinite), item[1][0])
        return self._guided.places[odd.slot]

    def _values(self, slots: Collection[Slot]) -> list[dict[Slot, Array]]:
        return [
            {slot: self._pair.store.get(side.entries[slot].tensor) for slot in slots}
            for side in self._pair.sides
        ]

    def _examine(self, call: Call, phase: str, entries: list[Entry]) -> list[Finding]:
        dtype = self._pair.precision(call.key, *(entry.tensor.dtype for entry in entries)) or "float32"
        nominal, tolerance = Limit.nominal(dtype), self._pair.tolerance
        results = {
            e.slot: e.own_error
            for e in entries
            if e.own_error and not e.own_error.identical and e.role != "index"
        }
        asked = {slot: d for slot, d in results.items() if d.violates or not tolerance}
        suspects = {
            slot: d
            for slot, d in asked.items()
            if not (nominal if format_of(self._guided.entries[slot].tensor.dtype) else Limit()).admits(d)
        }
        if any(d.nonfinite for d in suspects.values()):
            if self._nonfinite_seen and is_poisoned(self._leader, self._pair.store, call.key, phase):
                return []
            self._nonfinite_seen = True
        found = self._sized(call, phase, suspects, dtype) if suspects else []
        if not found and tolerance and asked:
            detail = f"the difference is rounding, but it breaks {tolerance}"
            base = self._finding(call, phase, list(asked), nominal)
            found = [replace(base, cause="tolerance", detail=detail, confirmed=True)]
        flips = (e for e in entries if e.role == "index" and e.own_error and not e.own_error.identical)
        return found or [tie for entry in flips if (tie := drift.tie(self._free, entry.slot))][:1]

    def _sized(self, call: Call, phase: str, suspects: dict[Slot, Difference], dtype: str) -> list[Finding]:
        """Hold the suspects against their noise floor, and explain those that are over it."""
        values, nominal = self._values(suspects), Limit.nominal(dtype)
        calls = [side.calls[call.key] for side in self._pair.sides]
        if self._tf32_seen and (quick := self._tf32_only(calls, phase, values, nominal)):
            return quick
        # A 16-bit kernel that is fused rounds less than one that is not, so those are never alike.
        alike = calls[0].dtype == calls[1].dtype == dtype == "float32"
        kinks = has_kinks([*calls[0].ops, *calls[1].ops])
        try:
            reference = Reference(self._session, call.key, phase == "backward")
            truth, limits, failure = (
                reference.values,
                reference.limits(suspects, dtype, kinks, alike),
                "it is not replayable",
            )
        except ReplayError as error:
            truth, limits, failure = {}, {}, str(error)
        for slot, difference in suspects.items():
            if slot not in limits:
                limits[slot] = Limit(_UNSIZED * nominal.rel, _UNSIZED * nominal.worst)
                if limits[slot].admits(difference):
                    reason = (
                        f"it differs by {difference.rel:.1e}, and float64 could not size that ({failure})"
                    )
                    self.verdict.unchecked.append(Unchecked(f"{call.layer or 'the model'}, {phase}", reason))
            elif not format_of(self._guided.entries[slot].tensor.dtype) and limits[slot] == nominal:
                limits[slot] = Limit()  # no rounding moves these integers
        self.verdict.note_own(call.key, phase, 0.0, max(limit.rel for limit in limits.values()))
        bad = [slot for slot, difference in suspects.items() if not limits[slot].admits(difference)]
        if not bad:
            return self._behind_the_noise(call, phase, suspects, nominal)
        base = self._finding(call, phase, bad, limits[bad[0]])
        if calls[0].training != calls[1].training:
            return [
                replace(
                    base,
                    phase="setup",
                    cause="mode",
                    setting="mode",
                    detail=setup.mode_detail(calls[1]),
                    confirmed=True,
                )
            ]
        if not format_of(values[0][bad[0]].dtype) and any("pool" in op for op in call.ops):
            return [replace(base, cause="tie", detail="pooling picks other indices among equal values")]
        errors = [measure(truth[bad[0]], side[bad[0]]) for side in values] if bad[0] in truth else []
        base.errors = (errors[0].rel, errors[1].rel) if errors else (None, None)
        base.side = _wrong_side(errors, limits[bad[0]])
        if base.side == self._lead and self._sound_where_recorded(bad):
            detail = "each side agrees with its own float64, so the code differs"
            return [replace(base, cause="code", side=None, detail=detail, confirmed=True)]
        diagnoses = self._diagnoses(
            base, calls, [{s: side[s] for s in bad} for side in values], truth, limits
        )
        found = causes.explain(base, self._pair, self._guided, diagnoses, self._infos)
        self._tf32_seen |= any(diagnosis.tf32 for diagnosis in diagnoses.values())
        if base.side == self._lead and suspects[bad[0]].nonfinite:
            self.verdict.unchecked.append(
                Unchecked(f"what follows {call.layer or 'the model'}", "it ran on inf or NaN")
            )
        return found

    def _sound_where_recorded(self, slots: list[Slot]) -> bool:
        checks = [self._leader.entries[slot].check for slot in slots]
        return all(check is not None and not check.failed for check in checks)

    def _diagnoses(
        self,
        base: Finding,
        calls: list[Call],
        values: list[dict[Slot, Array]],
        truth: dict[Slot, Array],
        limits: dict[Slot, Limit],
    ) -> dict[int, Diagnosis]:
        """The wrong side's account of itself. If that names no op, the other side's too."""
        found: dict[int, Diagnosis] = {}
        for side in (1, 0) if base.side == 1 else (0, 1):
            party = self._parties[side]
            if party.session is None:
                found.update((side, d) for d in calls[side].diagnoses if d.phase == base.phase)
            else:
                symptom = Symptom(calls[side], base.phase, values[side], [values[1 - side]], limits)
                if truth and not symptom.against(truth, values[side])[1]:
                    symptom.right.append(truth)
                found[side] = Doctor(party.session, party.info, symptom).diagnose()
            if side == base.side and (d := found.get(side)) and (d.ops or d.tf32 or d.spread):
                break
        return found

    def _tf32_only(
        self, calls: list[Call], phase: str, values: list[dict[Slot, Array]], nominal: Limit
    ) -> list[Finding]:
        for side, party in enumerate(self._parties):
            if party.session and has_tf32(party.info):
                symptom = Symptom(
                    calls[side], phase, values[side], [values[1 - side]], dict.fromkeys(values[0], nominal)
                )
                if diagnosis := Doctor(party.session, party.info, symptom).tf32_only():
                    base = self._finding(calls[side], phase, list(values[0]), nominal, detailed=False)
                    return causes.explain(
                        replace(base, side=side), self._pair, self._guided, {side: diagnosis}, self._infos
                    )
        return []

    def _behind_the_noise(
        self, call: Call, phase: str, suspects: dict[Slot, Difference], nominal: Limit
    ) -> list[Finding]:
        """A layer of many ops can have a floor so high that it hides one faulty op. Look at each."""
        if (len(call.ops) < 2 and call.builtin) or max(map(nominal.load, suspects.values())) < 2:
            return []
        diagnoses: dict[int, Diagnosis] = {}
        for side, party in enumerate(self._parties):
            with suppress(ReplayError):
                recorded = [d for d in self._pair.sides[side].calls[call.key].diagnoses if d.phase == phase]
                account = party.session.inspect(call.key, phase == "backward") if party.session else recorded
                diagnoses.update((side, d) for d in account[-1:] if d.ops)
        if len(diagnoses) != 1:
            return []
        ((side, diagnosis),) = diagnoses.items()
        base = replace(self._finding(call, phase, list(suspects), nominal), side=side)
        return causes.explain(base, self._pair, self._guided, {side: diagnosis}, self._infos)

    def _finding(
        self, call: Call, phase: str, slots: list[Slot], limit: Limit, detailed: bool = True
    ) -> Finding:
        slot = slots[0]
        finding = self._pair.finding(
            call,
            phase,
            "kernel",
            tensor=label(slot, call.key),
            limit=limit,
            slots=[tuple(s) for s in slots],
            difference=self._guided.entries[slot].own_error,
            order=self._guided.order(call, phase, None, slot),
        )
        if detailed:
            a, b = (side[slot] for side in self._values([slot]))
            finding.difference = difference = measure(a, b, ulp=True)
            if not difference.mismatched:
                finding.pattern = pattern(a, b, difference, limit)
        return finding


def _wrong_side(errors: list[Difference], limit: Limit) -> int | None:
    if not errors:
        return None
    loads = [limit.load(error) for error in errors]
    worse = int(loads[1] > loads[0])
    return worse if loads[worse] > 4 * loads[1 - worse] or loads[1 - worse] <= 1 < loads[worse] else None


def sums(pair: Pair, guided: Index, leader: Index, outside_loss: bool) -> list[Finding]:
    """Autograd's own additions: a total that differs by more than its parts do."""
    parts: dict[int | None, list[Entry]] = {}
    for entry in guided.recording.role("grad"):
        parts.setdefault(entry.point, []).append(entry)
    partial = {e.point for e in guided.recording.role("whole_grad")} | {
        e.point for e in guided.recording.outputs()
    }
    used_inside = {e.point for e in leader.recording.role("whole_grad")}
    partial |= {
        e.point
        for e in guided.recording.role(*TOTALS)
        if (led := leader.entries.get(e.slot)) and led.point in used_inside
    }
    partial |= {
        e.point for e in guided.recording.role("grad") if e.own_error is None or e.own_error.rel == np.inf
    }
    found = []
    for total in guided.recording.role(*TOTALS):
        differences = [part.own_error for part in parts.get(total.point, []) if part.own_error]
        if (
            not total.own_error
            or not differences
            or total.point in partial
            or (outside_loss and total.role == "param_grad")
        ):
            continue
        dtype = coarsest(
            [
                total.tensor.dtype,
                *(pair.precision(guided.recording.calls[p.owner].key) for p in parts[total.point]),
            ]
        )
        rounding = Limit.nominal(dtype).rel
        if total.own_error.rel <= 4 * max(rounding, *(d.rel for d in differences)):
            continue
        norms = sum(pair.sketch(leader.entries[part.slot].tensor)[-2] for part in parts[total.point])
        if (
            total.own_error.nonfinite
            or total.own_error.distance > 2 * sum(d.distance for d in differences) + rounding * norms
        ):
            call = guided.calls.get(CallKey(total.layer, total.call), guided.recording.calls[0])
            cause = "overflow" if total.own_error.nonfinite else "kernel"
            detail = "its parts agree, but autograd's sum of them does not"
            found.append(
                pair.finding(
                    call,
                    "backward",
                    cause,
                    tensor=label(total.slot, call.key),
                    difference=total.own_error,
                    detail=detail,
                    order=-call.stop,
                )
            )
    return found
