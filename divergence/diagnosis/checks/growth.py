"""Judges two passes that both ran free, by the float64 checks and rounding controls that they carry."""

from __future__ import annotations

import math
from dataclasses import replace

from divergence.diagnosis.checks import setup
from divergence.diagnosis.explain import causes
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import CallPhase, Ledger, Line
from divergence.diagnosis.pair import Pair, same
from divergence.numerics.formats import format_of
from divergence.numerics.limits import Limit, control_margin, control_noise, output_limit
from divergence.numerics.measure import Difference
from divergence.terms import CallKey, Phase, Slot
from divergence.trace.result import Finding
from divergence.trace.schema import COMPILED, Call, SideInfo, Unchecked, is_jump, is_kink

# An inherited error can lie along a layer's most sensitive direction, where the control's noise does not.
_SENSITIVE = {"forward": 32.0, "backward": 1024.0}
JUMPS = "its error jumps for no known reason"
_TRAINED = 2.0  # weights part along their gradients, which matters more than noise of that size
_UNKNOWN_GAIN = 100.0
_SLIGHT = 0.01  # once the weights have parted, a jump of this size proves nothing


class UnguidedJudge:
    """A light step has no checks and no control, so it is held to those of the last step that had them."""

    def __init__(self, infos: list[SideInfo]) -> None:
        self._infos = infos
        self._controls: dict[Slot, Limit] = {}
        self._limits: dict[Slot, Limit] = {}

    def run(
        self, pair: Pair, ledger: Ledger, excused: set[CallKey], drifted: bool, after_finding: bool
    ) -> None:
        self._remember(pair)
        found: dict[CallPhase, list[Finding]] = {}
        shared_faults: list[str] = []
        work = {place: pair.own_work(*place) for place in ledger.calls if place[0] in pair.sides[0].calls}
        after_finding |= bool(ledger.findings)
        # In the order of the results, so that a fault is met before what inherits it.
        for (key, phase), entries in sorted(work.items(), key=lambda item: pair.last_place(item[1])):
            if not entries:
                continue
            line, slots, call = (
                ledger.calls[key, phase],
                [b.slot for _, b in entries],
                pair.sides[1].calls[key],
            )
            for check in (e.check for both in entries for e in both if e.check):
                line.note(check.error.rel, check.limit.rel)
            found[key, phase] = self._from_checks(pair, call, phase, slots, shared_faults)
            if found[key, phase]:
                line.explain()  # the findings that are kept mark it as diverged
            elif key not in excused and line.status == "unknown":
                found[key, phase] = self._from_growth(pair, call, phase, slots, line, drifted, after_finding)
            after_finding |= bool(found[key, phase])
        for key in dict.fromkeys(key for key, _ in found):
            ledger.add(
                causes.with_backward(found.get((key, "forward"), []), found.get((key, "backward"), []))
            )
        if shared_faults:
            ledger.notes.append(
                f"Both sides are far from float64 in the same way in {listed(shared_faults)}."
            )
        if pair.first_difference:
            ledger.gaps += _gaps(pair)

    def _remember(self, pair: Pair) -> None:
        for a, b in pair.matched():
            if control := pair.control(b.slot):
                self._controls[b.slot] = control
            if checks := [entry.check for entry in (a, b) if entry.check]:
                self._limits[b.slot] = checks[0].limit | checks[-1].limit

    def _from_checks(
        self, pair: Pair, call: Call, phase: Phase, slots: list[Slot], shared_faults: list[str]
    ) -> list[Finding]:
        """A side is far from its own float64, and the sides disagree there."""
        for slot in slots:
            checks = [side.entries[slot].check for side in pair.sides]
            failed = {side: check for side, check in enumerate(checks) if check and check.failed}
            free = pair.difference(slot, rows=True) if failed else None
            if free is None:
                continue
            side = max(failed, key=lambda s: failed[s].limit.load(failed[s].error))
            error = failed[side].error
            alike = len(failed) == 2 and failed[1 - side].error.rel * 2 >= error.rel
            if free.gap < min(error.rel, 1.0) / 4 or (
                alike and free.rel <= 4 * pair.inherited(call.key, phase, slot)
            ):
                shared_faults.append(call.layer)
                continue
            accounts = {s: pair.sides[s].calls[call.key].diagnoses for s in (failed if alike else [side])}
            diagnoses = {s: d for s, found in accounts.items() for d in found if d.phase == phase}
            base = causes.from_check(pair, side, call, slot, diagnoses.get(side))
            base.side = None if alike else side
            errors = [check.error.rel if check else None for check in checks]
            base.errors = errors[0], errors[1]
            return causes.explain(base, pair, pair.sides[side], diagnoses, self._infos)
        return []

    def _from_growth(
        self,
        pair: Pair,
        call: Call,
        phase: Phase,
        slots: list[Slot],
        line: Line,
        drifted: bool,
        after_finding: bool,
    ) -> list[Finding]:
        """Each side agrees with its own float64, yet a result is further apart than its operands explain."""
        if any(
            b.role == "index" and not same(a.tensor, b.tensor) for a, b in pair.own_work(call.key, "forward")
        ):
            line.leave("an index flipped in it, which makes any error possible", essential=False)
            return []
        calls = [side.calls[call.key] for side in pair.sides]
        if any(COMPILED in each.ops for each in calls):
            return _as_one_piece(pair, call, phase, slots, line, after_finding)
        for slot in slots:
            difference = pair.difference(slot, rows=True)
            if difference is None:
                line.leave("a trace holds only its checksum")
                return []
            allowed = self._allowed(pair, calls, phase, slot, difference, drifted, after_finding)
            if allowed is None:
                line.leave("what it was given differs in shape, inf or NaN", essential=False)
                line.explain()
                return []
            if allowed.admits(difference):
                continue
            inherited = pair.inherited(call.key, phase, slot)
            # Without a check of this call, nothing measured how what it inherits may grow.
            unsure = drifted or bool(inherited and not any(each.checked for each in calls))
            slight = _size(pair, slot, difference) <= _slight(pair, calls, slot, inherited, unsure)
            if slight or unsure:
                line.figures = f"from {inherited:.1e} to {difference.gap:.1e}, at step {pair.step}"
                line.leave(JUMPS, essential=not slight and not after_finding)
                return []
            finding = pair.finding(call, phase, "kernel", slot, limit=allowed, detail=causes.UNEXPLAINED)
            finding.difference = pair.difference(slot, ulp=True, rows=True)
            finding.order = pair.sides[1].order(call, phase, None, slot)
            line.explain()
            if calls[0].training != calls[1].training:
                return [setup.as_mode(finding, calls[1])]
            checked = all(each.checked for each in calls) and any(s.entries[slot].check for s in pair.sides)
            return [replace(finding, cause="code", detail=causes.OWN_FLOAT64) if checked else finding]
        line.agree()
        return []

    def _allowed(
        self,
        pair: Pair,
        calls: list[Call],
        phase: Phase,
        slot: Slot,
        difference: Difference,
        drifted: bool,
        after_finding: bool,
    ) -> Limit | None:
        """The call's own rounding, and its control in proportion to how far apart its operands are."""
        dtype = pair.result_precision(calls[0].key, slot)
        own = Limit.nominal(dtype) | self._limits.get(slot, Limit())
        own = replace(own * 2, lean=own.lean)
        if (
            not format_of(pair.sides[1].entries[slot].tensor.dtype)
            and own.rel <= 2 * Limit.nominal(dtype).rel
        ):
            return (
                Limit() if self._operand_scale(pair, calls[1], phase, slot, dtype, True) < math.inf else None
            )
        if own.admits(difference):
            return own
        scale = self._operand_scale(pair, calls[1], phase, slot, dtype, whole_only=not after_finding)
        if scale in (0, math.inf):
            return None if scale else own
        kinked = phase == "backward" and any(is_kink(op) for call in calls for op in call.ops)
        control, margin = self._controls.get(slot), control_margin(pair.sides[1].entries[slot].tensor.size)
        is_current = any(side.entries[slot].control for side in pair.sides)
        if control is None:
            gain = (
                max(1.0, *(call.gain or 0.0 for call in calls))
                if any(c.gain for c in calls)
                else _UNKNOWN_GAIN
            )
            flips = min(10 * math.sqrt(control_noise(dtype)), 0.08) if kinked else 0.0
            control = (own * (gain / 4) | Limit(flips)) * _cancellation(pair, calls[1], phase, slot)
        systematic = (
            _SENSITIVE[phase]
            if slot in self._controls and not is_current
            else _SENSITIVE["forward"]
            if after_finding
            else margin
        )
        within_noise = margin if kinked else min(margin, _SENSITIVE[phase] * scale)
        allowed = own | (control | own * (1 / 8)) * (
            max(systematic * scale, within_noise) * (2 if difference.estimated else 1)
        )
        # A kink that flipped leaves a few elements wholly wrong, here or further on.
        concentrated = kinked or self._operand_scale(pair, calls[1], phase, slot, dtype, whole_only=False) > 1
        return replace(allowed, worst=math.inf, row=math.inf, lean=math.inf) if concentrated else allowed

    def _operand_scale(
        self, pair: Pair, call: Call, phase: Phase, slot: Slot, dtype: str, whole_only: bool
    ) -> float:
        """How far apart the call's operands and state are, in units of how far the control moved them."""
        index, scale = pair.sides[1], 0.0
        operands = index.operands(call.key, phase, slot) + index.state_of(call)
        operands += index.made.get((call.key, "forward"), []) if phase == "backward" else []
        for entry in operands:
            if (difference := pair.difference(entry.slot, rows=True)) and not difference.identical:
                control = self._controls.get(entry.slot, Limit()) | Limit.nominal(dtype) * (1 / 4)
                load = difference.gap / control.rel if whole_only else control.load(difference)
                scale = max(scale, load * (_TRAINED if entry.role == "state" else 1))
        return scale


