"""Two errors that one norm over a whole tensor cannot see: the worst row's, and a lean to one side."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from divergence.numerics.formats import MASK, Array, decode
from divergence.numerics.ulp import CHUNK

_SHORTEST_ROW = 16
_TOWERING = 8  # an element counts for at most this many typical ones
_SAMPLE = 1024
_SIGMAS = 3


def typical_size(a: Array, b: Array) -> float:
    """The median magnitude, without zeros and masks. A sample sets this scale; it judges no element."""
    stride = a.flat().size // _SAMPLE | 1
    x, y = (decode(t.dtype, t.flat()[::stride]).astype(np.float64) for t in (a, b))
    usable = _usable(x, y)
    sizes = (np.sort(np.abs(values[usable & (values != 0)])) for values in (x, y))
    # The larger of the two, because one kernel may leave noise where another leaves zeros.
    return max((float(found[found.size // 2]) for found in sizes if found.size), default=0.0)


def _usable(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    masked = ((x == y) & (np.abs(x) >= MASK)) | ((x <= -MASK) & (y <= -MASK))
    return np.isfinite(x) & np.isfinite(y) & ~masked


def _width(shape: tuple[int, ...]) -> int:
    width = 1
    for size in reversed(shape):
        if width >= _SHORTEST_ROW:
            break
        width *= size
    return min(width, CHUNK)


def _row_sums(a: Array, b: Array, typical: float, work: type[np.floating]) -> Iterator[np.ndarray]:
    """For each row, <a, a>, <b - a, a> and <b - a, b - a>, with towering elements cut down."""
    width = _width(a.shape)
    step = CHUNK // width * width
    for start in range(0, a.flat().size, step):
        x, y = (t.numbers(start, start + step, work) for t in (a, b))
        size = np.maximum(np.abs(x), np.abs(y))
        if not size.max() < MASK:
            usable = _usable(x, y)
            x, y, size = (np.where(usable, values, 0) for values in (x, y, size))
        unit = np.maximum(size / _TOWERING, typical)
        x, d = (np.pad(v, (0, -v.size % width)) if v.size % width else v for v in (x / unit, (y - x) / unit))
        x, d = x.reshape(-1, width), d.reshape(-1, width)
        yield np.stack([np.einsum("ij,ij->i", p, q) for p, q in ((x, x), (d, x), (d, d))]).astype(np.float64)


def row_and_lean(a: Array, b: Array, typical: float, work: type[np.floating]) -> tuple[float, float]:
    """The largest relative L2 error of a row, and the mean slope of b - a over a that chance cannot explain.

    A row is the last dimension, or the last few if that is short. A small row counts as a typical one.
    """
    squares, products, errors = np.concatenate(list(_row_sums(a, b, typical, work)), axis=1)
    width = _width(a.shape)
    scale = np.maximum(squares, width / 4)
    worst, weight = math.sqrt((errors / scale).max()), float((squares / scale).sum())
    if not weight:
        return worst, 0.0
    slope = float((products / scale).sum()) / weight
    between_rows = float((((products - slope * squares) / scale) ** 2).sum()) / weight**2
    noise = max(float((errors / scale).sum()) / weight - slope**2, 0.0)
    chance = _SIGMAS * math.sqrt(max(between_rows, noise / (weight * width)))
    return worst, max(abs(slope) - chance - noise, 0.0)  # noise in `a` flattens the slope by its own square
