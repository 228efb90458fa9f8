"""How far apart two sides have come within one step, and so what counts as a jump."""

from __future__ import annotations

import math

from divergence.numerics.limits import Limit, output_limit
from divergence.numerics.measure import Difference
from divergence.sides.placed import is_of_a_weight
from divergence.terms import Slot

_GAIN = 32.0  # how much one layer may magnify an error
_GROSS = 0.2  # a reduction that is missing or doubled does more than this


class Level:
    """`dtype` is the coarsest that the sides compute in."""

    def __init__(self, dtype: str | None) -> None:
        self.dtype = dtype or "float32"
        self._widest = self._weights_apart = self._weights = 0.0

    def note(self, slot: Slot, difference: Difference) -> None:
        """Weights count all together, since a bias may be all noise. So may a weight's gradient.

        A jump does not count: it may be no more than another order of elements.
        """
        if slot.role == "state" and math.isfinite(difference.rel):
            self._weights_apart = math.hypot(self._weights_apart, difference.distance)
            self._weights = math.hypot(self._weights, difference.scale)
        elif not is_of_a_weight(slot) and not self.is_jump(difference.gap):
            self._widest = max(self._widest, difference.gap)

    @property
    def gap(self) -> float:
        return max(self._widest, self._weights_apart / (self._weights or 1.0))

    @property
    def of_norms(self) -> float:
        """How far apart the norms of two tensors with the same elements may be."""
        return Limit.nominal(self.dtype).rel + min(self.gap, _GROSS)

    @property
    def limit(self) -> float:
        return self.limit_after(self.gap)

    def limit_after(self, gap: float) -> float:
        """How far apart a result may be if what it is made from is `gap` apart."""
        return output_limit(self.dtype) + min(_GAIN * gap, max(_GROSS, 4 * gap))

    def is_jump(self, gap: float) -> bool:
        return gap > self.limit
