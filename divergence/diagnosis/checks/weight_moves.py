"""Where a script's weights come from, and whether equal gradients move them alike from call to call."""

from __future__ import annotations

import math

import numpy as np

from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.numerics.formats import FORMATS, format_of
from divergence.numerics.limits import Limit, is_multiple
from divergence.numerics.measure import Difference
from divergence.numerics.sketch import Sketch, resolution
from divergence.terms import Slot
from divergence.trace.result import Finding
from divergence.trace.schema import state_name

LOOK_AT_THE_STEP = "look at clipping, zero_grad, accumulation and when the optimizer steps"
Weights = dict[Slot, list[Sketch]]  # each side's


def _was_not_loaded(pair: Pair, slot: Slot) -> bool:
    """Whether weights differ more than training explains. A bias that starts at zero may be all noise."""
    if (difference := pair.difference(slot)) is None:
        return True
    return difference.gap > thresholds.UNRELATED_WEIGHTS and len(pair.sides[1].entries[slot].tensor.shape) > 1


class WeightMoves:
    """Follows one model through two scripts."""

    def __init__(self) -> None:
        self._seen: set[Slot] = set()
        self._written: set[Slot] = set()
        # The widest so far, since momentum and accumulation remember them: of all gradients, and of each.
        self._pooled_gap = 0.0
        self._gradient_gaps: dict[Slot, float] = {}
        self._last: tuple[Pair, Weights] | None = None

    def loaded_state(self, pair: Pair, any_training: bool) -> set[Slot]:
        """The state that should be equal, since the script loaded it and nothing has trained or written it.

        Once a training runs, it may move weights in ways that we cannot see, as into a running average.
        """
        present = {entry.slot for side in pair.sides for entry in side.recording.role("state")}
        loaded = present - (self._seen if any_training else self._written)
        if any_training:
            loaded = {slot for slot in loaded if _was_not_loaded(pair, slot)}
        self._seen |= present
        entries = pair.sides[1].recording.entries
        written = {state_name(e.layer, e.path.partition(".")[2]) for e in entries if e.slot.is_written_state}
        self._written |= {slot for slot in present if state_name(slot.layer, slot.path) in written}
        return loaded

    def untrained(self, pair: Pair, updates_apart: float) -> list[Finding]:
        """Weights that no optimizer trains, such as a running average, are further apart than all updates."""
        trained = {entry.slot.with_role("state") for entry in pair.sides[1].recording.role("param_grad")}
        others = trained | self._written | self._gradient_gaps.keys()
        slots = {b.slot for _, b in pair.matched("state") if b.slot not in others and not b.unsaved}
        distances = {slot: d.distance for slot in slots if (d := pair.difference(slot)) and d.rel < math.inf}
        gap, rounding = (
            pair.pooled("state", distances),
            thresholds.CLEARLY * Limit.nominal(pair.coarsest_precision).rel,
        )
        if gap <= rounding or math.hypot(*distances.values()) <= thresholds.AVERAGE_GAIN * updates_apart:
            return []
        worst = max(distances, key=distances.__getitem__)
        detail = (
            f"no optimizer moved them this far apart ({gap:.1e}), so the scripts load or update them "
            "differently, as with another decay of a running average"
        )
        name = state_name(worst.layer, worst.path)
        return [pair.finding(pair.whole_model, "setup", "script_weights", detail=detail, tensor=name)]

    def moves(self, pair: Pair) -> list[Finding]:
        """The weights moved differently in the step before, although the gradients agreed."""
        gaps, pooled_gap, last = dict(self._gradient_gaps), self._pooled_gap, self._last
        for _, gradient in pair.matched("param_grad"):
            slot, difference = gradient.slot.with_role("state"), pair.difference(gradient.slot)
            self._gradient_gaps[slot] = max(gaps.get(slot, 0.0), difference.gap if difference else 0.0)
        new = {
            b.slot: [pair.sketch(a.tensor), pair.sketch(b.tensor)]
            for a, b in pair.matched("state")
            if b.slot in self._gradient_gaps and a.tensor.sketch and b.tensor.sketch
            if (a.tensor.dtype, a.tensor.shape) == (b.tensor.dtype, b.tensor.shape)
        }
        self._last, self._pooled_gap = (pair, new), max(pooled_gap, pair.pooled("param_grad"))
        if last is None or pooled_gap > thresholds.MOVES_GRADIENT_GAP:
            return []
        before, old = last
        if not (slots := [slot for slot in new if slot in old]):
            return []
        # All the weights together show a slight difference, and each by itself a gross one.
        limit = thresholds.MOVES + thresholds.MOVES_PER_GRADIENT_GAP * pooled_gap
        limit = thresholds.MOVES_ADAPTIVE if before.adapts_its_steps and pooled_gap else limit
        groups = [("the weights' moves", slots, limit)]
        for slot in slots:
            if gaps.get(slot, 0.0) <= thresholds.MOVES_GRADIENT_GAP:
                groups.append(
                    (
                        f"the moves of {state_name(slot.layer, slot.path)}",
                        [slot],
                        thresholds.MOVES_OF_ONE_WEIGHT,
                    )
                )
        for what, group, limit in groups:
            if apart := _moves_apart(before, old, {slot: new[slot] for slot in group}, limit):
                detail = f"the gradients agree, but {what} are {100 * apart:.3g}% apart; {LOOK_AT_THE_STEP}"
                return [before.finding(before.whole_model, "optimizer", "script_step", detail=detail)]
        return _changed_on_one_side(before, old, {slot: new[slot] for slot in slots})


