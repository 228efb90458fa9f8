"""Finds the reading of each side's pieces under which the sides are closest.

A DTensor says how it lies. For a plain tensor, shapes rule out most ways, and sketches choose among the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from divergence.diagnosis.align.shards.readings import (
    Copy,
    How,
    RankTensor,
    ShardLayout,
    Sketches,
    read,
    whole_shape,
)
from divergence.numerics import sketch
from divergence.numerics.formats import format_of
from divergence.numerics.measure import Difference
from divergence.numerics.shards import Split
from divergence.sides.placed import WHOLE, Guess, is_of_a_weight
from divergence.terms import PHASE_OF, Slot

SUM, MEAN = Split("sum"), Split("mean")
WEIGHT_ROLES = ("state", "param_grad", "update")  # equal on all replicas, once the gradients are reduced
Pieces = tuple[Sequence[RankTensor], Sequence[RankTensor]]


@dataclass(frozen=True)
class RowAssignment:
    """How one side's ranks share the batch of one call."""

    in_turns: int = 1  # if each has every nth row, how many it has
    order: tuple[int, ...] | None = None  # any other order, as in `How.rows`
    gradient_factor: float = 1.0  # a mean over each rank's own rows makes its gradients n times too large


@dataclass
class ShardMatch:
    """Two readings of one tensor. Where replicas differ, `copies` are the two that are furthest apart."""

    readings: tuple[ShardLayout, ShardLayout]
    copies: tuple[Copy, Copy]
    difference: Difference

    def is_unreduced(self, side: int) -> bool:
        """Whether that side's plain tensors are only terms of a sum, with nothing to say so."""
        return self.readings[side].how.guess.model == SUM

    def ranks_apart(self, side: int) -> list[int]:
        """That side's ranks whose copies or pieces hold the difference."""
        reading = self.readings[side]
        if self.difference.mismatched:
            return reading.ranks
        if len(reading.copies) == 1:
            return sorted(self.copies[side].ranks_apart_from(self.copies[1 - side]))
        gaps = ((both[side], apart(*both)) for both in _pairs_of_copies(*self.readings))
        far = (copy for copy, found in gaps if found and found.gap >= self.difference.gap / 100)
        return sorted({rank for copy in far for rank in copy.ranks})


def apart(a: Copy, b: Copy) -> Difference | None:
    if a.sketch is None or b.sketch is None:
        return None
    if a.shape != b.shape:
        return Difference(mismatched=True)
    return sketch.estimate(a.sketch, b.sketch)


def _pairs_of_copies(a: ShardLayout, b: ShardLayout) -> list[tuple[Copy, Copy]]:
    """Where both sides' replicas differ in the same places, as buffers may, each is held to its like."""
    alike = [copy.ranks for copy in a.copies] == [copy.ranks for copy in b.copies]
    return list(zip(a.copies, b.copies) if alike else product(a.copies, b.copies))


def matched(a: ShardLayout, b: ShardLayout) -> ShardMatch | None:
    pairs = _pairs_of_copies(a, b)
    found = [ShardMatch((a, b), both, difference) for both in pairs if (difference := apart(*both))]
    return max(found, key=lambda match: match.difference.gap) if len(found) == len(pairs) else None


def _shapes(pieces: Sequence[RankTensor], ways: Iterable[How]) -> dict[How, tuple[int, ...]]:
    shapes = ((how, whole_shape(pieces, how.guess)) for how in ways)
    return {how: shape for how, shape in shapes if shape is not None}


def closest(
    slot: Slot, pieces: Pieces, rows: Sequence[RowAssignment], sketches: Sketches, as_terms: bool = False
) -> ShardMatch | None:
    """None if no two readings have one shape, or the traces lack the sketches for them.

    With `as_terms`, the replicas of a weight's gradient may be terms of a mean or a sum.
    """
    terms = [How(Guess(split)) for split in (MEAN, SUM) if as_terms]
    ways = [_shapes(own, [*_ways(slot, own, sharing), *terms]) for own, sharing in zip(pieces, rows)]
    shared = set(ways[0].values()) & set(ways[1].values())
    a, b = (
        [found for how, shape in hows.items() if shape in shared and (found := read(own, how, sketches))]
        for own, hows in zip(pieces, ways)
    )
    matches = [match for x, y in product(a, b) if x.shape == y.shape and (match := matched(x, y))]
    least = min((match.difference.gap for match in matches), default=math.inf)
    slack = sketch.resolution(pieces[0][0].tensor.dtype)
    # The plainer readings come first, and another must be clearly closer to win.
    return next((match for match in matches if match.difference.gap <= 2 * least + slack), None)


def mismatched(slot: Slot, pieces: Pieces, sketches: Sketches) -> ShardMatch | None:
    """The plainest readings of a tensor, if its shapes differ under all of them."""
    ways = [_shapes(own, _ways(slot, own, RowAssignment())) for own in pieces]
    is_ragged = (
        any(len({piece.tensor.shape[1:] for piece in own}) > 1 for own in pieces) and slot.role != "state"
    )
    if is_ragged or not all(ways) or set(ways[0].values()) & set(ways[1].values()):
        return None
    a, b = (read(own, next(iter(hows)), sketches) for own, hows in zip(pieces, ways))
    return matched(a, b) if a and b else None


def _ways(slot: Slot, pieces: Sequence[RankTensor], rows: RowAssignment) -> Iterator[How]:
    grid, tensor = pieces[0].grid, pieces[0].tensor
    if slot.role in WEIGHT_ROLES:
        yield How()
        return
    is_gradient, is_float = PHASE_OF[slot.role] == "backward", format_of(tensor.dtype) is not None
    is_given = slot.role in ("batch", "target", "draw") or tensor.dtype == "bool"
    dims = () if is_of_a_weight(slot) else range(len(tensor.shape))
    data, model = [WHOLE], [WHOLE]
    if grid.data_size > 1:
        reduced = [] if is_given else [SUM] if is_gradient or not is_float else [MEAN, SUM]
        data = [*(Split("shard", dim, rows.in_turns) for dim in dims), WHOLE, *reduced]
    if grid.model_size > 1 and tensor.shard is None:
        model += [*(Split("shard", dim) for dim in dims), *([] if is_given or not is_float else [SUM])]
    for by_model, by_data in product(model, data):
        order = rows.order if by_data.kind == "shard" else None
        yield How(Guess(by_data, by_model), rows.gradient_factor if is_gradient else 1.0, order)
