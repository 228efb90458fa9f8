"""Why a tensor that no reading brings near the other side's may still be a healthy run's."""

from __future__ import annotations

import math
from collections.abc import Sequence

from divergence.diagnosis.ranks.group import Group
from divergence.diagnosis.ranks.level import Level
from divergence.diagnosis.ranks.matching import Match
from divergence.numerics import sketch
from divergence.sides.placed import WHOLE, is_of_a_weight
from divergence.terms import Slot
from divergence.trace.schema import Call

NO_WHOLE = "the ranks' pieces make no whole that the other side has"
ON_SOME_RANKS = "only some ranks have it"
ROWS_NOT_MATCHED = (
    "the ranks' rows could not be matched with the whole batch; pad all ranks alike, and give each "
    "a block of the rows or every nth row, as many as the others"
)
_OTHER_ORDER = "the ranks hold its elements in another order"
_OWN_STATISTIC = "each rank computes its own from its rows"
_NOT_REDUCED_YET = "no optimizer took them, so the script may have gone on to reduce them"


def uses_batch_statistics(call: Call) -> bool:
    return call.training and call.type.startswith("BatchNorm")


def of_the_batch(match: Match) -> str | None:
    """Sketches cannot follow rows in any order, and such a batch has the other's norm."""
    is_light = not all(copy.has_values for copy in match.copies)
    is_reordered = is_light and _has_same_elements(match, sketch.resolution(match.copies[0].dtype))
    return ROWS_NOT_MATCHED if is_reordered else None


def of_a_gradient(match: Match, groups: Sequence[Group]) -> str | None:
    for group, reading in zip(groups, match.readings):
        if len(reading.copies) > 1 and not all(r.gradients_are_final for r in group.recordings.values()):
            return _NOT_REDUCED_YET
    return None


def of_a_layer(
    slot: Slot, match: Match, call: Call | None, shares_rows: Sequence[bool], level: Level
) -> str | None:
    if is_of_a_weight(slot) or slot.role in ("target", "draw"):
        return None
    for reading, has_own_rows in zip(match.readings, shares_rows):
        split = reading.how.guess.data
        if has_own_rows and split.kind != "shard" and (len(reading.copies) > 1 or split != WHOLE):
            return _OWN_STATISTIC
    is_normalised = call is not None and uses_batch_statistics(call)  # that fixes the norm too
    return _OTHER_ORDER if _has_same_elements(match, level.of_norms) and not is_normalised else None


def _has_same_elements(match: Match, tolerance: float) -> bool:
    """As far as the norms show, and only where the pieces' places were guessed."""
    is_guessed = any(split.kind == "shard" for reading in match.readings for split in reading.how.guess)
    difference = match.difference
    is_finite = math.isfinite(difference.rel)
    return (
        is_guessed and is_finite and math.isclose(difference.scale, difference.other_scale, rel_tol=tolerance)
    )
