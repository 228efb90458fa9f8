"""How much difference rounding explains. docs/verdict.md gives the reasons."""

from __future__ import annotations

import math
from dataclasses import dataclass

from divergence.numerics.formats import format_of
from divergence.numerics.measure import Difference

_WORST_ELEMENT = 4  # the worst element may stray this many times further than the L2 error


def floors(dtype: str) -> int:
    """How many noise floors a healthy kernel may be off. 16-bit kernels accumulate in float32."""
    f = format_of(dtype)
    return 256 if f and f.mantissa >= 23 else 8


@dataclass(frozen=True)
class Limit:
    rel: float = 0.0
    worst: float = 0.0

    @classmethod
    def nominal(cls, dtype: str | None) -> Limit:
        """The least that any layer is allowed. Within it, there is no need to measure a noise floor."""
        f = format_of(dtype)
        if f is None:
            return cls()
        rel = floors(f.name) * f.unit / 2
        return cls(rel, _WORST_ELEMENT * 2 * rel)

    @classmethod
    def of_floor(cls, floor: Difference, multiple: float) -> Limit:
        rel = floor.distance / (floor.scale or floor.other_scale or 1.0)
        return cls(multiple * rel, multiple * _WORST_ELEMENT * floor.worst)

    def __or__(self, other: Limit) -> Limit:
        return Limit(max(self.rel, other.rel), max(self.worst, other.worst))

    def __and__(self, other: Limit) -> Limit:
        return Limit(min(self.rel, other.rel), min(self.worst, other.worst))

    def load(self, difference: Difference) -> float:
        """The share of this limit that a difference takes up; above 1 it is not rounding."""
        pairs = (difference.gap, self.rel), (difference.worst, self.worst)
        return max(error / limit if limit else math.inf if error else 0.0 for error, limit in pairs)

    def admits(self, difference: Difference) -> bool:
        return self.load(difference) <= 1


def output_limit(dtype: str | None) -> float:
    """Outputs further apart than the square root of epsilon have lost half of their digits."""
    f = format_of(dtype) or format_of("float32")
    assert f is not None
    return math.sqrt(2 * f.unit)
