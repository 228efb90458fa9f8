"""What two scripts do outside a model: where its weights and inputs come from, its loss, and how it moves."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from divergence.diagnosis.pair import Pair
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit
from divergence.numerics.sketch import Sketch, resolution
from divergence.terms import LAYER_PHASES, Cause, Phase, Slot
from divergence.trace.result import Finding
from divergence.trace.schema import state_name

_UNRELATED = 0.5
_LOSS_GAIN = 1e4  # how much a loss may magnify an error in the outputs
_ADAPTIVE_SLACK = 0.25  # Adam and its kin make full-sized steps out of gradients that are pure noise
_ONE_WEIGHT_SLACK = 0.95
_AVERAGE_GAIN = 30  # an average of weights parts no further than they do; this is the margin
_AGREEING = 1e-2  # gradients further apart than this say nothing about the moves


def _was_not_loaded(pair: Pair, slot: Slot) -> bool:
    """Whether weights differ more than training explains. A bias that starts at zero may be all noise."""
    if (difference := pair.difference(slot)) is None:
        return True
    return difference.gap > _UNRELATED and len(pair.sides[1].entries[slot].tensor.shape) > 1


def _other_loss_options(pair: Pair) -> str | None:
    a, b = (side.recording.loss_options for side in pair.sides)
    name = next((name for name in b if a.get(name, b[name]) != b[name]), None)
    return name and f"the loss's {name.partition('.')[2]} is {a[name]} on side 0 and {b[name]} on side 1"


def computed(pair: Pair, carried: float) -> list[Finding]:
    """The script made something else of the same outputs. Earlier calls' were `carried` this far apart."""
    a, b = (side.recording.computed for side in pair.sides)
    apart = max(carried, pair.pooled("output"))
    for name in (name for name in b if name in a):
        if apart and (not format_of(b[name].dtype) or a[name].shape != b[name].shape):
            continue  # rounding may flip whole numbers, or which values pass a threshold
        dtype = coarsest([a[name].dtype, b[name].dtype, pair.coarsest_precision])
        allowed = max(4 * Limit.nominal(dtype).rel + _LOSS_GAIN * apart, _AGREEING if apart else 1e-3)
        difference = pair.between(a[name], b[name])
        if difference and difference.gap > allowed:
            detail = f"the layers agree, but the code around them makes {name} differ"
            return [_in_the_script(pair, "forward", "code", detail, tensor=name, difference=difference)]
    return []


def _in_the_script(pair: Pair, phase: Phase, cause: Cause, detail: str, **fields: Any) -> Finding:
    options = _other_loss_options(pair) if phase in LAYER_PHASES else None
    finding = pair.finding(pair.whole_model, phase, cause, detail=detail, setting="script", **fields)
    return replace(finding, cause="code", detail=options, confirmed=True) if options else finding


class ScriptLoops:
    """Follows one model through two scripts, call by call."""

    def __init__(self) -> None:
        self._seen: set[Slot] = set()
        self._written: set[Slot] = set()
        self._first_loss: float | None = None
        # The widest so far, since momentum and accumulation remember them: of all gradients, and of each.
        self._pooled_gap = 0.0
        self._gradient_gaps: dict[Slot, float] = {}
        self._last: tuple[Pair, dict[Slot, list[Sketch]]] | None = None

    def loaded_state(self, pair: Pair, any_training: bool) -> set[Slot]:
        """The state that should be equal, since the script loaded it and nothing has trained or written it.

        Once a training runs, it may move weights in ways that we cannot see, as into a running average.
        """
        present = {entry.slot for side in pair.sides for entry in side.recording.role("state")}
        loaded = present - (self._seen if any_training else self._written)
        if any_training:
            loaded = {slot for slot in loaded if _was_not_loaded(pair, slot)}
        self._seen |= present
        written = {
            state_name(e.layer, e.path.partition(".")[2])
            for e in pair.sides[1].recording.entries
            if e.slot.is_written_state
        }
        self._written |= {slot for slot in present if state_name(slot.layer, slot.path) in written}
        return loaded

    def losses(self, pair: Pair, drifted: bool) -> list[Finding]:
        """The same outputs got another loss, or other gradients back."""
        root, recording = pair.shared[0], pair.sides[1].recording
        a, b = (side.recording.loss for side in pair.sides)
        if recording.backward and not (recording.ends_in_loss or not recording.holds_state):
            return []  # its gradient came through a later call, which is judged by itself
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
        what = "the loss's gradient"
        return [_in_the_script(pair, "backward", cause, detail, tensor=what, difference=gradient, order=-1e9)]

    def untrained(self, pair: Pair, updates_apart: float) -> list[Finding]:
        """Weights that no optimizer trains, such as a running average, are further apart than all updates."""
        trained = {entry.slot.with_role("state") for entry in pair.sides[1].recording.role("param_grad")}
        others = trained | self._written | self._gradient_gaps.keys()
        slots = {b.slot for _, b in pair.matched("state") if b.slot not in others and not b.unsaved}
        distances = {slot: d.distance for slot in slots if (d := pair.difference(slot)) and d.rel < math.inf}
        gap, rounding = pair.pooled("state", distances), 4 * Limit.nominal(pair.coarsest_precision).rel
        if gap <= rounding or math.hypot(*distances.values()) <= _AVERAGE_GAIN * updates_apart:
            return []
        worst = max(distances, key=distances.__getitem__)
        detail = (
            f"no optimizer moved them this far apart ({gap:.1e}), so the scripts load or update them "
            "differently, as with another decay of a running average"
        )
        return [_in_the_script(pair, "setup", "weights", detail, tensor=state_name(worst.layer, worst.path))]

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
                    f"the gradients agree, but {what} are {100 * apart / step:.3g}% apart; "
                    "look at clipping, zero_grad, accumulation and when the optimizer steps"
                )
                return [_in_the_script(before, "optimizer", "code", detail)]
        return _changed_on_one_side(before, {slot: (last[1][slot], weights[slot]) for slot in slots})


def _changed_on_one_side(
    before: Pair, weights: dict[Slot, tuple[list[Sketch], list[Sketch]]]
) -> list[Finding]:
    """One side's weights are the old ones plus the optimizer's update, and the other's are not."""
    for slot, (old, new) in weights.items():
        updates = [side.entries.get(slot.with_role("update")) for side in before.sides]
        left = [
            float(
                np.linalg.norm(end.projections - start.projections - before.sketch(update.tensor).projections)
            )
            for start, end, update in zip(old, new, updates)
            if update and update.tensor.sketch
        ]
        rounding = resolution("float32") * max(each.norm for each in (*old, *new))
        apart = float(np.linalg.norm(old[0].projections - old[1].projections))
        if len(left) == 2 and min(left) <= rounding and max(left) > 64 * rounding + 4 * apart:
            name, side = state_name(slot.layer, slot.path), left.index(max(left))
            detail = f"only side {side} changes {name} outside the optimizer's step"
            return [_in_the_script(before, "optimizer", "code", detail, tensor=name)]
    return []
