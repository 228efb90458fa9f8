"""Whether each result of two free passes is further apart than its operands explain.

It goes by the float64 checks and the rounding controls that the passes carry.
"""

from __future__ import annotations

import math
from dataclasses import replace

from divergence.diagnosis.checks import setup
from divergence.diagnosis.explain import causes
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import CallPhase, Ledger
from divergence.diagnosis.pair import Pair, same
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import (
    Limit,
    control_margin,
    control_noise,
    is_multiple,
    kink_noise,
    output_limit,
)
from divergence.numerics.measure import Difference
from divergence.terms import CallKey, Phase, Slot
from divergence.trace import traits
from divergence.trace.result import Finding
from divergence.trace.schema import Call, SideInfo


class GrowthCheck:
    """A light step has no checks and no control, so it is held to those of the last step that had them."""

    def __init__(self, infos: list[SideInfo]) -> None:
        self._infos = infos
        self._controls: dict[Slot, Limit] = {}
        self._limits: dict[Slot, Limit] = {}

    def run(
        self, pair: Pair, ledger: Ledger, excused: set[CallKey], drifted: bool, after_finding: bool
    ) -> None:
        """The weights have `drifted` apart, or an earlier step has a finding, so more may be inherited."""
        self._remember(pair)
        found: dict[CallPhase, list[Finding]] = {}
        shared_faults: list[str] = []
        work = {line: pair.own_work(*line) for line in ledger.calls if line[0] in pair.sides[0].calls}
        after_finding |= bool(ledger.findings)
        # In the order of the results, so that a fault is met before what inherits it.
        for line, entries in sorted(work.items(), key=lambda item: pair.last_place(item[1])):
            if not entries:
                continue
            key, slots = line[0], [b.slot for _, b in entries]
            for check in (e.check for both in entries for e in both if e.check):
                ledger.measure(line, check.error.rel, check.limit.rel)
            found[line] = self._from_checks(pair, ledger, line, slots, shared_faults)
            if not found[line] and key not in excused and ledger.status(line) == "unknown":
                found[line] = self._from_growth(pair, ledger, line, slots, drifted, after_finding)
            if found[line]:
                ledger.inherit(line)  # the findings that are kept mark it as diverged
                after_finding = True
        for key in dict.fromkeys(key for key, _ in found):
            ledger.add(
                causes.with_backward(found.get((key, "forward"), []), found.get((key, "backward"), []))
            )
        if shared_faults:
            ledger.note(f"Both sides are far from float64 in the same way in {listed(shared_faults)}.")
        if pair.first_difference:
            _list_blind_spots(pair, ledger)

    def _remember(self, pair: Pair) -> None:
        for a, b in pair.matched():
            if control := pair.control(b.slot):
                self._controls[b.slot] = control
            if checks := [entry.check for entry in (a, b) if entry.check]:
                self._limits[b.slot] = checks[0].limit | checks[-1].limit

    def _from_checks(
        self, pair: Pair, ledger: Ledger, line: CallPhase, slots: list[Slot], shared_faults: list[str]
    ) -> list[Finding]:
        """A side is far from its own float64, and the sides disagree there."""
        call, phase = pair.sides[1].calls[line[0]], line[1]
        for slot in slots:
            checks = [side.entries[slot].check for side in pair.sides]
            failed = {side: check for side, check in enumerate(checks) if check and check.failed}
            if not failed and phase == "forward":
                ledger.lopsided += self._if_lopsided(pair, call, slot)
            free = pair.difference(slot, rows=True) if failed else None
            if free is None:
                continue
            side = max(failed, key=lambda s: failed[s].limit.load(failed[s].error))
            error = failed[side].error
            alike = len(failed) == 2 and failed[1 - side].error.rel * 2 >= error.rel
            if free.gap < min(error.rel, 1.0) / thresholds.CLEARLY or (
                alike and free.rel <= thresholds.CLEARLY * pair.inherited(call.key, phase, slot)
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

    def _if_lopsided(self, pair: Pair, call: Call, slot: Slot) -> list[Finding]:
        """A high floor admits both a sound result and one that has lost many digits."""
        errors = [check.error.rel for side in pair.sides if (check := side.entries[slot].check)]
        dtypes = {side.calls[call.key].inner or side.calls[call.key].dtype for side in pair.sides}
        if (
            len(errors) < 2
            or len(dtypes) > 1
            or self._uses_tf32([side.calls[call.key] for side in pair.sides])
        ):
            return []
        if max(errors) <= output_limit(pair.result_precision(call.key, slot)) / thresholds.CLEARLY:
            return []
        return causes.if_lopsided(
            causes.from_check(pair, errors.index(max(errors)), call, slot, None), errors
        )

    def _from_growth(
        self,
        pair: Pair,
        ledger: Ledger,
        line: CallPhase,
        slots: list[Slot],
        drifted: bool,
        after_finding: bool,
    ) -> list[Finding]:
        """Each side agrees with its own float64, yet a result is further apart than its operands explain."""
        key, phase = line
        calls = [side.calls[key] for side in pair.sides]
        if not after_finding and (scaled := self._first_multiple(pair, calls, phase, slots)):
            return [scaled]
        if any(b.role == "index" and not same(a.tensor, b.tensor) for a, b in pair.own_work(key, "forward")):
            ledger.unknown(line, Gap.INDEX_FLIPPED)
            return []
        if any(map(traits.is_one_piece, calls)):
            _as_one_piece(pair, ledger, line, slots)
            return []
        loads = []
        for slot in slots:
            if (difference := pair.difference(slot, rows=True)) is None:
                ledger.unknown(line, Gap.ONLY_A_CHECKSUM)
                return []
            allowed = self._allowed(pair, calls, phase, slot, difference, drifted, after_finding)
            if allowed is None:
                ledger.unknown(line, Gap.OPERANDS_DIFFER)
                ledger.inherit(line)
                return []
            loads.append(allowed.load(difference))
            if loads[-1] > 1:
                return _at_a_jump(pair, ledger, line, slot, allowed, drifted)
        ledger.agree(line, max(loads), 1.0)
        return []

    def _first_multiple(
        self, pair: Pair, calls: list[Call], phase: Phase, slots: list[Slot]
    ) -> Finding | None:
        """No limit admits a result that has another sign or size, where its operands are clearly closer."""
        key = calls[0].key
        if any(e.role == "index" and traits.picks_signs(e.slot) for _, e in pair.own_work(key, "forward")):
            return None
        for slot in slots:
            tensor, difference = pair.sides[1].entries[slot].tensor, pair.difference(slot)
            if not (difference and format_of(tensor.dtype)) or tensor.size < thresholds.FEW_ELEMENTS:
                continue
            control = self._controls.get(slot)
            if difference.gap <= thresholds.GROSS or not is_multiple(
                difference, control.rel if control else 0.0
            ):
                continue
            operands = [*pair.sides[1].operands(key, phase, slot), *pair.sides[1].state_of(calls[1])]
            given = max((d.gap for entry in operands if (d := pair.difference(entry.slot))), default=0.0)
            given = max(given, Limit.nominal(pair.precision(key)).rel)
            if thresholds.CLEARLY * given * _cancellation(pair, key, phase, slot) < min(difference.gap, 1.0):
                found = _finding(pair, calls, phase, slot, Limit(thresholds.GROSS, math.inf))
                if found.reason == "kernel":
                    return replace(
                        found, reason="code", detail=f"what it is given agrees, but {_ratio(difference)}"
                    )
                return found
        return None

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
        if self._uses_tf32(calls) and not all(call.checked for call in calls):  # a check would have named it
            dtype = coarsest([dtype, "tf32"]) or dtype
        own = self._own_rounding(dtype, slot)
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
        kinked = phase == "backward" and traits.has_a_kink(*calls)
        control, margin = self._controls.get(slot), control_margin(pair.sides[1].entries[slot].tensor.size)
        is_current = any(side.entries[slot].control for side in pair.sides)
        control = control or _assumed_control(pair, calls, phase, slot, own, kinked)
        # An inherited error can lie along a layer's most sensitive direction, unlike the control's noise.
        sensitive = thresholds.LAYER_GAIN if phase == "forward" else thresholds.GRADIENT_GAIN
        if slot in self._controls and not is_current:
            systematic = sensitive
        else:
            systematic = thresholds.LAYER_GAIN if after_finding else margin
        within_noise = margin if kinked else min(margin, sensitive * scale)
        allowed = own | (control | own * (1 / 8)) * (
            max(systematic * scale, within_noise) * (thresholds.SKETCH_ERROR if difference.estimated else 1)
        )
        # A kink that flipped leaves a few elements wholly wrong, here or further on.
        concentrated = kinked or self._operand_scale(pair, calls[1], phase, slot, dtype, whole_only=False) > 1
        return replace(allowed, worst=math.inf, row=math.inf, lean=math.inf) if concentrated else allowed

    def _uses_tf32(self, calls: list[Call]) -> bool:
        return any(map(traits.uses_tf32, calls, self._infos))

    def _own_rounding(self, dtype: str, slot: Slot) -> Limit:
        """Each side may be its limit away from float64."""
        limit = Limit.nominal(dtype) | self._limits.get(slot, Limit())
        return replace(limit * 2, lean=limit.lean)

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
                # Weights part along their gradients, which matters more than noise of that size.
                scale = max(scale, 2 * load if entry.role == "state" else load)
        return scale


def _assumed_control(
    pair: Pair, calls: list[Call], phase: Phase, slot: Slot, own: Limit, kinked: bool
) -> Limit:
    """For a result that no control has moved. A trace in format 1 has each call's gain instead."""
    gains = [call.gain for call in calls if call.gain]
    gain = max(1.0, *gains) if gains else thresholds.UNKNOWN_GAIN
    flips = kink_noise(control_noise(pair.result_precision(calls[0].key, slot)), 1.0, 1.0) if kinked else 0.0
    return (own * (gain / 4) | Limit(flips)) * _cancellation(pair, calls[1].key, phase, slot)


def _at_a_jump(
    pair: Pair, ledger: Ledger, line: CallPhase, slot: Slot, allowed: Limit, drifted: bool
) -> list[Finding]:
    """A result over its limit is a finding only where that limit was measured on these very weights."""
    (key, phase), difference = line, pair.difference(slot, rows=True)
    assert difference is not None
    calls, inherited = [side.calls[key] for side in pair.sides], pair.inherited(key, phase, slot)
    unsure = drifted or bool(inherited and not any(each.checked for each in calls))
    is_slight = _size(pair, slot, difference) <= _slight(pair, calls, slot, inherited, unsure)
    if not (is_slight or unsure):
        return [_finding(pair, calls, phase, slot, allowed)]
    figures = f"from {inherited:.1e} to {difference.gap:.1e}, at step {pair.step}"
    ledger.unknown(line, Gap.SLIGHT_JUMP if is_slight else Gap.JUMP, figures)
    return []


def _finding(pair: Pair, calls: list[Call], phase: Phase, slot: Slot, limit: Limit) -> Finding:
    found = pair.finding(calls[1], phase, "kernel", slot, limit=limit, detail=causes.UNEXPLAINED)
    found.difference = pair.difference(slot, ulp=True, rows=True)
    found.order = pair.sides[1].order(calls[1], phase, None, slot)
    if calls[0].training != calls[1].training:
        return setup.as_mode(found, calls[1])
    checked = all(each.checked for each in calls) and any(side.entries[slot].check for side in pair.sides)
    return replace(found, reason="code", detail=causes.OWN_FLOAT64) if checked else found


def _ratio(difference: Difference) -> str:
    if not (difference.scale and difference.other_scale):
        return f"this is all zero on side {int(bool(difference.scale))}"
    if difference.norm_change <= thresholds.GROSS:
        return "this has the other sign on side 1"
    return f"this is {difference.other_scale / difference.scale:.3g} times as large on side 1"


def _cancellation(pair: Pair, key: CallKey, phase: Phase, slot: Slot) -> float:
    """How much smaller a gradient is than the largest that its call makes. A bias's may be all rounding."""
    norms = {b.slot: pair.sketch(b.tensor).norm for _, b in pair.own_work(key, phase) if phase == "backward"}
    return max(norms.values()) / norms[slot] if norms.get(slot) else 1.0


def _as_one_piece(pair: Pair, ledger: Ledger, line: CallPhase, slots: list[Slot]) -> None:
    """A compiled, scripted or quantised layer has no check or control, so it has the outputs' limit."""
    key, phase = line
    inherited, limit = pair.inherited(key, phase), output_limit(pair.precision(key))
    forward = (pair.difference(b.slot) for _, b in pair.own_work(key, "forward") if phase == "backward")
    inherited = max([inherited, *(difference.rel for difference in forward if difference)])
    gaps = (d.gap / _cancellation(pair, key, phase, slot) for slot in slots if (d := pair.difference(slot)))
    gap = max(gaps, default=math.inf)
    if gap <= limit:
        ledger.agree(line, gap, limit)
    else:  # a kink or a quantiser may have flipped in it
        ledger.unknown(line, Gap.ONE_PIECE_SLIGHTLY if gap <= _crossing(inherited) else Gap.ONE_PIECE)


def _crossing(inherited: float) -> float:
    """How far a result may jump because some of its operands' elements crossed a threshold."""
    return min(thresholds.CROSSING_GAIN * math.sqrt(inherited), 1.0)


def _size(pair: Pair, slot: Slot, difference: Difference) -> float:
    """One figure for a jump. For results of two shapes, it is what the missing elements would weigh."""
    if not difference.mismatched:
        return max(difference.gap, difference.row if difference.estimated else 0.0)
    few, many = sorted(side.entries[slot].tensor.size for side in pair.sides)
    return math.sqrt(1 - few / many) if few < many else math.inf


def _slight(pair: Pair, calls: list[Call], slot: Slot, inherited: float, unsure: bool) -> float:
    """The largest jump that is only listed, and left to the check of the results."""
    is_exact = format_of(pair.sides[1].entries[slot].tensor.dtype) is None
    crossing = _crossing(inherited) if is_exact or traits.can_jump(*calls) else 0.0
    if not unsure:
        return crossing
    return max(crossing, thresholds.SLIGHT_JUMP, 8 * Limit.nominal(pair.precision(calls[0].key)).rel)


def _list_blind_spots(pair: Pair, ledger: Ledger) -> None:
    """What this method cannot see in two passes that differ."""
    checked = {call.key for call in pair.shared if all(side.calls[call.key].checked for side in pair.sides)}
    if not checked and any(side.recording.is_sharded for side in pair.sides):
        ledger.skip("small faults in the sharded layers", Gap.SHARDED)
    elif not checked:
        ledger.skip("small faults at the later steps", Gap.LIGHT_STEP)
    elif layers := [
        call.layer
        for call in pair.shared
        if call.key not in checked
        and not all(same(a.tensor, b.tensor) for a, b in pair.own_work(call.key, "forward"))
    ]:
        ledger.skip(f"small faults in {listed(layers)}", Gap.NO_FLOAT64_CHECK)
