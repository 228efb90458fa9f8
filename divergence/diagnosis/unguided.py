"""Judges two traces that both ran free, from the float64 checks that each one carries."""

from __future__ import annotations

from dataclasses import replace

from divergence.diagnosis import causes, setup
from divergence.diagnosis.pair import Pair, label
from divergence.diagnosis.verdict import Judgement
from divergence.numerics.limits import Limit
from divergence.numerics.measure import IDENTICAL
from divergence.terms import CallKey, Slot
from divergence.trace.result import Finding
from divergence.trace.schema import COMPILED, Call, Check, SideInfo, Unchecked, is_jump, is_kink

_MARGIN = 32  # over a layer's measured gain; an inherited error can lie along its most sensitive direction
_UNKNOWN_GAIN = 100.0


def judge(pair: Pair, excused: set[CallKey], sides: list[SideInfo], drift: float) -> Judgement:
    """`drift` is how far the weights have parted over earlier steps, which every layer inherits."""
    verdict = Judgement()
    unchecked = []
    for call in pair.shared:
        calls = [side.calls[call.key] for side in pair.sides]
        found: dict[str, list[Finding]] = {"forward": [], "backward": []}
        for phase in found:
            slots = dict.fromkeys(e.slot for side in pair.sides for e in side.made.get((call.key, phase), []))
            checks = {
                slot: [e.check if (e := side.entries.get(slot)) else None for side in pair.sides]
                for slot in slots
            }
            if known := [check for both in checks.values() for check in both if check]:
                verdict.note_own(
                    call.key, phase, max(c.error.rel for c in known), max(c.limit.rel for c in known)
                )
            found[phase] = _from_checks(pair, call, phase, checks, sides, verdict)
            if not found[phase] and call.key not in excused:
                jumps = (_from_jump(pair, call, phase, slot, drift, verdict) for slot in slots)
                found[phase] = next(filter(None, jumps), [])
        verdict.findings += causes.with_backward(found["forward"], found["backward"])
        made = pair.sides[1].made.get((call.key, "forward"), [])
        differs = any(not (d := pair.difference(entry.slot)) or not d.identical for entry in made)
        if differs and not all(c.checked for c in calls) and any(c.checked for c in pair.shared):
            unchecked.append(call.layer or "the model")
    if pair.first_difference and any(COMPILED in side.recording.calls[0].ops for side in pair.sides):
        reason = "the sides differ, and only its layers could say why; record it uncompiled"
        verdict.unchecked.append(Unchecked("the compiled model", reason, essential=True))
    if unchecked:
        reason = "they differ a little, and a trace has no float64 check for them"
        verdict.unchecked.append(Unchecked(", ".join(dict.fromkeys(unchecked)), reason))
    return verdict


def _from_checks(
    pair: Pair,
    call: Call,
    phase: str,
    checks: dict[Slot, list[Check | None]],
    sides: list[SideInfo],
    verdict: Judgement,
) -> list[Finding]:
    for slot, both in checks.items():
        failed = {side: check for side, check in enumerate(both) if check and check.failed}
        free = pair.difference(slot) if failed else None
        if free is None:
            continue
        side = max(failed, key=lambda s: failed[s].error.rel)
        error = failed[side].error
        alike = len(failed) == 2 and failed[1 - side].error.rel * 2 >= error.rel
        if free.gap < min(error.rel, 1.0) / 4 or (
            alike and free.rel <= 4 * pair.inherited(call.key, phase, slot)
        ):
            verdict.shared_faults.append(call.layer or "the model")
            continue
        diagnoses = {
            s: diagnosis
            for s in (failed if alike else [side])
            for diagnosis in pair.sides[s].calls[call.key].diagnoses
            if diagnosis.phase == phase
        }
        index = pair.sides[side]
        base = pair.finding(
            call,
            phase,
            "kernel",
            side=None if alike else side,
            tensor=label(slot, call.key),
            difference=error,
            limit=failed[side].limit,
            against_float64=True,
            errors=tuple(check.error.rel if check else None for check in both),
            pattern=diagnoses[side].pattern if side in diagnoses else None,
            order=index.order(index.calls[call.key], phase, None, slot),
        )
        return causes.explain(base, pair, index, diagnoses, sides)
    return []


def _from_jump(
    pair: Pair, call: Call, phase: str, slot: Slot, drift: float, verdict: Judgement
) -> list[Finding]:
    """Each side agrees with its own float64, yet a result is further apart than the inputs explain."""
    calls = [side.calls[call.key] for side in pair.sides]
    difference, nominal = pair.difference(slot), Limit.nominal(pair.precision(call.key) or "float32").rel
    if difference is None or slot.role == "index" or difference.rel <= nominal:
        return []
    forward = {e.slot: pair.difference(e.slot) for e in pair.sides[1].made.get((call.key, "forward"), [])}
    inherited = max(pair.inherited(call.key, phase, slot), drift)
    ops = [op for each in calls for op in each.ops]
    if any(s.role == "index" and d != IDENTICAL for s, d in forward.items()):
        return []  # an index that flips makes any error possible
    if phase == "backward":
        inherited = max([inherited, *(d.rel for d in forward.values() if d)])
        if inherited and (any(map(is_kink, ops)) or not slot.path.startswith(("input:", "child "))):
            return []  # so does a ReLU mask, or the cancellation in a parameter's gradient
    checks = [e.check for side in pair.sides if (e := side.entries.get(slot)) and e.check]
    gains = [c.gain for c in calls if c.gain is not None]
    gain = max([1.0, *gains]) * (_MARGIN if phase == "backward" else 1) if gains else _UNKNOWN_GAIN
    allowed = 2 * max([nominal, *(check.limit.rel for check in checks)]) + _MARGIN * gain * inherited
    if difference.rel <= allowed:
        return []
    unexplained = inherited and (drift or not gains or any(map(is_jump, ops)))
    if unexplained or not checks:
        if not verdict.unsettled or not drift or difference.rel > 0.01:
            reason = f"its error jumps from {inherited:.1e} to {difference.rel:.1e}, for no known reason"
            verdict.unchecked.append(
                Unchecked(
                    f"{call.layer or 'the model'} at step {pair.step}",
                    reason,
                    difference.rel > max(0.01, 8 * nominal),
                )
            )
        verdict.unsettled = True
    if unexplained:
        return []
    base = pair.finding(
        call,
        phase,
        "kernel",
        tensor=label(slot, call.key),
        difference=pair.difference(slot, ulp=True),
        limit=Limit(allowed, float("inf")),
        order=pair.sides[1].order(call, phase, None, slot),
        detail="its results differ on the same inputs by more than rounding explains",
    )
    if calls[0].training != calls[1].training:
        return [
            replace(base, phase="setup", cause="mode", setting="mode", detail=setup.mode_detail(calls[1]))
        ]
    if checks and all(each.checked for each in calls):
        return [
            replace(base, cause="code", detail="each side agrees with its own float64, so the code differs")
        ]
    return [base]
