"""A sketch that is cheap enough for every step of a script, and that adds up over tensors and over shards.

A tensor is taken as a matrix, and multiplied on both sides by seeded signs. Those are plain products, so a
framework can make them on the tensor's own device. Stored traces depend on every constant here.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from divergence.numerics import shards, sketch
from divergence.numerics.formats import MASK, Array
from divergence.numerics.sketch import LEFT, RIGHT, Sketch

_PERIOD = 65_521  # a prime, after which the signs repeat
LONGEST = 1 << 20  # a tensor with a longer dimension is flattened and cut into rows of `WIDTH`
WIDTH = 4096
_ROW_STRIDE = 4099


@cache
def _table(key: str, count: int) -> np.ndarray:
    bits = sketch.stream(f"summary {key}").random_raw(_PERIOD * count) >> 63
    return ((bits * 2.0 - 1.0) / math.sqrt(count)).astype(np.float32).reshape(_PERIOD, count)


def _flat_positions(sizes: Sequence[int], held: Sequence[np.ndarray]) -> np.ndarray:
    flat = np.zeros(1, np.int64)
    for size, positions in zip(sizes, held):
        flat = (flat[:, None] * size + positions).reshape(-1)
    return flat


def signs(shape: tuple[int, ...], axes: Iterable[shards.Axis] = ()) -> tuple[np.ndarray, np.ndarray]:
    """`left @ piece @ right` is the sketch of a rank's piece, reshaped to fit. `shape` is of the whole."""
    held = shards.positions(shape, axes)
    split = min(range(len(shape) + 1), key=lambda at: math.prod(shape[:at]) + math.prod(shape[at:]))
    rows, columns = _flat_positions(shape[:split], held[:split]), _flat_positions(shape[split:], held[split:])
    return np.ascontiguousarray(_table("rows", LEFT)[rows % _PERIOD].T), _table("columns", RIGHT)[
        columns % _PERIOD
    ]


class Rows(NamedTuple):
    """Where a call's rows stand among all that its model is given."""

    first: int
    size: int
    real: np.ndarray | None = None  # for each row and position, whether it is no padding


class RowSigns(NamedTuple):
    """`left @ tensor.reshape(-1, len(right))[picked] @ right` adds up over rows, however they are batched."""

    picked: np.ndarray
    left: np.ndarray
    right: np.ndarray


def row_signs(shape: tuple[int, ...], rows: Rows, may_be_padded: bool) -> RowSigns | None:
    """None if the tensor is not by row. Padded positions are left out, and the others counted from 0."""
    if shape[:1] != (rows.size,) or not math.prod(shape) or math.prod(shape[2:]) > LONGEST:
        return None
    if rows.real is not None and shape[:2] == rows.real.shape and (may_be_padded or len(shape) > 2):
        real = rows.real
    else:
        real = np.ones((rows.size, shape[1] if len(shape) > 2 else 1), bool)
    places = (rows.first + np.arange(rows.size))[:, None] * _ROW_STRIDE + real.cumsum(1) - 1
    columns = np.arange(math.prod(shape) // real.size)
    left, right = _table("rows", LEFT)[places[real] % _PERIOD].T, _table("columns", RIGHT)[columns % _PERIOD]
    return RowSigns(np.flatnonzero(real), np.ascontiguousarray(left), right)


def of_array(array: Array, by_row: RowSigns | None = None) -> Sketch:
    """It leaves out, and counts, inf, NaN and masks. With `by_row`, the array holds the picked rows."""
    values = array.values()
    values = np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values
    values = values.astype(np.float64 if array.dtype == "float64" else np.float32, copy=False)
    usable = np.isfinite(values) & (values > -MASK)
    values = np.where(usable, values, 0)
    if by_row is None and max(values.shape, default=0) > LONGEST:
        values = np.pad(values.reshape(-1), (0, -values.size % WIDTH)).reshape(-1, WIDTH)
    left, right = (by_row.left, by_row.right) if by_row else signs(values.shape)
    projections = left @ values.reshape(left.shape[1], right.shape[0]) @ right
    norm = math.sqrt(np.square(values, dtype=np.float64).sum())
    return Sketch(projections.reshape(-1).astype(np.float64), norm, int(usable.size - usable.sum()))


def word_sum(array: Array) -> int:
    """The sum of the elements' bits, modulo 2**32. It is blind to order, which the sketch is not."""
    flat = array.flat()
    return int(flat.view(f"int{8 * flat.itemsize}").sum(dtype=np.int64)) % 2**32


def pack_norms(norms: Sequence[float]) -> str:
    """In bfloat16, as base64."""
    return base64.b64encode(Array.rounded(np.array(norms), "bfloat16").data.astype("<u2").tobytes()).decode()


def unpack_norms(text: str) -> np.ndarray:
    return Array("bfloat16", np.frombuffer(base64.b64decode(text), "<u2")).values().astype(np.float64)
