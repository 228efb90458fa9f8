"""What happens between the passes of a training: the loss, the optimizer's step, and how the weights move."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from divergence.diagnosis.pair import Pair, same
from divergence.numerics.formats import format_of
from divergence.numerics.limits import Limit
from divergence.numerics.sketch import Sketch
from divergence.terms import CallKey, Cause, Slot
from divergence.trace.result import Curves, Finding
from divergence.trace.schema import IMPLEMENTATION, Call, Entry, state_name

_LOSS_GAIN = 1e4  # how much a loss may magnify an error in the outputs
_ADAPTIVE_SLACK = 0.25  # Adam and its kin make full-sized steps out of gradients that are pure noise
_ONE_WEIGHT_SLACK = 0.95
_AGREEING = 1e-2  # gradients further apart than this say nothing about the moves


class ScriptLoops:
    """Follows two scripts' loops, step by step, for differences outside the model."""

    def __init__(self) -> None:
        self._first_loss: float | None = None
        # The widest so far, since momentum and accumulation remember them: of all gradients, and of each.
        self._pooled_gap = 0.0
        self._gradient_gaps: dict[Slot, float] = {}
        self._last: tuple[Pair, dict[Slot, list[Sketch]]] | None = None

    def losses(self, pair: Pair, drifted: bool) -> list[Finding]:
        """The same outputs got another loss, or other gradients back."""
        root, recording = pair.shared[0], pair.sides[1].recording
        a, b = (side.recording.loss for side in pair.sides)
        self._first_loss = a if self._first_loss is None else self._first_loss
        apart = max((d.rel for e in recording.outputs() if (d := pair.difference(e.slot))), default=0.0)
        allowed = 4 * Limit.nominal(pair.precision(root.key)).rel + _LOSS_GAIN * apart
        # Late in a training the loss can be all noise, so there it must move on the scale that it began on.
        size = abs((self._first_loss if drifted else a) or 0.0)
        moved = a is not None and b is not None and abs(a - b) > max(allowed, 1e-3) * max(size, abs(a))
        returned = (pair.difference(e.slot.with_role("output_grad")) for e in recording.outputs())
        gradient = next((d for d in returned if d and d.rel > allowed), None)
        cause: Cause = "inputs"
        detail = "the outputs agree but their gradients do not, so the targets or loss differ"
        if not (gradient and (moved or not drifted)):
            if not moved:
                return []
            cause, detail = (
                "code",
                f"the outputs agree, but the loss is {a:.6g} on side 0 and {b:.6g} on side 1",
            )
        return [
            pair.finding(
                root,
                "backward",
                cause,
                tensor="the loss's gradient",
                difference=gradient,
                detail=detail,
                order=-1e9,
            )
        ]

    def moves(self, pair: Pair) -> list[Finding]:
        """The weights moved differently in the step before, although the gradients agreed."""
        gaps = dict(self._gradient_gaps)
        for _, gradient in pair.matched("param_grad"):
            slot, difference = gradient.slot.with_role("state"), pair.difference(gradient.slot)
            self._gradient_gaps[slot] = max(gaps.get(slot, 0.0), difference.gap if difference else 0.0)
        weights = {
            b.slot: [pair.sketch(a.tensor), pair.sketch(b.tensor)]
            for a, b in pair.matched("state")
            if b.slot in self._gradient_gaps
            and a.tensor.sketch
            and b.tensor.sketch
            and (a.tensor.dtype, a.tensor.shape) == (b.tensor.dtype, b.tensor.shape)
        }
        last, pooled_gap = self._last, self._pooled_gap
        self._last, self._pooled_gap = (pair, weights), max(pooled_gap, pair.pooled("param_grad"))
        if last is None or pooled_gap > _AGREEING:
            return []
        before, slots = last[0], [slot for slot in weights if slot in last[1]]
        f = format_of(before.coarsest_precision)
        # All the weights together show a slight difference, and each by itself a gross one.
        groups = [
            (slots, pooled_gap, _ADAPTIVE_SLACK),
            *(([s], gaps.get(s, 0.0), _ONE_WEIGHT_SLACK) for s in slots),
        ]
        for group, gap, slack in groups if slots else ():
            a, b = (
                np.concatenate([weights[s][n].projections - last[1][s][n].projections for s in group])
                for n in (0, 1)
            )
            rounding = (
                4 * max(f.unit if f else 0.0, 2.0**-24) * math.hypot(*(weights[s][0].norm for s in group))
            )
            if group is slots and not (before.adapts_its_steps and gap):
                slack = 1e-3 + 10 * gap
            apart, step = float(np.linalg.norm(a - b)), float(max(map(np.linalg.norm, (a, b))))
            if gap <= _AGREEING and apart > slack * step + rounding:
                what = (
                    "the weights' moves"
                    if group is slots
                    else f"the moves of {state_name(group[0].layer, group[0].path)}"
                )
                detail = (
                    f"the gradients agree, but {what} are {apart / step:.0%} apart; "
                    "look at clipping, zero_grad, accumulation and when the optimizer steps"
                )
                return [before.finding(before.shared[0], "optimizer", "code", detail=detail)]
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