def _cancellation(pair: Pair, call: Call, phase: Phase, slot: Slot) -> float:
    """How much smaller a gradient is than the largest that its call makes. A bias's may be all rounding."""
    norms = {
        b.slot: pair.sketch(b.tensor).norm for _, b in pair.own_work(call.key, phase) if phase == "backward"
    }
    return max(norms.values()) / norms[slot] if norms.get(slot) else 1.0


def _as_one_piece(
    pair: Pair, call: Call, phase: Phase, slots: list[Slot], line: Line, after_finding: bool
) -> list[Finding]:
    """A compiled, scripted or quantised layer has no check or control, so it has the outputs' limit."""
    inherited, limit = pair.inherited(call.key, phase), output_limit(pair.precision(call.key))
    forward = (pair.difference(b.slot) for _, b in pair.own_work(call.key, "forward") if phase == "backward")
    inherited = max([inherited, *(difference.rel for difference in forward if difference)])
    gaps = [d.gap / _cancellation(pair, call, phase, slot) for slot in slots if (d := pair.difference(slot))]
    if max(gaps, default=math.inf) <= limit:
        line.agree()
    else:  # a kink or a quantiser may have flipped in it
        slight = max(gaps, default=math.inf) <= 100 * math.sqrt(inherited)
        line.leave(
            "it differs, and only its layers could say why; record it uncompiled",
            not slight and not after_finding,
        )
    return []


