"""Where in a tensor the wrong elements lie."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from divergence.numerics.formats import Array
from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference
from divergence.numerics.rows import scale_of
from divergence.numerics.ulp import CHUNK

_CELLS = 48


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    values: tuple[float, float]


@dataclass(frozen=True)
class Pattern:
    text: str
    wrong: int
    total: int
    worst: tuple[Element, ...]
    heatmap: tuple[tuple[float, ...], ...]  # largest scaled error in each cell; inf marks inf or NaN
    axes: tuple[str, str]  # what the heatmap's rows and columns run over


def _scaled_errors(a: Array, b: Array, start: int, rms: float) -> np.ndarray:
    x, y = (Array(t.dtype, t.data.reshape(-1)[start : start + CHUNK]).values() for t in (a, b))
    x, y = (v.astype(np.result_type(v, np.float64)) for v in (x, y))
    with np.errstate(all="ignore"):
        error = np.nan_to_num(np.abs(y - x) / (np.abs(x) + rms), nan=math.inf, posinf=math.inf)
    return np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0.0, error)


def pattern(a: Array, b: Array, difference: Difference, limit: Limit) -> Pattern:
    """Locate the elements whose error, over |a| plus a's RMS, stands out from rounding."""
    scale = difference.scale or difference.other_scale
    threshold = limit.rel if difference.nonfinite else min(limit.rel, difference.worst / 4)
    shape, total = a.shape or (1,), a.data.size
    rms = scale / math.sqrt(total) or 1e-300
    if limit.admits_whole(difference):  # only rows show it, so huge values must not set the scale
        threshold, rms = min(limit.rel, difference.row / 2), scale_of(a, b).typical or rms
    split = max(1, len(shape) - 2) if len(shape) > 3 else len(shape) - 1
    columns = math.prod(shape[split:])
    rows = total // columns
    heat = np.zeros((min(rows, _CELLS), min(columns, _CELLS)))
    hit = [np.zeros(size, bool) for size in shape]
    best: list[tuple[float, int]] = []
    wrong = 0
    for start in range(0, total, CHUNK):
        error = _scaled_errors(a, b, start, rms)
        row, column = np.divmod(np.arange(start, start + error.size), columns)
        cell = row * heat.shape[0] // rows * heat.shape[1] + column * heat.shape[1] // columns
        np.maximum.at(heat.reshape(-1), cell, error)
        found = np.flatnonzero(error > threshold)
        wrong += found.size
        for marks, positions in zip(hit, np.unravel_index(found + start, shape)):
            marks[positions] = True
        top = np.argpartition(-error, min(2, error.size - 1))[:3]
        best = sorted([*best, *((-float(error[i]), start + int(i)) for i in top if error[i])])[:3]
    worst = tuple(_element(a, b, position, shape) for _, position in best)
    heatmap = tuple(tuple(float(f"{value:.2g}") for value in line) for line in heat)
    axes = _dimensions(range(split)), _dimensions(range(split, len(shape)))
    return Pattern(_describe(wrong, total, hit, worst), wrong, total, worst, heatmap, axes)


def _element(a: Array, b: Array, position: int, shape: tuple[int, ...]) -> Element:
    x, y = (complex(Array(t.dtype, t.data.reshape(-1)[position : position + 1]).values()[0]) for t in (a, b))
    part = np.imag if abs(x.imag - y.imag) > abs(x.real - y.real) else np.real
    return Element(tuple(map(int, np.unravel_index(position, shape))), (float(part(x)), float(part(y))))


def _dimensions(dimensions: range) -> str:
    return ("dimensions " if len(dimensions) > 1 else "dimension ") + (", ".join(map(str, dimensions)) or "-")


def _describe(wrong: int, total: int, hit: list[np.ndarray], worst: tuple[Element, ...]) -> str:
    if wrong == 0:
        return "spread thinly, with no element standing out"
    if wrong == 1:
        return f"one element, at {list(worst[0].index)}"
    places = []
    for dimension, marks in enumerate(hit):
        found = np.flatnonzero(marks)
        channels = dimension == 1 and len(hit) >= 4
        if found.size == 1 < marks.size:
            last = found[0] == marks.size - 1
            channel = "the last channel" if last else f"channel {found[0]}"
            index = "the last index" if last else f"index {found[0]}"
            places.append(channel if channels else f"{index} of dimension {dimension}")
        elif found.size < marks.size and found[-1] - found[0] + 1 == found.size and wrong >= 4 * found.size:
            span = f"{found[0]} to {found[-1]}"
            places.append(f"channels {span}" if channels else f"indices {span} of dimension {dimension}")
    if places:
        return f"only in {' and '.join(places)} ({wrong:,} elements)"
    if wrong >= total / 4:
        return f"all over the tensor ({wrong / total:.0%} of the elements)"
    return f"scattered ({wrong:,} of {total:,} elements)"
