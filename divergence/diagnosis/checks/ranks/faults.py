"""What the findings about ranks have in common. Each is an explanation that the sketches bear out."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from divergence.diagnosis.align.shards.matching import ShardMatch, apart
from divergence.diagnosis.pair import Pair
from divergence.numerics import shards, sketch, thresholds
from divergence.numerics.sketch import Sketch
from divergence.reasons import Reason
from divergence.terms import CallKey, Phase, Slot, rank_list
from divergence.trace.result import Finding
from divergence.trace.schema import Call, Entry, state_name


class Fault(NamedTuple):
    reason: Reason
    detail: str
    side: int | None
    ranks: list[int]
    confirmed: bool = True

    def fields(self) -> dict[str, Any]:
        """As a finding has them."""
        known = {"detail": self.detail, "side": self.side, "confirmed": self.confirmed}
        return {**known, "ranks": sorted(self.ranks)}


def of_a_tensor(pair: Pair, entry: Entry, match: ShardMatch, fault: Fault) -> Finding:
    index = pair.sides[1]
    call = index.recording.calls[max(entry.owner, 0)]
    order = index.order(call, entry.phase, None, entry.slot)
    return pair.finding(
        call,
        entry.phase,
        fault.reason,
        entry.slot,
        difference=match.difference,
        order=order,
        **fault.fields(),
    )


def made(pair: Pair, slot: Slot) -> Entry:
    """Where the tensor at a slot first appears."""
    return pair.sides[1].recording.first_of(pair.sides[1].entries[slot])


def users(pair: Pair, weight: Slot) -> list[Call]:
    name = state_name(weight.layer, weight.path)
    return [call for call in pair.sides[1].recording.calls if name in call.uses]


def of_a_weight(pair: Pair, slot: Slot, phase: Phase, match: ShardMatch, fault: Fault, what: str) -> Finding:
    start = max((call.start for call in users(pair, slot)), default=0)
    call = pair.sides[1].calls.get(CallKey(slot.layer, 0), Call(slot.layer, 0, ""))
    finding = pair.finding(call, phase, fault.reason, None, **fault.fields())
    order = -start if phase == "backward" else start
    return replace(finding, tensor=what, difference=match.difference, order=order)


def factors_of_ranks(match: ShardMatch, side: int) -> list[float] | None:
    """If each rank's piece is a multiple of its part of the other side's tensor: what undoes those."""
    shares, other = match.copies[side].shares(), match.copies[1 - side].sketch
    if not shares or not other or not 1 < len(shares) <= len(other.projections) / 2:
        return None
    matrix = np.stack([share.projections for share in shares], axis=1)
    if not (np.isfinite(matrix).all() and math.isfinite(match.difference.gap)):
        return None
    factors = np.linalg.lstsq(matrix, other.projections, rcond=None)[0]
    left = np.linalg.norm(matrix @ factors - other.projections)
    return (
        factors.tolist()
        if left < match.difference.distance / thresholds.EXPLAINED_PARTS and factors.min() >= 0
        else None
    )


def explains(match: ShardMatch, side: int, candidate: Sketch) -> bool:
    """Whether the sides would agree if that side had this in place of its tensor."""
    other = match.copies[1 - side].sketch
    return (
        other is not None
        and sketch.estimate(other, candidate).gap < min(match.difference.gap, 1) / thresholds.EXPLAINED_PARTS
    )


def ranks_of(match: ShardMatch) -> tuple[int | None, list[int]]:
    """The side that has several ranks, or None if both have, and those ranks."""
    many = [side for side in (0, 1) if len(match.readings[side].ranks) > 1]
    ranks = max((reading.ranks for reading in match.readings), key=len)
    return many[0] if len(many) == 1 else None, ranks


def scaled(match: ShardMatch, counts: Iterable[int], what: str, reason: Reason) -> Fault | None:
    """One side has the other's tensor times a number of ranks."""
    side, ranks = ranks_of(match)
    for count in sorted(set(counts) - {1}):
        for larger, copy in enumerate(match.copies):
            if copy.sketch is None or not explains(match, larger, shards.scaled(copy.sketch, 1 / count)):
                continue
            if side is None:
                how = "one side sums where the other averages, or reduces twice"
            elif side == larger:
                how = "the ranks sum where they should average, or reduce twice"
            else:
                how = "the ranks average where they should sum, or divide twice"
            detail = f"{what} is {count} times as large on side {larger}, and {count} ranks share it: {how}"
            return Fault(reason, detail, side, ranks)
    return None


def replicas_apart(
    match: ShardMatch, what: str, least: float, reason: Reason = "ranks_replicas"
) -> Fault | None:
    """One side's replicas are more than the distance `least` apart, and the other side's are not."""
    spreads = [spread(match, side) for side in (0, 1)]
    side = spreads.index(max(spreads))
    if not spreads[side] > least >= spreads[1 - side]:
        return None
    reading, other = match.readings[side], match.copies[1 - side]
    distances = [found.distance if (found := apart(other, copy)) else 0.0 for copy in reading.copies]
    is_near = [distance < max(distances) / thresholds.EXPLAINED_PARTS for distance in distances]
    wrong = [rank for copy, near in zip(reading.copies, is_near) if not near for rank in copy.ranks]
    right = set(reading.ranks) - set(wrong)
    detail = f"the replicas have drifted apart: {what} differs between {rank_list(wrong)}"
    if right:
        detail = (
            f"the replicas have drifted apart: {what} on {rank_list(wrong)} is not that on {rank_list(right)}"
        )
    return Fault(reason, detail, side, wrong)


def spread(match: ShardMatch, side: int) -> float:
    """The furthest that one of a side's replicas is from its first."""
    first, *others = match.readings[side].copies
    found = [apart(first, copy) for copy in others]
    return max((float("inf") if d.nonfinite else d.distance for d in found if d), default=0.0)
