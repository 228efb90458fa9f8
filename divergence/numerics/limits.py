"""How much difference rounding explains. docs/verdict.md gives the reasons."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from divergence.numerics.formats import FORMATS, Array, format_of
from divergence.numerics.measure import Difference, measure
from divergence.spec import Tolerance

_LARGEST_FLIP = 0.08
_WORST_ELEMENT = 4  # the worst element may stray this many times further than the L2 error


def floors(dtype: str) -> int:
    """How many noise floors a healthy kernel may be off. 16-bit kernels accumulate in float32."""
    return 8 if _is_short(dtype) else 256


def _is_short(dtype: str) -> bool:
    return (format_of(dtype) or FORMATS["float32"]).mantissa < 23


@dataclass(frozen=True)
class Limit:
    """A bound for each of a `Difference`'s figures of the same name."""

    rel: float = 0.0
    worst: float = 0.0
    row: float = 0.0
    lean: float = 0.0

    @staticmethod
    @lru_cache(64)
    def nominal(dtype: str | None) -> Limit:
        """The least that any layer is allowed. Within it, there is no need to measure a noise floor."""
        f = format_of(dtype)
        if f is None:
            return Limit()
        rel = floors(f.name) * f.unit / 2
        # A constant that is rounded leans by up to one unit. Tensor cores may truncate, which leans too.
        lean = f.unit if _is_short(f.name) and f.name != "tf32" else rel
        return Limit(rel, _WORST_ELEMENT * 2 * rel, (2 if _is_short(f.name) else 16) * rel, lean)

    @classmethod
    def of_noise(cls, noise: Difference) -> Limit:
        """As far as this noise went, whichever way it goes next time."""
        rel = noise.distance / (noise.scale or noise.other_scale or 1.0)
        return cls(rel, _WORST_ELEMENT * noise.worst, 2 * noise.row, max(rel, noise.row))

    @classmethod
    def of_floor(cls, floor: Difference, dtype: str) -> Limit:
        limit = cls.of_noise(floor) * floors(dtype)
        if _is_short(dtype):
            return replace(limit, lean=limit.rel / 16 + 2 * floor.lean)
        return replace(limit, row=8 * limit.row)  # a long sum's error is not spread evenly over the rows

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        return self.rel, self.worst, self.row, self.lean

    def __or__(self, other: Limit) -> Limit:
        return Limit(*map(max, self.bounds, other.bounds))

    def __and__(self, other: Limit) -> Limit:
        return Limit(*map(min, self.bounds, other.bounds))

    def __mul__(self, factor: float) -> Limit:
        return Limit(self.rel * factor, self.worst * factor, self.row * factor, self.lean * factor)

    def measure(self, a: Array, b: Array, tolerance: Tolerance | None = None) -> Difference:
        """Measure b against a, only as closely as it takes to tell whether this limit admits it."""
        return measure(a, b, screen=self.worst, row_screen=self.row, tolerance=tolerance)

    def load(self, difference: Difference) -> float:
        """The share of this limit that a difference takes up; above 1 it is not rounding."""
        errors = difference.gap, difference.worst, difference.row, difference.lean
        return max(map(_share, errors, self.bounds))

    def admits(self, difference: Difference) -> bool:
        return self.load(difference) <= 1

    def admits_whole(self, difference: Difference) -> bool:
        """Leaves out the rows and the lean."""
        return self.admits(replace(difference, row=0.0, lean=0.0))


def piece_share(dtype: str) -> float:
    """The share of its limit past which a compiled piece is looked into. Its floor adds up many layers'."""
    return 1 / 3 if _is_short(dtype) else 1 / 16


def noise_samples(size: int) -> int:
    """How often to try noise on a result before calling it wrong. A few elements can stay put by luck."""
    return 4 if size < 16 else 1


def control_noise(dtype: str | None) -> float:
    """The most by which the rounding control moves each result of an op: several times what kernels do."""
    return Limit.nominal(dtype or "float32").rel / 2


def kink_noise(size: float, largest: float, norm: float) -> float:
    """The control's noise in a gradient behind a kink, where a value may fall on the other side.

    That costs one element at most, and by Markov's inequality seldom much more than the noise's root.
    """
    return max(size, min(largest / (norm or 1.0), 10 * math.sqrt(size), _LARGEST_FLIP))


def control_margin(size: int) -> float:
    """How many times further than its control a tensor may move. Few elements make a noisy sample."""
    return max(4.0, 10 ** (4 / max(size, 1)))


def _share(error: float, limit: float) -> float:
    if not error:
        return 0.0
    return error / limit if limit and math.isfinite(error) else math.inf


def output_limit(dtype: str | None) -> float:
    """Outputs further apart than the square root of epsilon have lost half of their digits."""
    return math.sqrt(2 * (format_of(dtype) or FORMATS["float32"]).unit)
