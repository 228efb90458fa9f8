"""Two errors that one norm over a whole tensor cannot see: the worst row's, and a lean to one side."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from divergence.numerics import thresholds
from divergence.numerics.formats import MASK, Array, decode
from divergence.numerics.ulp import CHUNK

_SHORTEST_ROW = 16
TOWERING = 8  # an element counts for at most this many typical ones
_LEAST_MASK = 16
_SAMPLE = 1024


class Scale(NamedTuple):
    typical: float  # the median magnitude, without zeros and masks
    masks: float = MASK  # the magnitude from which values count as masks


def sample_stride(size: int) -> int:
    return size // _SAMPLE | 1


def scale_of(a: Array, b: Array) -> Scale:
    """A sample sets the scale; it judges no element."""
    stride = sample_stride(a.flat().size)
    x, y = (decode(t.dtype, t.flat()[::stride]).astype(np.float64) for t in (a, b))
    return scale_of_samples(x, y)


def scale_of_samples(x: np.ndarray, y: np.ndarray) -> Scale:
    usable = _usable(x, y, MASK)
    # The larger of the two, because one kernel may leave noise where another leaves zeros.
    return max(_scale(np.sort(np.abs(values[usable & (values != 0)]))) for values in (x, y))


def _scale(sizes: np.ndarray) -> Scale:
    if not sizes.size:
        return Scale(0.0)
    median = float(sizes[sizes.size // 2])
    rest = sizes[sizes < median / 2]
    # A smaller mask gives itself away: most values are about the same, and tower over all the others.
    if median > _LEAST_MASK and rest.size and rest[-1] < median / 16 and sizes[-1] < 1.2 * sizes[rest.size]:
        return Scale(float(rest[rest.size // 2]), median / 2)
    return Scale(median)


def _usable(x: np.ndarray, y: np.ndarray, masks: float) -> np.ndarray:
    masked = (np.minimum(x, y) >= masks) | (np.maximum(x, y) <= -masks)
    return np.isfinite(x) & np.isfinite(y) & ~masked


def width_of(shape: tuple[int, ...]) -> int:
    width = 1
    for size in reversed(shape):
        if width >= _SHORTEST_ROW:
            break
        width *= size
    return min(width, CHUNK)


def _row_sums(a: Array, b: Array, scale: Scale, work: type[np.floating]) -> Iterator[np.ndarray]:
    """For each row, <a, a>, <b - a, a> and <b - a, b - a>, with towering elements cut down."""
    width = width_of(a.shape)
    step = CHUNK // width * width
    for start in range(0, a.flat().size, step):
        x, y = (t.numbers(start, start + step, work) for t in (a, b))
        size = np.abs(x)
        np.maximum(size, np.abs(y), out=size)
        if not size.max() < scale.masks:
            usable = _usable(x, y, scale.masks)
            x, y, size = (np.where(usable, values, 0) for values in (x, y, size))
        size *= 1 / TOWERING
        unit, d = size.clip(scale.typical, np.inf, out=size), y - x
        d /= unit
        x = np.divide(x, unit, out=unit)
        x, d = (np.pad(v, (0, -v.size % width)) if v.size % width else v for v in (x, d))
        x, d = x.reshape(-1, width), d.reshape(-1, width)
        yield np.array([np.einsum("ij,ij->i", p, q) for p, q in ((x, x), (d, x), (d, d))], np.float64)


def row_and_lean(a: Array, b: Array, scale: Scale, work: type[np.floating]) -> tuple[float, float]:
    """The largest relative L2 error of a row, and the mean slope of b - a over a that chance cannot explain.

    A row is the last dimension, or the last few if that is short. A small row counts as a typical one.
    """
    return of_sums(np.concatenate(list(_row_sums(a, b, scale, work)), axis=1), width_of(a.shape))


def of_sums(sums: Any, width: int) -> tuple[float, float]:
    """`row_and_lean` from each row's three sums, in an array of NumPy or of a framework."""
    squares, products, errors = sums
    norms = squares.clip(min=width / 4)
    worst, weight = math.sqrt((errors / norms).max()), float((squares / norms).sum())
    if weight * width < thresholds.LEAN_ELEMENTS:
        return worst, 0.0
    slope = float((products / norms).sum()) / weight
    between_rows = float((((products - slope * squares) / norms) ** 2).sum()) / weight**2
    noise = max(float((errors / norms).sum()) / weight - slope**2, 0.0)
    chance = thresholds.LEAN_SIGMAS * math.sqrt(max(between_rows, noise / (weight * width)))
    return worst, max(abs(slope) - chance - noise, 0.0)  # noise in `a` flattens the slope by its own square