def _moves_apart(before: Pair, old: Weights, new: Weights, limit: float) -> float | None:
    """As a share of the larger move, if that is over the limit."""
    a, b = (
        np.concatenate([new[s][side].projections - old[s][side].projections for s in new]) for side in (0, 1)
    )
    unit = max(f.unit if (f := format_of(before.coarsest_precision)) else 0.0, FORMATS["float32"].unit)
    rounding = thresholds.WEIGHT_ROUNDINGS * unit * math.hypot(*(both[0].norm for both in new.values()))
    apart, move = float(np.linalg.norm(a - b)), float(max(map(np.linalg.norm, (a, b))))
    if apart <= limit * move + rounding:
        return None
    # A part of one weight may be all rounding, as the keys' bias is, and Adam then steps it anywhere.
    norms = [float(np.linalg.norm(each)) for each in (a, b)]
    is_gross = is_multiple(Difference(distance=apart, scale=norms[0], other_scale=norms[1]))
    return apart / move if limit < thresholds.MOVES_OF_ONE_WEIGHT or is_gross else None


def _changed_on_one_side(before: Pair, old: Weights, new: Weights) -> list[Finding]:
    """One side's weights are the old ones plus the optimizer's update, and the other's are not."""
    for slot in new:
        updates = [side.entries.get(slot.with_role("update")) for side in before.sides]
        left = [
            float(
                np.linalg.norm(end.projections - start.projections - before.sketch(update.tensor).projections)
            )
            for start, end, update in zip(old[slot], new[slot], updates)
            if update and update.tensor.sketch
        ]
        rounding = resolution("float32") * max(each.norm for each in (*old[slot], *new[slot]))
        apart = float(np.linalg.norm(old[slot][0].projections - old[slot][1].projections))
        limit = thresholds.OUTSIDE_THE_STEP * rounding + thresholds.CLEARLY * apart
        if len(left) == 2 and min(left) <= rounding and max(left) > limit:
            name, side = state_name(slot.layer, slot.path), left.index(max(left))
            detail = f"only side {side} changes {name} outside the optimizer's step"
            return [
                before.finding(before.whole_model, "optimizer", "script_step", detail=detail, tensor=name)
            ]
    return []
