"""How far one tensor is from another. Every element counts; nothing is sampled."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from divergence.numerics.formats import MASK, Array, coarsest, format_of
from divergence.numerics.padding import is_same_mask
from divergence.numerics.rows import Scale, row_and_lean, scale_of
from divergence.numerics.ulp import CHUNK, Ulp, distances, ulp_summary
from divergence.spec import Tolerance

_UNTHREADED = 1 << 13  # for a longer sum in float64, BLAS would wake its own threads


@dataclass(frozen=True)
class Difference:
    """Tensor b measured against tensor a, over the elements that are finite in both."""

    identical: bool = False
    distance: float = 0.0  # L2 norm of b - a
    scale: float = 0.0  # L2 norm of a
    other_scale: float = 0.0  # L2 norm of b
    worst: float = 0.0  # largest |b - a| / (|a| + RMS of a); an upper bound when under `screen`
    row: float = 0.0  # the worst row's relative error, which huge values cannot hide; 0 when screened out
    lean: float = 0.0  # how far b is a multiple of a other than 1; 0 when screened out
    nonfinite: int = 0  # elements that disagree about inf or NaN
    mismatched: bool = False  # the shapes or kinds differ, so there are no figures
    estimated: bool = False  # from sketches
    violates: bool = False  # breaks the user's tolerance
    ulp: Ulp | None = None

    @property
    def rel(self) -> float:
        """Relative L2 error; infinite when the tensors disagree about inf, NaN or shape."""
        if self.nonfinite or self.mismatched:
            return math.inf
        return self.distance / (self.scale or self.other_scale or self.distance) if self.distance else 0.0

    @property
    def gap(self) -> float:
        """`rel` against the smaller tensor, so that it is the same whichever side is wrong."""
        return max(self.rel, self.distance / self.other_scale if self.other_scale else 0.0)

    @property
    def least_scale(self) -> float:
        """The norm that `gap` is taken over: the smaller one, unless that is zero."""
        return min(self.scale or self.other_scale, self.other_scale or self.scale)

    @property
    def norm_change(self) -> float:
        """How far apart the two norms are, as `gap` counts."""
        return abs(self.other_scale - self.scale) / (self.least_scale or 1.0)

    def reversed(self) -> Difference:
        """The relative error of a against b."""
        return replace(self, scale=self.other_scale, other_scale=self.scale)


IDENTICAL = Difference(identical=True)


class Sums(NamedTuple):
    """What one pass over two tensors' elements gives."""

    distance: float
    scale: float
    other: float
    peak: float  # the largest |b - a|
    size: int  # how many elements were measured
    nonfinite: int = 0


class Elements(Protocol):
    """The further passes over two tensors, on the host or on a device."""

    def worst(self, rms: float) -> float: ...

    def scale(self) -> Scale: ...

    def row_and_lean(self, scale: Scale) -> tuple[float, float]: ...


def same_bits(a: Array, b: Array) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    x, y = a.bytes(), b.bytes()
    if x.size <= CHUNK:
        return x.tobytes() == y.tobytes()
    if x.size % 8 == 0:
        x, y = x.view(np.uint64), y.view(np.uint64)
    return all((x[i : i + CHUNK] == y[i : i + CHUNK]).all() for i in range(0, x.size, CHUNK))


def count_nonfinite(array: Array) -> int:
    chunks = (array.numbers(i, i + CHUNK, np.float64) for i in range(0, array.flat().size, CHUNK))
    return sum(int(np.count_nonzero(~np.isfinite(chunk))) for chunk in chunks)


def has_nan(array: Array) -> bool:
    chunks = (array.numbers(i, i + CHUNK, np.float32) for i in range(0, array.flat().size, CHUNK))
    with np.errstate(over="ignore"):
        return format_of(array.dtype) is not None and any(np.isnan(chunk.min()) for chunk in chunks)


def _work_type(a: Array, b: Array) -> type[np.floating]:
    formats = format_of(a.dtype), format_of(b.dtype)
    return np.float32 if all(f and f.mantissa <= 23 for f in formats) else np.float64


def _pairs(a: Array, b: Array) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    work = _work_type(a, b)
    for start in range(0, a.flat().size, CHUNK):
        yield a.numbers(start, start + CHUNK, work), b.numbers(start, start + CHUNK, work)


