"""The optimizer's step on two sides, and the curves of a training."""

from __future__ import annotations

import math
from dataclasses import replace

from divergence.diagnosis.pair import Pair, same
from divergence.terms import CallKey
from divergence.trace.result import Curves, Finding
from divergence.trace.schema import IMPLEMENTATION, Call, Entry


def other_loop_settings(pair: Pair) -> str | None:
    """How two scripts differ in their loss scaling or clipping, if they do."""
    a, b = (side.recording for side in pair.sides)
    if not (a.holds_state and b.holds_state and a.backward and b.backward):
        return None
    if (a.loss_scale or 1) != (b.loss_scale or 1):
        return f"the loss is scaled by {a.loss_scale or 1:g} on side 0 and by {b.loss_scale or 1:g} on side 1"
    words = [f"by {c.by} at {c.threshold:g}" if c else "not at all" for c in (a.clipping, b.clipping)]
    if words[0] != words[1] and any(c and c.reached for c in (a.clipping, b.clipping)):
        return f"the clipping threshold differs: side 0 clips {words[0]}, and side 1 {words[1]}"
    return None


def updates(pair: Pair) -> list[Finding]:
    """Optimizer findings: other options, or one side's update that is not what float64 makes of it."""
    options = [side.recording.optimizer for side in pair.sides]
    changes = [
        f"{name} is {options[0][name]} on side 0 and {value} on side 1"
        for name, value in options[1].items()
        if options[0].get(name, value) != value and not name.startswith(IMPLEMENTATION)
    ]
    if detail := "the optimizer's " + "; ".join(changes[:3]) if changes else other_loop_settings(pair):
        return [pair.finding(pair.whole_model, "optimizer", "code", detail=detail, confirmed=True)]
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
        found[b.layer] = finding = wrong_update(pair, side, (a, b)[side])
        finding.errors = errors[0], errors[1]
        finding.detail += "".join(f"; side {side} has {name}={options[side].get(name)}" for name in switched)
    return list(found.values())


def wrong_update(pair: Pair, side: int, update: Entry) -> Finding:
    index, check = pair.sides[side], update.check
    assert check is not None
    call = index.calls.get(CallKey(update.layer, 0), Call(update.layer, 0, ""))
    finding = pair.finding(call, "optimizer", "overflow" if check.error.nonfinite else "kernel", side=side)
    name = index.recording.optimizer.get("type", "the optimizer")
    finding.detail = f"{name}'s step is not what float64 makes of the same weights and gradients"
    finding.tensor, finding.difference, finding.limit = (
        f"the update of {update.path}",
        check.error,
        check.limit,
    )
    return replace(
        finding, confirmed=True, against_float64=True, setting="optimizer", order=index.places[update.slot]
    )


def gap(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else abs(a - b)


def extend_curves(curves: Curves, pair: Pair) -> None:
    """The losses of a step, and how far apart the weights that it trains were when it began."""
    recordings = [side.recording for side in pair.sides]
    trained = {b.slot.with_role("state") for _, b in pair.matched("param_grad")}
    if curves.steps[-1:] == [pair.step]:  # a script's later call in that step takes the earlier one's place
        for series in (curves.steps, *curves.losses, curves.loss_gap, curves.weight_gap):
            series.pop()
    curves.steps.append(pair.step)
    for losses, recording in zip(curves.losses, recordings):
        losses.append(recording.loss)
    curves.loss_gap.append(gap(recordings[0].loss, recordings[1].loss))
    curves.weight_gap.append(pair.pooled("state", trained or None))
    controlled = next((recording for recording in recordings if recording.control_loss is not None), None)
    if controlled and len(curves.control_loss_gap) == len(curves.steps) - 1:
        weights = [e for e in controlled.role("state") if e.slot in trained and e.control]
        norms = [pair.sketch(entry.tensor).norm for entry in weights]
        moved = math.hypot(
            *(norm * entry.control.rel for norm, entry in zip(norms, weights) if entry.control)
        )
        curves.control_loss_gap.append(gap(controlled.loss, controlled.control_loss))
        curves.control_weight_gap.append(moved / (math.hypot(*norms) or 1.0))
