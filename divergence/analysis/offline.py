"""Judges two traces that both ran free, from the float64 checks that each one carries."""

from __future__ import annotations

import math
from dataclasses import replace

from divergence.analysis import causes, setup
from divergence.analysis.pair import Pair, label, same
from divergence.analysis.summary import Judgement
from divergence.numerics.formats import format_of
from divergence.numerics.limits import Limit
from divergence.numerics.measure import IDENTICAL
from divergence.trace.result import Finding
from divergence.trace.schema import IMPLEMENTATION, Call, CallKey, Check, SideInfo, Slot, Unchecked

_MARGIN = 32  # over a layer's measured gain; an inherited error can lie along its most sensitive direction
_UNKNOWN_GAIN = 100.0


def judge(pair: Pair, excused: set[CallKey], sides: list[SideInfo], drifted: bool) -> Judgement:
    """`drifted` says that the weights have parted over earlier steps, so that no two results need agree."""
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
            if not found[phase] and not drifted and call.key not in excused and slots:
                found[phase] = _from_jump(pair, call, phase, list(slots), verdict)
        verdict.findings += causes.with_backward(found["forward"], found["backward"])
        made = pair.sides[1].made.get((call.key, "forward"), [])
        differs = any(not (d := pair.difference(entry.slot)) or not d.identical for entry in made)
        if differs and not all(c.checked for c in calls) and any(c.checked for c in pair.shared):
            unchecked.append(call.layer or "the model")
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
        if free.gap < min(error.rel, 1.0) / 4 or (alike and free.rel <= 4 * pair.inherited(call.key, phase)):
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


def _from_jump(pair: Pair, call: Call, phase: str, slots: list[Slot], verdict: Judgement) -> list[Finding]:
    """Each side agrees with its own float64, yet the results are further apart than the inputs explain."""
    calls = [side.calls[call.key] for side in pair.sides]
    compared = [(d, slot) for slot in slots if slot.role != "index" and (d := pair.difference(slot))]
    difference, slot = max(compared, key=lambda item: item[0].rel, default=(None, None))
    nominal = Limit.nominal(pair.precision(call.key) or "float32").rel
    if difference is None or slot is None or difference.rel <= nominal:
        return []
    flipped = any(s.role == "index" and (d := pair.difference(s)) and not d.identical for s in slots)
    inherited = pair.inherited(call.key, phase)
    forward = (pair.difference(e.slot) for e in pair.sides[1].made.get((call.key, "forward"), []))
    if flipped or (phase == "backward" and (inherited or any(d != IDENTICAL for d in forward))):
        return []  # a ReLU mask or an index that flips makes any gradient error possible
    checks = [e.check for side in pair.sides if (e := side.entries.get(slot)) and e.check]
    gains = [c.gain for c in calls if c.gain is not None]
    allowed = max([nominal, *(check.limit.rel for check in checks)]) * 2
    allowed += _MARGIN * max([1.0, *gains] if gains else [_UNKNOWN_GAIN]) * inherited
    if difference.rel <= allowed:
        return []
    if not checks or (inherited and not gains):
        what = f"{call.layer or 'the model'} at step {pair.step}"
        reason = (
            f"its error jumps from {inherited:.1e} to {difference.rel:.1e}, and these traces cannot say why"
        )
        verdict.unchecked.append(Unchecked(what, reason))
        verdict.unsettled = True
        if checks or inherited:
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
    if len(checks) == 2:
        return [
            replace(base, cause="code", detail="each side agrees with its own float64, so the code differs")
        ]
    return [base]


def loss(pair: Pair) -> list[Finding]:
    """For two scripts: the same outputs got different gradients back, so the loss or its targets differ."""
    root, recording = pair.shared[0], pair.sides[1].recording
    apart = max((d.rel for e in recording.outputs() if (d := pair.difference(e.slot))), default=0.0)
    for entry in recording.outputs():
        slot = entry.slot._replace(role="output_grad")
        difference = pair.difference(slot)
        if difference and difference.rel > 4 * Limit.nominal(pair.precision(root.key)).rel + 1e4 * apart:
            detail = "the outputs agree but their gradients do not, so the script's targets or loss differ"
            return [
                pair.finding(
                    root,
                    "backward",
                    "inputs",
                    tensor="the loss's gradient",
                    difference=difference,
                    detail=detail,
                    order=-1e9,
                )
            ]
    return []


def updates(pair: Pair) -> list[Finding]:
    """Optimizer findings: other options, or one side's update that is not what float64 makes of it."""
    index = pair.sides[1]
    options = [side.recording.optimizer for side in pair.sides]
    changes = [
        f"{name} is {options[0][name]} on side 0 and {value} on side 1"
        for name, value in options[1].items()
        if options[0].get(name, value) != value and not name.startswith(IMPLEMENTATION)
    ]
    if changes:
        detail = "the optimizer's " + "; ".join(changes[:3])
        return [pair.finding(index.recording.calls[0], "optimizer", "code", detail=detail, confirmed=True)]
    switched = [n for n in IMPLEMENTATION if options[0].get(n) != options[1].get(n)]
    found: dict[str, Finding] = {}
    for a, b in pair.matched("update"):
        failed = {side: e.check for side, e in enumerate((a, b)) if e.check and e.check.failed}
        errors = [e.check.error.rel if e.check else 0.0 for e in (a, b)]
        if (
            not failed
            or same(a.tensor, b.tensor)
            or b.layer in found
            or (len(failed) == 2 and max(errors) <= 2 * min(errors))
        ):
            continue
        side = max(failed, key=lambda s: errors[s])
        check = failed[side]
        detail = (
            f"{options[side].get('type')}'s step is not what float64 makes of the same weights and gradients"
        )
        detail += "".join(f"; side {side} has {name}={options[side].get(name)}" for name in switched)
        found[b.layer] = pair.finding(
            index.calls.get(CallKey(b.layer, 0), Call(b.layer, 0, "")),
            "optimizer",
            "overflow" if check.error.nonfinite else "kernel",
            side=side,
            confirmed=True,
            detail=detail,
            tensor=f"the update of {b.path}",
            difference=check.error,
            limit=check.limit,
            against_float64=True,
            errors=tuple(errors),
            order=index.places[b.slot],
            setting="optimizer",
        )
    return list(found.values())


def gap(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else abs(a - b)


def weight_gap(pair: Pair) -> float:
    """The relative L2 distance between all the floating state of the two sides."""
    distance = scale = 0.0
    for a, b in pair.matched("state"):
        if format_of(a.tensor.dtype) and (difference := pair.between(a.tensor, b.tensor)):
            if difference.rel == math.inf:
                return math.inf
            norm = pair.sketch(a.tensor)[-2] if difference.identical else difference.scale
            distance, scale = math.hypot(distance, difference.distance), math.hypot(scale, norm)
    return distance / scale if scale else 0.0
