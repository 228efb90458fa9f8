"""The sketches that let a rank's tensors be put together later, without their values.

A DTensor says where it lies. A plain tensor does not, so it is sketched once for each likely place, and
the other side's shape and values show later which of these it was.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from divergence.numerics import shards
from divergence.numerics.formats import Array
from divergence.numerics.shards import Axis, Split
from divergence.sides.sinks import OnHost, Passing, Sink
from divergence.terms import Slot
from divergence.trace.schema import Entry, Grid, Recording, Stored

WHOLE = Split()


class Guess(NamedTuple):
    """How a tensor is split among the ranks that share the batch, and among those that share the model."""

    data: Split = WHOLE
    model: Split = WHOLE

    @property
    def name(self) -> str:
        """That of its placed sketch. Terms of a sum lie where whole tensors do."""
        return ",".join(f"{s.dim}/{s.groups}" if s.kind == "shard" else "" for s in self)


AS_DECLARED = Guess()


def is_of_a_weight(slot: Slot) -> bool:
    """Whether a tensor has a weight's shape, and so no rows of the batch."""
    return slot.role in ("state", "param_grad", "update") or (slot.role == "grad" and ":" not in slot.path)


def spans_all_ranks(stored: Stored, grid: Grid) -> bool:
    return stored.shard is not None and math.prod(stored.shard.mesh) >= grid.data_size * grid.model_size


def with_placed_sketches(stored: Stored, array: Array, guesses: Collection[Guess], grid: Grid) -> Stored:
    found = []
    for guess in guesses:
        guessed = [Axis(guess.data, grid.data_size, grid.data_place)]
        if stored.shard is None:
            guessed.append(Axis(guess.model, grid.model_size, grid.model_place))
        axes = guessed + (stored.shard.axes if stored.shard else [])
        if any(axis.split.kind == "shard" for axis in axes):
            whole = shards.widened(stored.shard.shape if stored.shard else stored.shape, guessed)
            held = shards.positions(whole, axes)
            if tuple(map(len, held)) == stored.shape:
                found.append((guess.name, shards.placed_sketch(array, whole, held)))
    return replace(stored, placed=tuple(found))


def as_declared(stored: Stored, array: Array) -> Stored:
    """For a weight, its gradient or its update: these are split only as a DTensor says."""
    return with_placed_sketches(stored, array, [AS_DECLARED], Grid()) if stored.shard else stored


def row_splits(shape: tuple[int, ...], dim: int, rows: int) -> list[Split]:
    """Each rank has a block of the rows, or every nth row as from a DistributedSampler."""
    in_turns = [Split("shard", dim, rows)] if rows > 1 and shape[dim] % rows == 0 else []
    return [Split("shard", dim), *in_turns]


@dataclass(frozen=True)
class Guesser:
    grid: Grid
    rows: Collection[int]  # how many rows this rank's batch may have

    def placed(self, stored: Stored, array: Array) -> Stored:
        shape = stored.shard.shape if stored.shard else stored.shape
        data, model = [WHOLE], [WHOLE]
        if self.grid.data_size > 1 and not spans_all_ranks(stored, self.grid):
            for (dim, size), rows in product(enumerate(shape), self.rows):
                if size == rows or (dim == 0 and size % rows == 0):
                    data += row_splits(shape, dim, rows)
        if self.grid.model_size > 1 and stored.shard is None:
            model += [Split("shard", dim) for dim in range(len(shape))]
        guesses = dict.fromkeys(Guess(by_data, by_model) for by_data, by_model in product(data, model))
        return with_placed_sketches(stored, array, guesses, self.grid)


class PlacingSink:
    """Adds the placed sketches to what another sink stores."""

    def __init__(self, sink: Sink, guesser: Guesser) -> None:
        self._sink, self._guesser = sink, guesser

    def take(self, entry: Entry, tensor: Passing, recording: Recording) -> Array | None:
        if entry.alias_of is not None:
            return self._sink.take(entry, tensor, recording)
        array, shard = tensor.host(), entry.tensor.shard
        given = self._sink.take(entry, OnHost(array), recording)
        stored = replace(entry.tensor, shard=shard)
        place = as_declared if is_of_a_weight(entry.slot) else self._guesser.placed
        entry.tensor = place(stored, array)
        return given
