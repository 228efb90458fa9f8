"""Exact distances in units in the last place, in constant memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np

from divergence.numerics.formats import Array, coarsest, decode, encode, format_of

CHUNK = 1 << 16
# Each distance below _SINGLE is counted by itself. A larger one's bin is the top of its float32 bit pattern.
_SHIFT, _SINGLE = 15, 8192
_PER_OCTAVE = 1 << (23 - _SHIFT)
_BINS = (127 + 65) * _PER_OCTAVE
_FEW = 1 << 13  # elements, which are sorted in less time than the bins take to add up


@dataclass(frozen=True)
class Ulp:
    dtype: str
    median: int
    p99: int
    max: int
    histogram: tuple[int, ...] = ()  # counts of distance 0, 1, 2-3, 4-7, ...


def ordinals(stored: np.ndarray) -> np.ndarray:
    """Number the floats in order, with both zeros at 0 and each infinity after the largest float."""
    bits = stored.view(f"i{stored.itemsize}")
    sign = bits >> (8 * stored.itemsize - 1)
    ordinal = bits & np.iinfo(bits.dtype).max
    ordinal ^= sign
    ordinal -= sign
    return ordinal


@cache
def _infinity(name: str) -> int:
    return int(ordinals(encode(name, np.array([np.inf])))[0]) - (name == "float8_e4m3fn")


def distances(a: Array, b: Array) -> Iterator[np.ndarray]:
    """Distances chunk by chunk, in the coarser format. Two NaNs are 0 apart; a lone NaN is left out."""
    name = coarsest([a.dtype, b.dtype])
    assert name is not None
    flat = a.flat(), b.flat()
    native = [(f := format_of(array.dtype)) is not None and f.name == name for array in (a, b)]
    for start in range(0, flat[0].size, CHUNK):
        x, y = (
            part if same else encode(name, decode(array.dtype, part))
            for array, same, part in zip((a, b), native, (f[start : start + CHUNK] for f in flat))
        )
        yield _between(x, y, _infinity(name))


def _between(x: np.ndarray, y: np.ndarray, infinity: int) -> np.ndarray:
    signed, unsigned = f"i{x.itemsize}", f"u{x.itemsize}"
    if x.dtype.kind == "f" and x.itemsize > 2 and not math.isnan(x.max()) and not math.isnan(y.max()):
        # Floats of one sign are numbered by their bits. Only the few that straddle zero need more.
        distance = x.view(signed) ^ y.view(signed)
        across = np.flatnonzero(distance < 0) if distance.min() < 0 else None
        np.abs(np.subtract(x.view(signed), y.view(signed), out=distance), out=distance)
        if across is not None:
            distance[across] = np.abs(ordinals(x[across])) + np.abs(ordinals(y[across]))  # may wrap
        return distance.view(unsigned)
    x, y = ordinals(x), ordinals(y)
    distance = (np.maximum(x, y) - np.minimum(x, y)).view(unsigned)  # the view undoes any wrap
    x_nan, y_nan = np.abs(x) > infinity, np.abs(y) > infinity
    distance[x_nan] = 0
    return distance[x_nan == y_nan] if (x_nan != y_nan).any() else distance


def _bins(distance: np.ndarray) -> np.ndarray:
    bins = distance.astype(np.float32).view(np.int32)
    bins >>= _SHIFT
    return bins


def ulp_summary(a: Array, b: Array) -> Ulp | None:
    """The median, 99th percentile (both by nearest rank) and maximum. None for integers."""
    name = coarsest([a.dtype, b.dtype])
    if name is None:
        return None
    if 0 < a.flat().size <= _FEW:
        return _by_sorting(name, next(distances(a, b)))
    counts, largest = np.zeros(_BINS, np.int64), 0
    singles = np.zeros(_SINGLE + 1, np.int64)
    for distance in distances(a, b):
        top = int(distance.max(initial=0))
        largest = max(largest, top)
        if top >= _SINGLE:
            large = np.flatnonzero(distance >= _SINGLE)
            np.add.at(counts, _bins(distance[large]), 1)
            distance[large] = _SINGLE
        small = np.bincount(distance.astype(np.intp))  # most are small, and need no binning
        singles[: small.size] += small
    np.add.at(counts, _bins(np.arange(_SINGLE)), singles[:_SINGLE])
    upto, singles_upto = np.cumsum(counts), np.cumsum(singles[:_SINGLE])
    ranks = [math.ceil(share * int(upto[-1])) for share in (0.5, 0.99)]
    bins = {rank: int(np.searchsorted(upto, rank)) for rank in ranks if rank > singles_upto[-1]}
    members = _members(a, b, set(bins.values()))
    median, p99 = (
        _select(members[bins[rank]], rank - int(upto[bins[rank] - 1]))
        if rank in bins
        else int(np.searchsorted(singles_upto, rank))
        for rank in ranks
    )
    octaves = counts[127 * _PER_OCTAVE :].reshape(-1, _PER_OCTAVE).sum(1)
    return Ulp(name, median, p99, largest, (int(counts[0]), *np.trim_zeros(octaves, "b").tolist()))


def _by_sorting(name: str, distance: np.ndarray) -> Ulp:
    if not distance.size:
        return Ulp(name, 0, 0, 0, (0,))
    distance = np.sort(distance)
    median, p99, largest = (int(distance[math.ceil(share * distance.size) - 1]) for share in (0.5, 0.99, 1))
    edges = np.array([1 << octave for octave in range(largest.bit_length())], distance.dtype)
    below = [0, *distance.searchsorted(edges).tolist(), distance.size]
    return Ulp(name, median, p99, largest, tuple(high - low for low, high in pairwise(below)))


def _members(a: Array, b: Array, wanted: set[int]) -> dict[int, Counter[int]]:
    """A second pass that counts each distance within the few bins that hold a percentile."""
    members: dict[int, Counter[int]] = {bin_: Counter() for bin_ in wanted}
    for distance in distances(a, b) if wanted else ():
        bins = _bins(distance)
        for bin_, counter in members.items():
            values, counts = np.unique(distance[bins == bin_], return_counts=True)
            counter.update(dict(zip(values.tolist(), counts.tolist())))
    return members


def _select(counter: Counter[int], rank: int) -> int:
    values = sorted(counter)
    return values[int(np.searchsorted(np.cumsum([counter[v] for v in values]), rank))]
