"""The ways in which the ranks' pieces can make one tensor, and that tensor's sketch and values."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from divergence.numerics import shards, sketch
from divergence.numerics.formats import Array, storage_of
from divergence.numerics.shards import Axis
from divergence.numerics.sketch import Sketch
from divergence.sides.placed import AS_DECLARED, WHOLE, Guess
from divergence.trace.schema import Grid, Store, Stored


class RankTensor(NamedTuple):
    """One rank's part of a tensor."""

    rank: int
    grid: Grid
    tensor: Stored


class Sketches:
    """Gives the sketch of a stored tensor, and reads each tensor for that only once."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._made: dict[tuple[object, ...], Sketch] = {}

    def of(self, stored: Stored) -> Sketch | None:
        if stored.sketch or not stored.ref:
            return sketch.unpack(stored.dtype, stored.sketch) if stored.sketch else None
        if (key := (stored.checksum, stored.dtype, stored.shape)) not in self._made:
            self._made[key] = sketch.unpack(stored.dtype, sketch.sketch(self.store.get(stored)))
        return self._made[key]


class _Held(NamedTuple):
    piece: RankTensor
    axes: list[Axis]

    def places(self, *kinds: str) -> tuple[int, ...]:
        return tuple(axis.place for axis in self.axes if axis.split.kind in kinds)


@dataclass(frozen=True)
class How:
    """`factor` scales the whole. With `rows`, its nth row is that row of the ranks' blocks."""

    guess: Guess = AS_DECLARED
    factor: float = 1.0
    rows: tuple[int, ...] | None = None


class Copy:
    """The whole tensor, as some ranks hold it between them. Other ranks may hold other copies."""

    def __init__(self, held: list[_Held], shape: tuple[int, ...], how: How, sketches: Sketches) -> None:
        self._held, self.shape, self.how, self._sketches = held, shape, how, sketches
        self.ranks = [each.piece.rank for each in held]
        self.dtype = held[0].piece.tensor.dtype
        self._is_even = len({_outer_shape(each.piece.tensor) for each in held}) == 1
        self._is_split = any(axis.split.kind == "shard" for axis in held[0].axes)
        self._factor = how.factor / math.prod(a.size for a in held[0].axes if a.split.kind == "mean")
        self._terms: dict[tuple[int, ...], list[_Held]] = {}
        for each in held:
            self._terms.setdefault(each.places("sum", "mean"), []).append(each)

    @property
    def pieces(self) -> list[RankTensor]:
        return [each.piece for each in self._held]

    @property
    def _is_one_piece(self) -> bool:
        return len(self._held) == 1 and self._factor == 1

    @property
    def has_values(self) -> bool:
        return all(piece.tensor.ref for piece in self.pieces)

    def _positions(self, held: _Held) -> list[np.ndarray]:
        if self._is_even:
            return shards.positions(self.shape, held.axes)
        dim, place = self.how.guess.data.dim, held.piece.grid.data_place
        start = sum(piece.tensor.shape[dim] for piece in self.pieces if piece.grid.data_place < place)
        sizes = enumerate(held.piece.tensor.shape)
        return [np.arange(size) + (start if along == dim else 0) for along, size in sizes]

    def _share(self, held: _Held) -> Sketch | None:
        tensor = held.piece.tensor
        if not self._is_split:
            return self._sketches.of(tensor)
        text = dict(tensor.placed).get(self.how.guess.name) if self._is_even else None
        if text is None and tensor.ref:
            text = shards.placed_sketch(self._sketches.store.get(tensor), self.shape, self._positions(held))
        return sketch.unpack(tensor.dtype, text) if text else None

    def shares(self) -> list[Sketch] | None:
        """Each rank's share of the sketch, before any factor. None if one cannot be had."""
        found = [self._share(each) for each in self._held] if self.how.rows is None else [None]
        return [each for each in found if each] if all(found) else None

    @cached_property
    def sketch(self) -> Sketch | None:
        if (shares := self.shares()) is None:
            return sketch.unpack(self.dtype, sketch.sketch(self.array())) if self.has_values else None
        by_rank = {piece.rank: share for piece, share in zip(self.pieces, shares)}
        terms = [shards.side_by_side([by_rank[h.piece.rank] for h in term]) for term in self._terms.values()]
        return shards.scaled(terms[0] if len(terms) == 1 else shards.added(terms), self._factor)

    def array(self) -> Array:
        terms = (Array(self.dtype, self._side_by_side(term)) for term in self._terms.values())
        if len(self._terms) == 1 and self._factor == 1:
            whole = next(terms)
        else:
            with np.errstate(all="ignore"):
                whole = Array.rounded(np.asarray(sum(t.wide() for t in terms)) * self._factor, self.dtype)
        return Array(self.dtype, self._in_order(whole.data))

    def _side_by_side(self, term: list[_Held]) -> np.ndarray:
        get = self._sketches.store.get
        if not self._is_split:
            return get(term[0].piece.tensor).data
        whole = np.zeros(self.shape, storage_of(self.dtype))
        for each in term:
            whole[np.ix_(*self._positions(each))] = get(each.piece.tensor).data
        return whole

    def _in_order(self, whole: np.ndarray) -> np.ndarray:
        if self.how.rows is None:
            return whole
        dim = self.how.guess.data.dim
        blocks = np.arange(self.shape[dim]).reshape(len(self.how.rows), -1)
        return np.take(whole, blocks[list(self.how.rows)].reshape(-1), dim)

    def stored(self) -> Stored:
        """With its values, in the store, if every piece has them. Otherwise as a sketch."""
        if self._is_one_piece:
            return self.pieces[0].tensor
        if self.has_values:
            return self._sketches.store.put(self.array(), "input")
        assert self.sketch is not None
        # The same pieces in the same places make the same tensor, so this can stand for its checksum.
        parts = [(each.piece.tensor.checksum, each.piece.tensor.sha256, each.axes) for each in self._held]
        digest = hashlib.sha256(repr((parts, self.how)).encode()).hexdigest()
        formats = {piece.tensor.fits for piece in self.pieces if piece.tensor.size}
        fits = formats.pop() if len(formats) == 1 else None
        return Stored(self.dtype, self.shape, digest, sketch=sketch.pack(self.dtype, self.sketch), fits=fits)

    def ranks_apart_from(self, other: Copy) -> list[int]:
        """Those whose own pieces hold the difference, or all of them if the traces cannot say."""
        is_plain_split = len(self._terms) == 1 and self.how.rows is None
        if len(self._held) == 1 or not (is_plain_split and self.has_values and other.has_values):
            return self.ranks
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(np.abs(self.array().wide() - other.array().wide()), nan=np.inf)
        worst = [errors[np.ix_(*self._positions(h))].max(initial=0) for h in self._held]
        return [rank for rank, error in zip(self.ranks, worst) if error >= max(worst) / 100]


