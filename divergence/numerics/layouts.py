"""The same elements in another arrangement: channels first or last, time first, and merged or split axes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, permutations
from operator import mul

import numpy as np

from divergence.numerics.formats import MASK, Array
from divergence.numerics.measure import measure

Shape = tuple[int, ...]
_MOST_AXES = 5  # that are longer than one


@dataclass(frozen=True)
class Layout:
    """From one tensor to another: split it into `axes`, and put those in this `order`."""

    axes: tuple[int, ...]
    order: tuple[int, ...]

    def reversed(self) -> Layout:
        return Layout(tuple(self.axes[n] for n in self.order), tuple(np.argsort(self.order).tolist()))


def arranged(array: Array, shape: Shape, layout: Layout | None = None) -> Array:
    """With no layout, the elements keep their order."""
    data = array.data.reshape(layout.axes).transpose(layout.order) if layout else array.data
    return Array(array.dtype, np.ascontiguousarray(data).reshape(shape))


def _merges_into(axes: Shape, shape: Shape) -> bool:
    return set(accumulate(shape, mul)) - {1} <= set(accumulate(axes, mul))


def _reorderings(shape: Shape, merged: Shape) -> list[Layout]:
    axes = tuple(size for size in shape if size != 1)
    orders = list(permutations(range(len(axes))))[1:] if len(axes) <= _MOST_AXES else []
    return [Layout(axes, order) for order in orders if _merges_into(tuple(axes[n] for n in order), merged)]


@lru_cache(4096)
def between(source: Shape, target: Shape) -> tuple[Layout | None, ...]:
    """Every way from one shape to the other. None comes first, unless only reordered axes fit the shapes."""
    if math.prod(source) != math.prod(target):
        return ()
    layouts = [*_reorderings(source, target), *(each.reversed() for each in _reorderings(target, source))]
    keeps_order = _merges_into(source, target) or _merges_into(target, source)
    return (None, *dict.fromkeys(layouts)) if keeps_order else (*dict.fromkeys(layouts), None)


def closest(source: Array, target: Array, layouts: tuple[Layout | None, ...]) -> Layout | None:
    """The first of the layouts, unless another one brings the source much nearer to the target."""
    if len(layouts) < 2:
        return layouts[0] if layouts else None
    gaps = [measure(arranged(source, target.shape, each), target, screen=math.inf).gap for each in layouts]
    return layouts[gaps.index(min(gaps))] if min(gaps) < gaps[0] / 2 else layouts[0]


def moments(array: Array) -> tuple[float, ...]:
    """Figures that no layout changes. None of them is further from another tensor's than the tensors are."""
    x = array.numbers(0, array.flat().size, np.float64)
    x = np.where(np.isfinite(x) & (x > -MASK), x, 0.0)
    root = math.sqrt(x.size)
    return tuple(map(float, (np.linalg.norm(x), x.sum() / root, np.abs(x).sum() / root, x.max(), x.min())))
