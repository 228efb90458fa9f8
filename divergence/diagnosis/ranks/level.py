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
        self._before_jumps: float | None = None

    def note(self, slot: Slot, difference: Difference) -> None:
        """Weights count all together, since a bias may be all noise. So may a weight's gradient."""
        if slot.role == "state" and math.isfinite(difference.rel):
            self._weights_apart = math.hypot(self._weights_apart, difference.distance)
            self._weights = math.hypot(self._weights, difference.scale)
        elif not is_of_a_weight(slot):
            if self._before_jumps is None and self.is_jump(difference.gap):
                self._before_jumps = self.limit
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
        return output_limit(self.dtype) + min(_GAIN * self.gap, max(_GROSS, 4 * self.gap))

    @property
    def limit_before_jumps(self) -> float:
        return self._before_jumps or self.limit

    def is_jump(self, gap: float) -> bool:
        return gap > self.limit