def _size(pair: Pair, slot: Slot, difference: Difference) -> float:
    """One figure for a jump. For results of two shapes, it is what the missing elements would weigh."""
    if not difference.mismatched:
        return max(difference.gap, difference.row if difference.estimated else 0.0)
    few, many = sorted(side.entries[slot].tensor.size for side in pair.sides)
    return math.sqrt(1 - few / many) if few < many else math.inf


def _slight(pair: Pair, calls: list[Call], slot: Slot, inherited: float, unsure: bool) -> float:
    """The largest jump that is only listed, and left to the last guard."""
    is_exact = format_of(pair.sides[1].entries[slot].tensor.dtype) is None
    can_jump = is_exact or any(is_jump(op) for call in calls for op in call.ops)
    # An element crosses a threshold with a chance of about its error, so Markov's inequality bounds the jump.
    crossing = 100 * math.sqrt(inherited) if can_jump else 0.0
    return max(crossing, _SLIGHT, 8 * Limit.nominal(pair.precision(calls[0].key)).rel) if unsure else crossing


def _gaps(pair: Pair) -> list[Unchecked]:
    """What this method cannot see in two passes that differ."""
    checked = {call.key for call in pair.shared if all(side.calls[call.key].checked for side in pair.sides)}
    if not checked and any(side.recording.is_sharded for side in pair.sides):
        return [
            Unchecked("small faults in the sharded layers", "no rank can rerun them in float64 by itself")
        ]
    if not checked:
        return [Unchecked("small faults at the light steps", "only a full step has a float64 check")]
    layers = [
        call.layer
        for call in pair.shared
        if call.key not in checked
        and not all(same(a.tensor, b.tensor) for a, b in pair.own_work(call.key, "forward"))
    ]
    return (
        [Unchecked(f"small faults in {listed(layers)}", "a trace has no float64 check for them")]
        if layers
        else []
    )
