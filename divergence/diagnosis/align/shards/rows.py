"""Finds which rows of the whole batch each data-parallel rank has, and how its loss weighs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from divergence.diagnosis.align.shards.group import Group
from divergence.diagnosis.align.shards.matching import Pieces, RowAssignment, ShardMatch, closest
from divergence.diagnosis.align.shards.readings import RankTensor, Sketches
from divergence.numerics import sketch
from divergence.terms import Slot

Both = tuple[RowAssignment, RowAssignment]
_LAST_BITS = sketch.resolution("float32")
_MOST_TRIED = 4  # tensors of the batch, or gradients


def sharing(pieces: Mapping[Slot, Pieces], sketches: Sketches) -> Both:
    """One answer for the whole call, so that targets in another order than the inputs do not pass."""
    batch = {slot: both for slot, both in pieces.items() if slot.role == "batch"}
    any_pieces = next(iter(pieces.values()))
    sizes = [own[0].grid.data_size for own in any_pieces]
    if sizes == [1, 1]:
        return RowAssignment(), RowAssignment()
    first, second = (_orders([both[side] for both in batch.values()]) for side in (0, 1))
    rows = _best(list(product(first, second)), batch, sketches)
    if not _are_equal(rows, batch, sketches):
        rows = _best([rows, *_shuffled(batch, sketches, sizes)], batch, sketches)
    gradients = [
        slot for slot, both in pieces.items() if slot.role == "output_grad" and both[0][0].tensor.shape
    ]
    factors = product(*(dict.fromkeys([1 / size, 1.0]) for size in sizes))
    weighed = [(replace(rows[0], gradient_factor=a), replace(rows[1], gradient_factor=b)) for a, b in factors]
    return _best(weighed, {slot: pieces[slot] for slot in gradients[:1]}, sketches)


def are_shared_alike(groups: Sequence[Group], sketches: Sketches) -> bool:
    """Whether each share of the batch can be compared with the other side's, with no need to join them.

    Not if the sides have the same rows and deal them out in other ways.
    """
    if not groups[0].data_size == groups[1].data_size > 1:
        return False
    if not (batch := _batch(groups)):
        return True
    rows = sharing(batch, sketches)
    return rows[0] == rows[1] or not _are_equal(rows, batch, sketches)


def make_one_batch(groups: Sequence[Group], sketches: Sketches) -> bool:
    """Whether the sides have the same rows between them."""
    batch = _batch(groups)
    return not batch or _are_equal(sharing(batch, sketches), batch, sketches)


def _batch(groups: Sequence[Group]) -> dict[Slot, Pieces]:
    """The inputs that every rank of both sides has."""
    slots = (slot for slot in groups[0].entries if slot.role == "batch")
    found = ((slot, groups[0].pieces(slot), groups[1].pieces(slot)) for slot in slots)
    return {slot: (a, b) for slot, a, b in found if a and b}


def _orders(batch: Sequence[Sequence[RankTensor]]) -> list[RowAssignment]:
    """Blocks of rows, or turns. The number of rows is one of a tensor's first two sizes."""
    shared = (own[0].tensor.shape[:2] for own in batch[:_MOST_TRIED] if own[0].grid.data_size > 1)
    return [
        RowAssignment(in_turns)
        for in_turns in dict.fromkeys([1, *(n for sizes in shared for n in sizes if n)])
    ]


def _distance(rows: Both, pieces: Mapping[Slot, Pieces], sketches: Sketches) -> float:
    found = (closest(slot, both, rows, sketches) for slot, both in pieces.items())
    return sum(min(match.difference.gap, 2.0) if match else 2.0 for match in found)


def _are_equal(rows: Both, batch: Mapping[Slot, Pieces], sketches: Sketches) -> bool:
    return _distance(rows, batch, sketches) <= len(batch) * _LAST_BITS


def _best(options: list[Both], pieces: Mapping[Slot, Pieces], sketches: Sketches) -> Both:
    """The first, unless another is clearly closer."""
    distances = [_distance(rows, pieces, sketches) for rows in options]
    least = min(distances) + _LAST_BITS
    return next(rows for rows, distance in zip(options, distances) if distance <= 2 * least)


def _shuffled(batch: Mapping[Slot, Pieces], sketches: Sketches, sizes: list[int]) -> list[Both]:
    """The orders in which a batch that is held in full has the other side's very rows."""
    side, found = sizes.index(max(sizes)), []
    for slot, both in list(batch.items())[:_MOST_TRIED]:
        match = closest(slot, both, (RowAssignment(), RowAssignment()), sketches)
        if match and (order := _order_of_rows(match, side)):
            found.append(
                (RowAssignment(order=order), RowAssignment())
                if side == 0
                else (RowAssignment(), RowAssignment(order=order))
            )
    return found


def _order_of_rows(match: ShardMatch, side: int) -> tuple[int, ...] | None:
    split = match.readings[side].how.guess.data
    if split.kind != "shard" or not all(copy.has_values for copy in match.copies):
        return None
    own, other = (np.moveaxis(match.copies[n].array().data, split.dim, 0) for n in (side, 1 - side))
    places: dict[bytes, list[int]] = {}
    for place, row in enumerate(own):
        places.setdefault(row.tobytes(), []).append(place)
    order = tuple(left.pop(0) for row in other if (left := places.get(row.tobytes())))
    return order if len(order) == len(own) else None
