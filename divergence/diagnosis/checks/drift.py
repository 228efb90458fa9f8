"""How far apart results may be where no control says so: rounding parts runs gradually, and a fault jumps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Literal

from divergence.diagnosis.gaps import Gap
from divergence.numerics import thresholds
from divergence.numerics.limits import inherited_limit, is_multiple, output_limit
from divergence.numerics.measure import Difference

Kind = Literal["inputs", "weights", "outputs", "gradients", "updates"]
KINDS: tuple[Kind, ...] = ("inputs", "weights", "outputs", "gradients", "updates")  # as a step makes them

_MADE_FROM: dict[Kind, tuple[Kind, ...]] = {
    "inputs": (),
    "weights": ("outputs", "updates"),
    "outputs": ("inputs", "weights"),
    "gradients": ("inputs", "outputs"),
    "updates": ("gradients",),
}


class Drift:
    """Remembers the widest gap so far of each kind of result, and of each series (one result over time)."""

    def __init__(self) -> None:
        self.can_jump = False  # whether the model picks indices or has thresholds, which a last bit can flip
        self._kinds: dict[Kind, float] = defaultdict(float)
        self._gaps: dict[Hashable, float] = defaultdict(float)
        self._latest: dict[Hashable, float] = defaultdict(float)  # of each series, and of each kind
        self._norm_changes: dict[Hashable, float] = defaultdict(float)

    def widest(self, kind: Kind) -> float:
        return self._kinds[kind]

    def note_kind(self, kind: Kind, gap: float) -> None:
        """`gap` is that of all results of the kind together, so one that is all rounding weighs little."""
        self._kinds[kind], self._latest[kind] = max(self._kinds[kind], gap), gap

    def note(self, series: Hashable, difference: Difference) -> None:
        self._gaps[series], self._latest[series] = max(self._gaps[series], difference.gap), difference.gap
        self._norm_changes[series] = max(self._norm_changes[series], difference.norm_change)

    def is_lost(self, kind: Kind, series: Hashable) -> bool:
        """Whether it is too far apart to show a fault, or what it is made from is.

        Outputs and weights that have parted stay so. Gradients may be far apart for a step, behind a kink.
        """
        gaps = [self._kinds["weights"], self._kinds["outputs"], self._latest[series]]
        gaps += [self._gaps[series]] if kind in ("weights", "outputs") else []
        gaps += [self._latest["gradients"]] if kind == "updates" else []
        return max(gaps) > thresholds.DRIFT_LOST

    def limit(self, kind: Kind, series: Hashable, dtype: str | None, flipped: float = 0.0) -> float:
        """`flipped` is how far apart the indices are that this step picked."""
        source = max([flipped, *(self._kinds[each] for each in _MADE_FROM[kind])])
        limit = max(output_limit(dtype), thresholds.DRIFT_JUMP * self._gaps[series])
        if not source and not self._gaps[series]:
            return limit
        if kind in ("outputs", "weights"):
            return max(
                limit,
                inherited_limit(source, thresholds.LAYER_GAIN),
                thresholds.GROSS if self.can_jump else 0.0,
            )
        # One value that falls on the other side of a kink moves a gradient by far more than its own error.
        least = thresholds.DRIFT_UPDATES if kind == "updates" else thresholds.GROSS
        return max(limit, least, thresholds.DRIFT_ROOT_GAIN * math.sqrt(source))

    def has_other_norm(self, series: Hashable, difference: Difference) -> bool:
        return difference.norm_change > max(
            thresholds.GROSS, thresholds.DRIFT_JUMP * self._norm_changes[series]
        )

    def doubt(self, kind: Kind, series: Hashable, difference: Difference, limit: float) -> Gap | None:
        """None if it is no jump."""
        if self.is_lost(kind, series):
            most = max(thresholds.DRIFT_LOST_NORM, thresholds.DRIFT_JUMP * self._norm_changes[series])
            has_collapsed = kind == "outputs" and (difference.nonfinite or difference.norm_change > most)
            return Gap.MULTIPLE if has_collapsed else Gap.DRIFTED
        if is_multiple(difference, least=thresholds.DRIFT_JUMP * self._norm_changes[series]):
            return Gap.MULTIPLE
        return None if difference.gap <= limit else Gap.NO_CONTROL
