"""How much difference rounding explains. docs/reference/verdict.md gives the reasons."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from divergence.numerics import thresholds
from divergence.numerics.formats import FORMATS, Array, format_of
from divergence.numerics.measure import Difference, measure
from divergence.spec import Tolerance


def floors(dtype: str) -> float:
    """How many noise floors a healthy kernel may be off."""
    return thresholds.FLOORS_16_BIT if _is_short(dtype) else thresholds.FLOORS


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
        row = thresholds.WORST_ROW_16_BIT if _is_short(f.name) else thresholds.WORST_ROW
        return Limit(rel, thresholds.WORST_ELEMENT * 2 * rel, row * rel, lean)

    @classmethod
    def of_noise(cls, noise: Difference) -> Limit:
        """As far as this noise went, whichever way it goes next time."""
        rel = noise.distance / (noise.scale or noise.other_scale or 1.0)
        return cls(
            rel,
            thresholds.WORST_ELEMENT * noise.worst,
            thresholds.WORST_ROW_16_BIT * noise.row,
            max(rel, noise.row),
        )

    @classmethod
    def of_floor(cls, floor: Difference, dtype: str) -> Limit:
        limit = cls.of_noise(floor) * floors(dtype)
        if _is_short(dtype):
            return replace(limit, lean=limit.rel * thresholds.LEAN_SHARE_16_BIT + 2 * floor.lean)
        # A long sum's error is not spread evenly over the rows.
        return replace(limit, row=thresholds.WORST_ROW * floor.row * floors(dtype))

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
    return thresholds.PIECE_SHARE_16_BIT if _is_short(dtype) else thresholds.PIECE_SHARE


def noise_samples(size: int) -> int:
    """How often to try noise on a result before calling it wrong. A few elements can stay put by luck."""
    return 4 if size < thresholds.FEW_ELEMENTS else 1


def control_noise(dtype: str | None) -> float:
    """The most by which the rounding control moves each result of an op: several times what kernels do."""
    return Limit.nominal(dtype or "float32").rel / 2


def kink_noise(size: float, largest: float, norm: float) -> float:
    """The control's noise in a gradient behind a kink, where a value may fall on the other side.

    That costs one element at most, and by Markov's inequality seldom much more than the noise's root.
    """
    return max(size, min(largest / (norm or 1.0), 10 * math.sqrt(size), thresholds.LARGEST_FLIP))


def control_margin(size: int) -> float:
    """How many times further than its control a tensor may move. Few elements make a noisy sample."""
    return max(thresholds.CONTROL_MARGIN, 10 ** (thresholds.SMALL_TENSOR_DIGITS / max(size, 1)))


def _share(error: float, limit: float) -> float:
    if not error:
        return 0.0
    return error / limit if limit and math.isfinite(error) else math.inf


def output_limit(dtype: str | None) -> float:
    """Outputs further apart than the square root of epsilon have lost half of their digits."""
    return min(math.sqrt(2 * (format_of(dtype) or FORMATS["float32"]).unit), thresholds.GROSS)


def inherited_limit(gap: float, gain: float) -> float:
    """How far apart a result may be if what it is made from is `gap` apart. No gain makes a gross error."""
    return min(gain * gap, max(thresholds.GROSS, thresholds.CLEARLY * gap))


def flip_limit(size: int, gap: float) -> float:
    """How far apart so many labels may be, if they are picked from numbers that are `gap` apart."""
    a_few_flips = thresholds.CLEARLY / math.sqrt(size or 1)
    return max(thresholds.GROSS, a_few_flips, thresholds.DRIFT_ROOT_GAIN * math.sqrt(gap))


def is_mostly_noise(difference: Difference, noise: float) -> bool:
    """`noise` is the `gap` by which a control moved the tensors."""
    return 2 * noise * difference.least_scale >= max(difference.scale, difference.other_scale)


def is_multiple(difference: Difference, noise: float = 0.0, least: float = 0.0) -> bool:
    """Whether one tensor is the other with another sign or size. Rounding adds noise, which does neither.

    That says nothing of a tensor that is mostly noise: `noise` is the `gap` by which a control moved it.
    The sizes must differ by the share `least`, if that is more than usual.
    """
    larger = max(difference.scale, difference.other_scale)
    if not math.isfinite(difference.gap) or is_mostly_noise(difference, noise):
        return False
    is_reversed = difference.distance > thresholds.REVERSED * larger
    is_scaled = difference.norm_change > max(thresholds.GROSS, least, difference.gap / 2)
    return is_reversed or is_scaled
