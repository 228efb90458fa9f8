"""Where one rank's piece lies in a whole tensor, and that piece's share of the whole tensor's sketch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from divergence.numerics.formats import Array
from divergence.numerics.sketch import BLOCK, LEFT, LOWEST, SIZE, WIDTH, Sketch, column_signs, pack, row_signs

_CHUNK = 1 << 16


@dataclass(frozen=True)
class Split:
    """How some ranks hold one tensor: each all of it, each a part, or each a term of a sum or mean."""

    kind: Literal["replicate", "shard", "sum", "mean", "unknown"] = "replicate"
    dim: int = 0
    groups: int = 1  # a dimension is first cut into these, and each of them is shared out


class Axis(NamedTuple):
    """A split over `size` ranks, as the one at `place` sees it."""

    split: Split
    size: int
    place: int


@dataclass(frozen=True)
class Shard:
    """What a DTensor says of itself. There is a coordinate and a split for each dimension of the mesh."""

    shape: tuple[int, ...]  # of the whole tensor
    mesh: tuple[int, ...]
    coordinate: tuple[int, ...]
    splits: tuple[Split, ...]

    @property
    def is_possible(self) -> bool:
        if not len(self.mesh) == len(self.coordinate) == len(self.splits):
            return False
        dims = (split.dim for split in self.splits if split.kind == "shard")
        is_placed = all(0 <= axis.place < axis.size and axis.split.groups > 0 for axis in self.axes)
        return (
            is_placed and all(0 <= dim < len(self.shape) for dim in dims) and min(self.shape, default=0) >= 0
        )

    @property
    def axes(self) -> list[Axis]:
        return [Axis(*each) for each in zip(self.splits, self.mesh, self.coordinate, strict=True)]


def _chunk(positions: np.ndarray, count: int, place: int) -> np.ndarray:
    """As torch.chunk does it: the last ones may be short or empty."""
    size = -(-len(positions) // count)
    return positions[place * size : (place + 1) * size]


def positions(whole: Sequence[int], axes: Iterable[Axis]) -> list[np.ndarray]:
    """For each dimension of the whole tensor, the positions that one rank holds."""
    held = [np.arange(size) for size in whole]
    for split, size, place in axes:
        if split.kind == "shard":
            groups = (_chunk(held[split.dim], split.groups, group) for group in range(split.groups))
            held[split.dim] = np.concatenate([_chunk(group, size, place) for group in groups])
    return held


def widened(shape: Sequence[int], axes: Iterable[Axis]) -> tuple[int, ...]:
    """The whole tensor's shape, if every rank's piece has this one."""
    whole = list(shape)
    for split, size, _ in axes:
        if split.kind == "shard":
            whole[split.dim] *= size
    return tuple(whole)


def placed_sketch(piece: Array, whole: Sequence[int], held: Sequence[np.ndarray]) -> str:
    """The sketch of a tensor that has this piece at these positions, and zeros elsewhere.

    The ranks' placed sketches add up to the whole tensor's. The cost goes with the size of the piece.
    """
    flat = piece.flat()
    parts = flat.size // piece.data.size if piece.data.size else 1  # a complex number has two
    starts, run = _runs([*whole, parts], [*held, np.arange(parts)])
    is_small = math.prod(whole) * parts <= SIZE
    total, small = np.zeros((LEFT, WIDTH)), np.zeros(math.prod(whole) * parts if is_small else 0)
    squares, skipped = 0.0, 0
    step = WIDTH if run % WIDTH == 0 and not (starts % WIDTH).any() else 1
    for begin in range(0, flat.size, _CHUNK):
        with np.errstate(all="ignore"):
            x = piece.numbers(begin, begin + _CHUNK, np.float64)
            if not np.einsum("i,i", x, x) < LOWEST**2:
                keep = (np.abs(x) < math.inf) & (x > LOWEST)
                x, skipped = np.where(keep, x, 0.0), skipped + int((~keep).sum())
            squares += float(np.einsum("i,i", x, x))
            which, within = np.divmod(np.arange(begin, begin + x.size, step), run)
            places = starts[which] + within
            if is_small:
                small[places] = x
            elif step == WIDTH:
                total += _signs_of(places // WIDTH) @ x.reshape(-1, WIDTH)
            else:
                total += _projected(places, x)
    with np.errstate(all="ignore"):
        body = small if is_small else (total @ column_signs()).reshape(-1)
    return pack(piece.dtype, Sketch(body, math.sqrt(squares), skipped))


def _runs(whole: list[int], held: list[np.ndarray]) -> tuple[np.ndarray, int]:
    """Where each unbroken run of a piece starts in the flattened whole, and the length of the runs."""
    run = 1
    while whole and len(held[-1]) == whole[-1]:
        run, whole, held = run * whole[-1], whole[:-1], held[:-1]
    starts, stride = np.zeros(1, np.int64), run
    if whole and len(held[-1]) and held[-1][-1] - held[-1][0] == len(held[-1]) - 1:
        run, held = run * len(held[-1]), [*held[:-1], held[-1][:1]]
    for size, along in zip(whole[::-1], held[::-1]):
        starts, stride = (along[:, None] * stride + starts).reshape(-1), stride * size
    return starts, run


def _signs_of(rows: np.ndarray) -> np.ndarray:
    """The sketch's signs for some ascending rows of the whole tensor."""
    blocks, within = np.divmod(rows, BLOCK)
    edges = np.flatnonzero(np.diff(blocks)) + 1
    firsts = blocks[[0, *edges]].tolist()
    return np.hstack([row_signs(block)[:, part] for block, part in zip(firsts, np.split(within, edges))])


def _projected(places: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The share of elements that fill the sketch's rows only in part."""
    rows, columns = np.divmod(places, WIDTH)
    is_new = np.diff(rows, prepend=-1) > 0
    filled = np.zeros((int(is_new.sum()), WIDTH))
    filled[np.cumsum(is_new) - 1, columns] = x
    return _signs_of(rows[is_new]) @ filled


def side_by_side(pieces: Sequence[Sketch]) -> Sketch:
    """The sketch of a whole tensor, from the placed sketches of pieces that do not overlap."""
    projections = np.sum([piece.projections for piece in pieces], axis=0)
    return Sketch(projections, math.hypot(*(p.norm for p in pieces)), sum(p.skipped for p in pieces))


def added(terms: Sequence[Sketch]) -> Sketch:
    """The sketch of a sum. Its norm is an estimate, and no more than its terms allow."""
    projections = np.sum([term.projections for term in terms], axis=0)
    norm = min(float(np.linalg.norm(projections)), sum(term.norm for term in terms))
    return Sketch(projections, norm, max(term.skipped for term in terms))


def scaled(numbers: Sketch, factor: float) -> Sketch:
    return Sketch(numbers.projections * factor, numbers.norm * abs(factor), numbers.skipped)
