"""From the pairs that two models come to by themselves, to all that it takes to judge them."""

from __future__ import annotations

from collections.abc import Callable

from divergence.diagnosis.align.by_value import LineUp, Match
from divergence.diagnosis.align.cut_search import CutSearch
from divergence.diagnosis.checks.two_models.tensor_pairs import TensorPairCheck


def searched(line_up: LineUp, check: TensorPairCheck, match: Match, progress: Callable[[str], None]) -> Match:
    """With a pair wherever the models part, and with the second one's values kept there."""
    match = check.without_false_pairs(CutSearch(line_up, progress).run(match))
    if line_up.is_guided and (faults := [cut for cut in check.judge(match) if not cut.is_rounding]):
        return line_up.run({**match.forced, **{cut.entry.slot: cut.place for cut in faults}}, keeps=True)
    return match