def _outer_shape(tensor: Stored) -> tuple[int, ...]:
    return tensor.shard.shape if tensor.shard else tensor.shape


@dataclass
class ShardLayout:
    """One way to put the pieces together. Of equal copies it has one, which lists all their ranks."""

    how: How
    copies: list[Copy]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.copies[0].shape

    @property
    def ranks(self) -> list[int]:
        return sorted(rank for copy in self.copies for rank in copy.ranks)


def whole_shape(pieces: Sequence[RankTensor], guess: Guess) -> tuple[int, ...] | None:
    """None if the pieces cannot lie like that."""
    shapes, grid = [_outer_shape(piece.tensor) for piece in pieces], pieces[0].grid
    if any(split.kind == "shard" and split.dim >= len(shape) for split in guess for shape in shapes):
        return None
    if len(set(shapes)) == 1:
        is_whole_groups = guess.data.groups == 1 or shapes[0][guess.data.dim] % guess.data.groups == 0
        axes = [Axis(guess.data, grid.data_size, 0), Axis(guess.model, grid.model_size, 0)]
        return shards.widened(shapes[0], axes) if is_whole_groups else None
    # Ranks may have unequal numbers of rows.
    dim, is_plain = guess.data.dim, grid.model_size == 1 and not pieces[0].tensor.shard
    others = {(shape[:dim], shape[dim + 1 :]) for shape in shapes}
    if guess.data.kind != "shard" or guess.data.groups > 1 or not is_plain or len(others) > 1:
        return None
    return (*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :])


def read(pieces: Sequence[RankTensor], how: How, sketches: Sketches) -> ShardLayout | None:
    """None if the pieces cannot be put together like that."""
    shape, held = whole_shape(pieces, how.guess), _with_axes(pieces, how.guess)
    if shape is None or held is None:
        return None
    if how.rows is not None and shape[how.guess.data.dim] % len(how.rows):
        return None
    by_replica: dict[tuple[int, ...], list[_Held]] = {}
    for each in sorted(held, key=lambda each: [axis.place for axis in each.axes]):
        by_replica.setdefault(each.places("replicate"), []).append(each)
    copies: dict[tuple[str, ...], Copy] = {}
    for group in by_replica.values():
        if (bits := tuple(each.piece.tensor.checksum for each in group)) in copies:
            copies[bits].ranks += [each.piece.rank for each in group]
        else:
            copies[bits] = Copy(group, shape, how, sketches)
    return ShardLayout(how, list(copies.values()))


def _with_axes(pieces: Sequence[RankTensor], guess: Guess) -> list[_Held] | None:
    """None unless the ranks agree on what the tensor is, and every place in the layout has one piece."""
    kinds = {(t.dtype, t.shard and (t.shard.mesh, t.shard.splits)) for t in (p.tensor for p in pieces)}
    if len(kinds) > 1:
        return None
    held, seen = [], Counter[tuple[int, ...]]()
    for piece in pieces:
        grid, shard = piece.grid, piece.tensor.shard
        if shard is None:
            axes = [Axis(guess.data, grid.data_size, grid.data_place)]
            axes.append(Axis(guess.model, grid.model_size, grid.model_place))
        else:  # a mesh that covers only some of the ranks is repeated over the others
            meshes = len(pieces) // math.prod(shard.mesh)
            if guess.model != WHOLE or (guess.data != WHOLE and meshes != grid.data_size):
                return None
            axes = [Axis(guess.data, meshes, seen[shard.coordinate]), *shard.axes]
            seen[shard.coordinate] += 1
        held.append(_Held(piece, axes))
    places = {tuple(axis.place for axis in each.axes) for each in held}
    is_full = len(places) == len(held) == math.prod(axis.size for axis in held[0].axes)
    is_known = all(a.split.kind != "unknown" and 0 <= a.place < a.size for h in held for a in h.axes)
    return held if is_full and is_known else None
