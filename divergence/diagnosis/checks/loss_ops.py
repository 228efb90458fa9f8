"""Findings for the ops of a loss that a side found to be wrong against float64."""

from __future__ import annotations

from dataclasses import replace

from divergence.diagnosis.explain import causes
from divergence.diagnosis.pair import Pair
from divergence.trace.result import Finding
from divergence.trace.schema import OF_THE_LOSS, Op, Recording


def _wrong_op(recording: Recording) -> Op | None:
    return next((d.ops[0] for d in recording.calls[0].diagnoses if d.phase == OF_THE_LOSS), None)


def of_one_side(pair: Pair, side: int) -> list[Finding]:
    if (op := _wrong_op(pair.sides[side].recording)) is None:
        return []
    found = pair.finding(pair.whole_model, op.phase, "kernel", side=side, tensor="the loss", limit=op.limit)
    order = 1e9 if op.phase == "forward" else -1e9  # between the model's two passes
    return [causes.from_op(replace(found, difference=op.error, against_float64=True, order=order), op)]


def of_both_sides(pair: Pair) -> list[Finding]:
    """A fault that the sides share is no divergence."""
    a, b = (_wrong_op(side.recording) for side in pair.sides)
    if a and b and (a.name, a.error) == (b.name, b.error):
        return []
    return of_one_side(pair, 0) + of_one_side(pair, 1)
