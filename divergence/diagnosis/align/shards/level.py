"""How far apart two sides have come within one step, and so what counts as a jump."""

from __future__ import annotations

import math

from divergence.numerics import thresholds
from divergence.numerics.limits import Limit, inherited_limit, output_limit
from divergence.numerics.measure import Difference


class RoundingLevel:
    """`dtype` is the coarsest that the sides compute in."""

    def __init__(self, dtype: str | None) -> None:
        self.dtype = dtype or "float32"
        self._widest = self._weights_apart = self._weights = 0.0
        self._before_unread: float | None = None

    def note_weight(self, difference: Difference) -> None:
        """Trained weights count all together, since a bias may be all noise."""
        if math.isfinite(difference.rel):
            self._weights_apart = math.hypot(self._weights_apart, difference.distance)
            self._weights = math.hypot(self._weights, difference.scale)

    def note_activation(self, difference: Difference) -> None:
        """Or its gradient. A jump does not count: it may be no more than another order of elements."""
        if not self.is_jump(difference.gap):
            self._widest = max(self._widest, difference.gap)

    def note_unread(self) -> None:
        self._before_unread = self._widest if self._before_unread is None else self._before_unread

    @property
    def _of_weights(self) -> float:
        return self._weights_apart / (self._weights or 1.0)

    @property
    def gap(self) -> float:
        return max(self._widest, self._of_weights)

    @property
    def inherited(self) -> float:
        """What a result may inherit. Nothing counts that came about behind an unread tensor."""
        widest = self._widest if self._before_unread is None else self._before_unread
        return thresholds.CLEARLY * widest + min(thresholds.LAYER_GAIN * self._of_weights, thresholds.GROSS)

    @property
    def limit_behind_gaps(self) -> float:
        return output_limit(self.dtype) + self.inherited

    @property
    def of_norms(self) -> float:
        """How far apart the norms of two tensors with the same elements may be."""
        return Limit.nominal(self.dtype).rel + min(self.gap, thresholds.GROSS)

    @property
    def limit(self) -> float:
        return self.limit_after(self.gap)

    def limit_after(self, gap: float) -> float:
        """How far apart a result may be if what it is made from is `gap` apart."""
        return max(output_limit(self.dtype), inherited_limit(gap, thresholds.LAYER_GAIN))

    def is_jump(self, gap: float) -> bool:
        return gap > self.limit
