"""Faults of the ranks in how they share the batch out, and weigh it in the loss."""

from __future__ import annotations

from dataclasses import replace

from divergence.diagnosis.align.shards.joining import Joined
from divergence.diagnosis.align.shards.matching import ShardMatch
from divergence.diagnosis.align.shards.readings import RankTensor
from divergence.diagnosis.checks.ranks import faults
from divergence.diagnosis.checks.ranks.faults import Fault
from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.numerics.limits import Limit
from divergence.numerics.shards import Split
from divergence.terms import PHASE_OF, Slot, rank_list
from divergence.trace.result import Finding


def other_rows(joined: Joined, pair: Pair, slot: Slot) -> Finding | None:
    """Only what is particular to ranks. Any other difference is described as between two processes."""
    match = joined.matches[slot]
    for side, (reading, copy) in enumerate(zip(match.readings, match.copies)):
        ranks, is_shared_out = reading.ranks, reading.how.guess.data.kind == "shard"
        if copy.pieces[0].grid.data_size == 1:
            continue
        if is_shared_out and all(
            len({p.tensor.checksum for p in own}) == 1 for own in _batch_of(joined, side)
        ):
            detail = f"{rank_list(ranks)} all have the same rows"
        elif not is_shared_out and len(reading.copies) > 1:
            detail = f"each rank has as many rows as side {1 - side}'s whole batch, and they are other rows"
        else:
            continue
        fault = Fault("ranks_batch", detail, side, ranks)
        what = f"input {slot.path}"
        return pair.finding(pair.shared[0], "setup", fault.reason, tensor=what, **fault.fields())
    return None


def _batch_of(joined: Joined, side: int) -> list[list[RankTensor]]:
    group = joined.groups[side]
    return [group.pieces(slot) for slot in group.entries if slot.role == "batch"]


def rows_over_the_model(joined: Joined, pair: Pair, slot: Slot) -> Finding | None:
    """Ranks that share the model may each be given some rows, but then they must gather them."""
    goes_wrong = any(PHASE_OF[other.role] == "forward" for other in (*joined.jumps, *joined.unread))
    for side, reading in enumerate(joined.matches[slot].readings if goes_wrong else ()):
        if reading.how.guess.model == Split("shard", 0):
            detail = f"{rank_list(reading.ranks)} share the model, yet each is given other rows"
            fields = Fault("ranks_tensor_batch", detail, side, reading.ranks, confirmed=False).fields()
            return pair.finding(
                pair.shared[0], "setup", "ranks_tensor_batch", tensor=f"input {slot.path}", **fields
            )
    return None


def uneven_loss(match: ShardMatch, pair: Pair) -> Finding | None:
    """For the first gradient that has rows."""
    outputs = min(pair.pooled("output"), 1.0)
    is_apart = match.difference.gap > max(
        2 * Limit.nominal(pair.coarsest_precision).rel, thresholds.LOSS, thresholds.DRIFT_JUMP * outputs
    )
    for side, reading in enumerate(match.readings if is_apart else ()):
        weights = faults.factors_of_ranks(match, side) if reading.how.guess.data.kind == "shard" else None
        # The ranks' shares of the whole count add up to one.
        if weights and abs(sum(weights) - 1) < (max(weights) - min(weights)) / thresholds.EXPLAINED_PARTS:
            detail = (
                "each rank averages its loss over its own count of rows or tokens, so all weigh the same; "
                f"in the whole batch, their shares go from {min(weights):.1%} to {max(weights):.1%}"
            )
            fault = Fault("ranks_loss", detail, side, reading.ranks)
            finding = pair.finding(pair.whole_model, "backward", fault.reason, None, **fault.fields())
            return replace(finding, tensor="the loss's gradient", difference=match.difference, order=-2e9)
    return None
