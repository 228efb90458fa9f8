"""Says what a difference between two batches or weights looks like, and so where it came from."""

from __future__ import annotations

import itertools
import math

import numpy as np

from divergence.numerics.formats import FORMATS, format_of
from divergence.numerics.measure import Difference
from divergence.trace.schema import Stored

_CLOSE = 1e-4
_STATISTICS = ("mean", "variance")  # state that is measured on data, not trained


def _close(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and bool(np.linalg.norm(a - b) <= _CLOSE * np.linalg.norm(a))


def _factor(scale: float) -> str:
    return f"1/{1 / scale:.4g}" if 0 < scale < 0.5 else f"{scale:.4g}"


def _affine(a: np.ndarray, b: np.ndarray) -> tuple[float, float] | None:
    """The scale and shift that turn a into b, if there are any."""
    if a.size < 3 or not a.std():
        return None
    scale = float(((a - a.mean()) * (b - b.mean())).mean() / a.var())
    shift = float(b.mean() - scale * a.mean())
    return (scale, shift) if scale and _close(b, scale * a + shift) else None


def _same_rows(a: np.ndarray, b: np.ndarray) -> bool:
    return a.ndim > 0 and sorted(row.tobytes() for row in a[:, None]) == sorted(
        row.tobytes() for row in b[:, None]
    )


def describe_batch(a: np.ndarray, b: np.ndarray) -> str | None:
    """How side 1's tensor `b` relates to side 0's `a`."""
    if a.shape != b.shape:
        return _other_shapes(a, b)
    if _same_rows(a, b):
        return "the same samples are in another order"
    if a.dtype.kind in "iu" and b.dtype.kind in "iu" and (relabelled := _other_ids(a, b)):
        return relabelled
    if a.dtype.kind == "c" or b.dtype.kind == "c":
        return None
    x, y = (np.nan_to_num(t.astype(np.float64), posinf=0.0, neginf=0.0) for t in (a, b))
    return _other_values(x, y) or _other_places(x, y) or f"{np.mean(a != b):.1%} of the values differ"


def _other_shapes(a: np.ndarray, b: np.ndarray) -> str:
    may_be_permuted = sorted(a.shape) == sorted(b.shape) and a.ndim < 6
    orders = itertools.permutations(range(a.ndim)) if may_be_permuted else ()
    if any(_close(a.transpose(order) * 1.0, b * 1.0) for order in orders):
        return f"the axes are in another order, {a.shape} against {b.shape}"
    return f"the shapes differ, {a.shape} against {b.shape}"


def _other_ids(a: np.ndarray, b: np.ndarray) -> str | None:
    pairs = len(np.unique(np.stack([a.reshape(-1), b.reshape(-1)]), axis=1).T)
    if not (pairs == len(np.unique(a)) == len(np.unique(b)) and 2 < pairs < a.size):
        return None
    shifts = np.unique(b.astype(np.int64) - a)
    if len(shifts) == 1:
        return f"every id is shifted by {shifts[0]}, so the vocabulary has an offset"
    return "the ids are a one-to-one relabelling, so the vocabulary order differs"


def _other_values(x: np.ndarray, y: np.ndarray) -> str | None:
    for name in ("bfloat16", "float16"):
        if any(np.array_equal(FORMATS[name].round(p), q) for p, q in ((x, y), (y, x))):
            return f"these values went through {name}"
    if fit := _affine(x, y):
        if abs(fit[1]) <= _CLOSE * y.std():
            return f"inputs are scaled by {_factor(fit[0])}"
        change = f"scaled by {_factor(fit[0])} and shifted by {fit[1]:.4g}"
        return f"inputs are {change}, so the normalisation differs"
    for axis in (axis for axis in range(x.ndim) if 2 <= x.shape[axis] <= 4 and (axis or x.ndim == 3)):
        for order in itertools.permutations(range(x.shape[axis])):
            if _close(x.take(order, axis), y):
                return f"channels are swapped: axis {axis} is in the order {order}, as in RGB against BGR"
        if all(_affine(x.take([c], axis), y.take([c], axis)) for c in range(x.shape[axis])):
            return "each channel has another scale and shift, so the mean and standard deviation differ"
    return None


def _other_places(x: np.ndarray, y: np.ndarray) -> str | None:
    for axis in range(x.ndim):
        if _close(np.flip(x, axis), y):
            return f"axis {axis} is reversed"
    if x.ndim >= 2 and _close(x.swapaxes(-1, -2), y):
        return "the last two axes are transposed"
    if x.ndim == 2 and np.array_equal(np.sort(x, 1), np.sort(y, 1)):
        return "each sample has the same values in other places, as with padding on the other side"
    return None


def describe_targets(a: np.ndarray, b: np.ndarray) -> str | None:
    if a.shape == b.shape and a.dtype.kind in "iu" and b.dtype.kind in "iu":
        pairs = np.unique(np.stack([a.reshape(-1), b.reshape(-1)]), axis=1).T
        if len(pairs) == len(np.unique(a)) == len(np.unique(b)) < a.size:
            old, new = next(pair for pair in pairs if pair[0] != pair[1])
            return f"the labels are numbered differently: side 0's {old} is side 1's {new}"
    return describe_batch(a, b)


def describe_weights(
    a: Stored,
    b: Stored,
    sketches: tuple[np.ndarray, np.ndarray] | None,
    difference: Difference,
    unsaved: bool,
    name: str = "",
) -> str:
    """The same for two weights, of which only fingerprints are stored."""
    if name == "vocabulary":  # its words as text, in the order of their ids
        if a.shape == b.shape and math.isclose(difference.scale, difference.other_scale, rel_tol=1e-9):
            return "the same words seem to be in another order, so they get other ids"
        return "the vocabularies hold different words"
    if a.shape != b.shape:
        return f"the shapes differ, {a.shape} against {b.shape}"
    norms = sorted([difference.scale, difference.other_scale])
    if difference.nonfinite or 0 < norms[0] < norms[1] / 1e8:
        return "one side holds inf, NaN or values of a wild size, as uninitialised memory does"
    for side, (mine, other) in enumerate(((a, b), (b, a))):
        f = format_of(mine.fits)
        if f and mine.fits != other.fits and difference.rel <= 2 * f.unit:
            return f"on side {side}, these weights went through {f.name}"
    if name in _STATISTICS:
        return "these statistics were taken from other data on each side, or on one side from none"
    if not difference.scale or not difference.other_scale:
        never = "set" if unsaved else "loaded"
        return f"they are all zero on side {int(bool(difference.scale))}, as if never {never}"
    fit = float(sketches[0] @ sketches[1] / (sketches[0] @ sketches[0] or 1.0)) if sketches else 1.0
    if sketches and fit and abs(fit - 1) > 10 * _CLOSE and _close(fit * sketches[0], sketches[1]):
        return f"they are scaled by {_factor(fit)}"
    if difference.rel > 0.01 and abs(difference.other_scale / difference.scale - 1) < 1e-6:
        return "they have the same norm but other places, as after a transpose or reordering"
    if unsaved:
        return "no checkpoint holds them, so each side made its own or left the memory uninitialised"
    if difference.gap > 0.5:
        return "they are unrelated, as if one side kept its initial values because they did not load"
    return "they are close but not equal, as from another checkpoint"