def _comparable(a: Array, b: Array, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Drop what is not a number to measure, and count the disagreements among it."""
    x, y = x.astype(np.float64), y.astype(np.float64)
    # `finfo(dtype).min` and -inf mean the same in a mask, whatever the dtype.
    lowest = [-f.max / 2 if (f := format_of(array.dtype)) else -math.inf for array in (a, b)]
    masked = ((x == y) & (x <= -MASK)) | ((x <= lowest[0]) & (y <= lowest[1]) & (a.dtype != b.dtype))
    finite = np.isfinite(x) & np.isfinite(y)
    agreed = masked | (x == y) | (np.isnan(x) & np.isnan(y))
    keep = finite & ~masked
    return x[keep], y[keep], int((~finite & ~agreed).sum())


def _norm(x: np.ndarray) -> float:
    peak = float(np.abs(x).max(initial=0.0))
    if not 0 < peak < math.inf:
        return peak
    scaled = x / peak
    return peak * math.sqrt(_squares(scaled))


def _squares(x: np.ndarray) -> float:
    if x.dtype == np.float32 or x.size <= _UNTHREADED:
        return float(x.dot(x))
    return sum(_squares(x[start : start + _UNTHREADED]) for start in range(0, x.size, _UNTHREADED))


def measure(
    a: Array,
    b: Array,
    *,
    ulp: bool = False,
    screen: float = 0.0,
    row_screen: float = 0.0,
    tolerance: Tolerance | None = None,
) -> Difference:
    """Measure b against a.

    `worst` and the rows take more passes, spent only if they may exceed their screens.
    An infinite `screen` asks for the L2 figures alone.
    """
    if a.shape != b.shape or a.flat().size != b.flat().size:
        return Difference(mismatched=True, violates=True)
    if same_bits(a, b) or is_same_mask(a, b):
        return IDENTICAL
    pair = _HostPair(a, b)
    with np.errstate(all="ignore"):
        found = figures(pair, pair.sums(), screen, row_screen)
        if tolerance is not None:
            found = replace(found, violates=found.nonfinite > 0 or _violates(a, b, tolerance))
    if not found.distance and coarsest([a.dtype, b.dtype]) is None and (a.data != b.data).any():
        found = replace(found, distance=1.0, worst=1.0)  # integers too large for float64 to tell apart
    return replace(found, ulp=ulp_summary(a, b)) if ulp else found


def figures(pair: Elements, sums: Sums, screen: float, row_screen: float) -> Difference:
    """Goes over the elements again only for the figures that the sums leave in doubt."""
    rms = (sums.scale or sums.other) / math.sqrt(sums.size or 1)
    worst = sums.peak / rms if rms else 0.0
    if worst > screen:
        worst = pair.worst(rms)
    usual = pair.scale() if sums.peak and screen < math.inf else Scale(0.0)
    uneven = usual.typical and sums.peak > usual.typical * row_screen / 2
    row, lean = pair.row_and_lean(usual) if uneven else (0.0, 0.0)
    return Difference(False, sums.distance, sums.scale, sums.other, worst, row, lean, sums.nonfinite)


def fits_float32(a_squares: float, b_squares: float, peak: float) -> bool:
    """Whether these sums, and the squares of differences up to `peak`, lost nothing to its range."""
    return 1e-24 < a_squares < 1e30 and b_squares < 1e30 and (peak == 0 or 1e-15 < peak < 1e15)


class _HostPair:
    """The `Elements` of two arrays."""

    def __init__(self, a: Array, b: Array) -> None:
        self._a, self._b = a, b

    def sums(self) -> Sums:
        distance = scale = other = peak = 0.0
        nonfinite = count = 0
        for x, y in _pairs(self._a, self._b):
            d = y - x
            xx, yy, dd = _squares(x), _squares(y), _squares(d)
            top = max(float(d.max()), -float(d.min()))
            if fits_float32(xx, yy, top) and (xx < MASK**2 or x.min() > -MASK):
                norms = math.sqrt(dd), math.sqrt(xx), math.sqrt(yy)
            else:
                x, y, disagreed = _comparable(self._a, self._b, x, y)
                nonfinite += disagreed
                norms, top = (_norm(y - x), _norm(x), _norm(y)), float(np.abs(y - x).max(initial=0.0))
            distance, scale, other = map(math.hypot, (distance, scale, other), norms)
            peak, count = max(peak, top), count + x.size
        return Sums(distance, scale, other, peak, count, nonfinite)

    def worst(self, rms: float) -> float:
        return max(_worst(self._a, self._b, x, y, rms) for x, y in _pairs(self._a, self._b))

    def scale(self) -> Scale:
        return scale_of(self._a, self._b)

    def row_and_lean(self, scale: Scale) -> tuple[float, float]:
        return row_and_lean(self._a, self._b, scale, _work_type(self._a, self._b))


def _worst(a: Array, b: Array, x: np.ndarray, y: np.ndarray, rms: float) -> float:
    errors, sizes = y - x, np.abs(x)
    sizes += rms
    errors /= sizes
    worst = float(np.abs(errors, out=errors).max())
    if math.isfinite(worst) and x.min() > -MASK:
        return worst
    x, y, _ = _comparable(a, b, x, y)
    return float((np.abs(y - x) / (np.abs(x) + rms)).max(initial=0.0))


def _violates(a: Array, b: Array, tolerance: Tolerance) -> bool:
    if tolerance.exact:
        return True
    if tolerance.max_ulp is not None:
        if coarsest([a.dtype, b.dtype]) is None:
            return bool((a.data != b.data).any())
        if any(int(d.max(initial=0)) > tolerance.max_ulp for d in distances(a, b)):
            return True
    if tolerance.rtol is None and tolerance.atol is None:
        return False
    comparable = (_comparable(a, b, x, y) for x, y in _pairs(a, b))
    rtol, atol = tolerance.rtol or 0.0, tolerance.atol or 0.0
    return any((np.abs(y - x) > atol + rtol * np.abs(x)).any() for x, y, _ in comparable)


def together(differences: Iterable[Difference]) -> Difference:
    """The difference of several tensors as if they were one. Those that are equal must bring their norms."""
    parts = list(differences)
    return Difference(
        identical=all(d.identical for d in parts),
        distance=math.hypot(*(d.distance for d in parts)),
        scale=math.hypot(*(d.scale for d in parts)),
        other_scale=math.hypot(*(d.other_scale for d in parts)),
        nonfinite=sum(d.nonfinite for d in parts),
        mismatched=any(d.mismatched for d in parts),
        estimated=any(d.estimated for d in parts),
    )


def widest(differences: Iterable[Difference]) -> Difference:
    return max((d for d in differences if not d.identical), key=lambda d: d.rel, default=IDENTICAL)
