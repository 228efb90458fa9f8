"""Harmless reasons why a tensor's shards cannot be matched with the other side."""

from __future__ import annotations

import math
from collections.abc import Sequence

from divergence.diagnosis.align.shards.group import Group
from divergence.diagnosis.align.shards.level import RoundingLevel
from divergence.diagnosis.align.shards.matching import ShardMatch
from divergence.numerics import sketch, thresholds
from divergence.numerics.limits import Limit
from divergence.sides.placed import WHOLE, is_of_a_weight
from divergence.terms import Slot
from divergence.trace import traits
from divergence.trace.schema import Call

NO_WHOLE = "the ranks' pieces make no whole that the other side has"
ON_SOME_RANKS = "only some ranks have it, or one of its tensors"
ROWS_NOT_MATCHED = (
    "the ranks' rows could not be matched with the whole batch; pad all ranks alike, and give each "
    "a block of the rows or every nth row, as many as the others"
)
OTHER_ORDER = "the ranks hold its elements in another order"
OWN_STATISTIC = "each rank computes its own from its rows"
_NOT_REDUCED_YET = "no optimizer took them, so the script may have gone on to reduce them"


def of_the_batch(match: ShardMatch, has_other_rows: bool) -> str | None:
    """Sketches cannot follow rows in any order, and such a batch has the other's norm.

    If another input `has_other_rows` on each rank, one that is the same on all counts from each rank's start.
    """
    is_light = not all(copy.has_values for copy in match.copies)
    is_reordered = is_light and _has_same_elements(match, sketch.resolution(match.copies[0].dtype))
    is_local = has_other_rows and any(
        len(copy.pieces) > 1 and len({p.tensor.checksum for p in copy.pieces}) == 1 for copy in match.copies
    )
    return ROWS_NOT_MATCHED if is_reordered or is_local else None


def of_a_gradient(match: ShardMatch, groups: Sequence[Group]) -> str | None:
    for group, reading in zip(groups, match.readings):
        if len(reading.copies) > 1 and not all(r.gradients_are_final for r in group.recordings.values()):
            return _NOT_REDUCED_YET
    return None


def as_a_statistic(
    slot: Slot, match: ShardMatch, shares_rows: Sequence[bool], level: RoundingLevel
) -> str | None:
    """It has no rows, it differs from rank to rank, and neither their sum nor their mean is the whole."""
    rounding = Limit.nominal(match.copies[0].dtype).rel + thresholds.CLEARLY * level.gap
    if is_of_a_weight(slot) or slot.role in ("batch", "target", "draw") or match.difference.gap <= rounding:
        return None
    for side, (reading, has_own_rows) in enumerate(zip(match.readings, shares_rows)):
        split = reading.how.guess.data
        has_no_rows = split.kind != "shard" and (len(reading.copies) > 1 or split != WHOLE)
        if has_own_rows and has_no_rows and _could_be_of_all_rows(match, side):
            return OWN_STATISTIC
    return None


def _could_be_of_all_rows(match: ShardMatch, side: int) -> bool:
    """A maximum, norm or variance of all rows is no further from the ranks' own than their sum is."""
    own = [share for copy in match.readings[side].copies for share in copy.shares() or ()]
    if not own or (whole := match.copies[1 - side].sketch) is None:
        return True
    norms, spread = [each.norm for each in own], max(sketch.estimate(own[0], each).distance for each in own)
    return min(norms) / len(own) <= whole.norm <= sum(norms) or match.difference.distance <= 8 * spread


def as_reordered(slot: Slot, match: ShardMatch, call: Call | None, level: RoundingLevel) -> str | None:
    is_normalised = call is not None and traits.uses_batch_statistics(call)  # that fixes the norm too
    if is_of_a_weight(slot) or slot.role == "draw" or is_normalised:
        return None
    return OTHER_ORDER if _has_same_elements(match, level.of_norms) else None


def _has_same_elements(match: ShardMatch, tolerance: float) -> bool:
    """As far as the norms show, and only where the pieces' places were guessed."""
    is_guessed = any(split.kind == "shard" for reading in match.readings for split in reading.how.guess)
    difference = match.difference
    if not (is_guessed and math.isfinite(difference.rel)):
        return False
    # Any small error e at right angles changes the norm by only half of e squared.
    return math.isclose(
        difference.scale, difference.other_scale, rel_tol=min(tolerance, difference.gap**2 / 8)
    )
