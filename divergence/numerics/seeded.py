"""Random numbers that depend on a key alone, so that two machines that never meet draw the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist

import numpy as np

from divergence.numerics.sketch import stream


def uniform(key: str, shape: Sequence[int]) -> np.ndarray:
    """Float32 values strictly between 0 and 1."""
    count = math.prod(shape)
    words = stream(key).random_raw((count + 1) // 2).astype("<u8", copy=False).view("<u4")[:count]
    values = ((words >> 8) | 1).astype(np.float32)
    values *= 2.0**-24
    return values.reshape(tuple(shape))


def normal(key: str, shape: Sequence[int]) -> np.ndarray:
    """Float32 values from 65,536 quantiles of the normal distribution."""
    count = math.prod(shape)
    words = stream(key).random_raw((count + 3) // 4).astype("<u8", copy=False).view("<u2")[:count]
    return _quantiles()[words].reshape(tuple(shape))


def integers(key: str, shape: Sequence[int], low: int, high: int) -> np.ndarray:
    words = stream(key).random_raw(math.prod(shape)) % np.uint64(high - low)
    return (words.astype(np.int64) + low).reshape(tuple(shape))


@cache
def _quantiles() -> np.ndarray:
    # Computed in float64 and rounded to float32, which hides the last bits in which processors differ.
    levels = (np.arange(1 << 16) + 0.5) / (1 << 16)
    return np.fromiter(map(NormalDist().inv_cdf, levels.tolist()), np.float32)


def upstream(path: str, shape: Sequence[int], is_complex: bool) -> np.ndarray:
    """The gradient that enters one output. It shrinks with the size, to keep float16 sums in range."""
    values = normal(f"upstream/{path}", shape)
    if is_complex:
        values = values.astype(np.complex64)
        values.imag = normal(f"upstream/{path}/imaginary", shape)
    values *= 2.0 ** -(math.prod(shape).bit_length() // 4)
    return values
