"""Faults of the ranks that show in the weights and buffers, the clipping and the optimizer's updates."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from divergence.diagnosis.align.shards.group import ByRank
from divergence.diagnosis.align.shards.joining import Joined
from divergence.diagnosis.align.shards.level import RoundingLevel
from divergence.diagnosis.align.shards.matching import ShardMatch
from divergence.diagnosis.checks.ranks import faults
from divergence.diagnosis.checks.ranks.faults import Fault
from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.numerics.formats import format_of
from divergence.terms import Slot
from divergence.trace.result import Finding
from divergence.trace.schema import state_name


class WeightCheck:
    """Follows one model from step to step."""

    def __init__(self) -> None:
        self._noisy: set[Slot] = set()  # weights whose replicas have had gradients that differ by rounding
        self._gradient_gaps: dict[Slot, float] = {}  # the widest so far, since optimizers remember them
        self._own_state: dict[str, float] = {}  # written from each rank's own rows, with the limit back then

    def note(self, joined: Joined, level: RoundingLevel) -> None:
        """Take in a call's gradients and the state that it wrote."""
        for slot, match in joined.matches.items():
            if slot.role == "param_grad":
                weight = slot.with_role("state")
                self._gradient_gaps[weight] = max(self._gradient_gaps.get(weight, 0.0), match.difference.gap)
                self._noisy |= {weight} if any(len(r.copies) > 1 for r in match.readings) else set()
        for group in (group for group, shares in zip(joined.groups, joined.shares_rows) if shares):
            for slot in (slot for slot in group.entries if slot.is_written_state):
                if len({piece.tensor.checksum for piece in group.pieces(slot)}) > 1:
                    self._own_state[state_name(slot.layer, slot.path.partition(".")[2])] = level.limit

    def state(self, joined: Joined, pair: Pair) -> Iterator[Finding]:
        """What a call starts from."""
        for slot, match in ((slot, match) for slot, match in joined.matches.items() if slot.role == "state"):
            fault = None
            limit = self._own_state.get(state_name(slot.layer, slot.path), math.inf)
            if match.difference.gap > limit and _has_an_effect(joined, pair, slot, limit):
                detail = f"a reduction is missing: each rank has written {slot.path} from its own rows alone"
                fault = Fault("ranks_own_state", detail, *faults.ranks_of(match))
            elif slot.with_role("param_grad") in joined.matches or not pair.step:
                fault = self._drift(slot, match, match, slot.path)
            if fault:
                yield faults.of_a_weight(pair, slot, "setup", match, fault, slot.path)

    def updates(self, joined: Joined, pair: Pair, level: RoundingLevel) -> Iterator[Finding]:
        """For a step whose gradients agree."""
        for slot, match in ((slot, match) for slot, match in joined.matches.items() if slot.role == "update"):
            if weight := joined.matches.get(slot.with_role("state")):
                what = f"the update of {slot.path}"
                fault = self._drift(slot, match, weight, what)
                if not fault and not all(side.entries[slot].check for side in pair.sides):
                    fault = self._by_shard(slot, match, weight, level)
                if fault:
                    yield faults.of_a_weight(pair, slot, "optimizer", match, fault, what)

    def _drift(self, slot: Slot, match: ShardMatch, weight: ShardMatch, what: str) -> Fault | None:
        if slot.with_role("state") in self._noisy:
            return None
        size = max(weight.difference.scale, weight.difference.other_scale, match.difference.scale)
        return faults.replicas_apart(match, what, thresholds.REPLICA_DRIFT * size, "ranks_replica_weights")

    def _by_shard(
        self, slot: Slot, match: ShardMatch, weight: ShardMatch, level: RoundingLevel
    ) -> Fault | None:
        """An optimizer that float64 could not check. Only matrices count, since a bias may be all noise."""
        difference, copy = match.difference, weight.copies[0]
        gap = self._gradient_gaps.get(slot.with_role("state"), math.inf)
        last_bits = (
            2
            * thresholds.WEIGHT_ROUNDINGS
            * (f.unit if (f := format_of(copy.dtype)) else 0.0)
            * weight.difference.scale
        )
        is_sharded = any(len(each.pieces) > 1 for each in match.copies)
        if not is_sharded or len(copy.shape) < 2 or difference.distance <= last_bits:
            return None
        if difference.gap <= level.limit + thresholds.LAYER_GAIN * gap:
            return None
        if any(faults.factors_of_ranks(match, side) for side in (0, 1)):
            detail = (
                f"the gradients agree, but each rank scales its shard of {slot.path}'s update by a factor of "
                "its own, as if by the norm of that shard"
            )
            return Fault("ranks_optimizer", detail, *faults.ranks_of(match))
        if difference.gap > level.limit + thresholds.CROSSING_GAIN * math.sqrt(gap):
            detail = f"the gradients agree, but the optimizer makes another update of {slot.path}'s shards"
            return Fault("ranks_optimizer", detail, *faults.ranks_of(match), confirmed=False)
        return None


def _has_an_effect(joined: Joined, pair: Pair, state: Slot, limit: float) -> bool:
    """Whether a layer that reads it gives other results. A count that is only kept for a log does no harm."""
    made = (
        e for call in faults.users(pair, state) for e in pair.sides[1].made.get((call.key, "forward"), [])
    )
    results = (joined.matches.get(entry.slot) for entry in made if not entry.slot.is_effect)
    return any(match and match.difference.gap > limit for match in results)


def clipping(sides: Sequence[ByRank], pair: Pair, level: RoundingLevel) -> Finding | None:
    """The gradients agree, yet some ranks clip them by another norm."""
    clipped = [{rank: r.clipping for rank, r in side.items() if r.clipping} for side in sides]
    norms = [{rank: how.norm for rank, how in side.items() if how.norm} for side in clipped]
    if not (all(norms) and any(how.reached for side in clipped for how in side.values())):
        return None
    side = int(len(sides[1]) >= len(sides[0]))
    other = next(iter(norms[1 - side].values()))
    wrong = [rank for rank, norm in norms[side].items() if abs(norm - other) > level.limit * other]
    if not wrong or len(set(norms[1 - side].values())) > 1 or pair.pooled("param_grad") > level.limit / 2:
        return None
    detail = (
        f"rank {wrong[0]} clips the gradients by a norm of {norms[side][wrong[0]]:.4g}, "
        f"where that of the whole, reduced gradients is {other:.4g}"
    )
    fault = Fault("ranks_clipping", detail, side, wrong)
    return pair.finding(pair.whole_model, "optimizer", fault.reason, None, **fault.fields())
