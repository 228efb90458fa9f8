"""The curves of two trainings: their losses, and how far apart their weights are."""

from __future__ import annotations

import math

from divergence.diagnosis.pair import Pair
from divergence.trace.result import Curves


def gap(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else abs(a - b)


def add_step(curves: Curves, step: int, a: float | None, b: float | None, weight_gap: float | None) -> None:
    """`a` and `b` are the sides' losses."""
    if curves.steps[-1:] == [step]:  # a script's later call in that step takes the earlier one's place
        for series in (curves.steps, *curves.losses, curves.loss_gap, curves.weight_gap):
            series.pop()
    curves.steps.append(step)
    curves.losses[0].append(a)
    curves.losses[1].append(b)
    curves.loss_gap.append(gap(a, b))
    curves.weight_gap.append(weight_gap)


def extend(curves: Curves, pair: Pair) -> None:
    """The losses of a step, and how far apart the weights that it trains were when it began."""
    a, b = (side.recording for side in pair.sides)
    trained = {entry.slot.with_role("state") for _, entry in pair.matched("param_grad")}
    add_step(curves, pair.step, a.loss, b.loss, pair.pooled("state", trained or None))
    controlled = next((recording for recording in (a, b) if recording.control_loss is not None), None)
    if controlled and len(curves.control_loss_gap) == len(curves.steps) - 1:
        weights = [e for e in controlled.role("state") if e.slot in trained and e.control]
        norms = [pair.sketch(entry.tensor).norm for entry in weights]
        moved = math.hypot(
            *(norm * entry.control.rel for norm, entry in zip(norms, weights) if entry.control)
        )
        curves.control_loss_gap.append(gap(controlled.loss, controlled.control_loss))
        curves.control_weight_gap.append(moved / (math.hypot(*norms) or 1.0))
