"""`diff` of two scripts: every step, also past those that were recorded by layer."""

from __future__ import annotations

import math
from collections.abc import Sequence

from divergence.diagnosis.align import steps
from divergence.diagnosis.align.batches import Aligned, Batches
from divergence.diagnosis.checks.summaries.check import SummaryCheck
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.verdict import Summary
from divergence.sides.stored import StoredSide
from divergence.trace.result import Followed

MOST_POINTS = 1000  # of a curve


def have_summaries(*sides: StoredSide) -> bool:
    return all(side.trace.header.summaries for side in sides)


def follow(
    summary: Summary,
    sides: Sequence[Sequence[StoredSide]],
    forms_differ: bool = False,
    rank: int = 0,
    until: int | None = None,
) -> None:
    """Each side is one trace or, where `forms_differ`, those of all its ranks. It ends after step `until`."""
    has_ranks = any(len(ranks) > 1 for ranks in sides)
    a, b = (
        steps.joined([rank.summaries() for rank in ranks]) if has_ranks else ranks[0].summaries()
        for ranks in sides
    )
    stride = math.ceil(sides[1][0].trace.header.summaries / MOST_POINTS)
    check, count, by_layer = SummaryCheck(summary, forms_differ, rank, stride), 0, 0
    lone: tuple[list[int], list[int]] = [], []
    for aligned in (Aligned(*both) for both in steps.by_step(a, b)) if has_ranks else Batches().aligned(a, b):
        mine, theirs = aligned.a, aligned.b
        step = theirs or mine
        if step is None or (until is not None and step.step > until):
            break
        if mine and theirs:
            check.run(aligned)
            count, by_layer = count + 1, by_layer + any(call.by_layer for call in theirs.calls)
        else:
            lone[step is theirs].append(step.step)
    is_resumed = any(ranks[0].trace.header.resumed or ranks[0].is_shifted for ranks in sides)
    for side, numbers in enumerate(lone):
        if numbers:
            what = f"step {numbers[0]}" if len(numbers) == 1 else f"steps {numbers[0]} to {numbers[-1]}"
            summary.skip(f"{what} of side {side}", Gap.BEYOND_ONE_TRACE if is_resumed else Gap.ONE_TRACE)
    summary.result.followed = summary.result.followed or Followed(count, by_layer, check.series.held_until)
