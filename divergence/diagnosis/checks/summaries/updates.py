"""One optimizer's step on two sides, by its summaries."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from divergence.diagnosis.checks.optimizer import other_loop_settings, other_options
from divergence.diagnosis.checks.summaries.series import Series, apart, numbers
from divergence.numerics import summary, thresholds
from divergence.numerics.formats import FORMATS, coarsest, format_of
from divergence.numerics.limits import Limit
from divergence.numerics.measure import IDENTICAL, Difference
from divergence.reasons import Reason
from divergence.trace.summaries import UpdateSummary


def other_facts(a: UpdateSummary, b: UpdateSummary) -> list[tuple[Reason, str]]:
    """What differs, however far the weights have drifted. Each side has checked the last two against itself."""
    found: list[tuple[Reason, str]] = []
    if detail := other_options(a.options, b.options) or other_loop_settings(a, b):
        found.append(("optimizer_options", detail))
    if {a.stale_gradients, b.stale_gradients} == {True, False}:
        side = int(bool(b.stale_gradients))
        found.append(
            (
                "stale_gradients",
                f"only side {side} steps on gradients that zero_grad has not cleared since its last step",
            )
        )
    if {a.state_changed, b.state_changed} == {True, False}:
        side = int(bool(b.state_changed))
        found.append(
            ("optimizer_state", f"only on side {side} is the optimizer's state not what its last step left")
        )
    return found


def first_other_norm(
    series: Series, name: Hashable, a: UpdateSummary, b: UpdateSummary, dtype: str | None
) -> tuple[str, Difference] | None:
    """The last weight whose gradient's norm has jumped. That shows a fault that is small in the whole."""
    mine, theirs = (dict(zip(each.names or (), summary.unpack_norms(each.norms))) for each in (a, b))
    negligible = Limit.nominal(dtype).rel * float(np.linalg.norm(list(theirs.values())))
    found = None
    for weight in (weight for weight in theirs if weight in mine):
        x, y = float(mine[weight]), float(theirs[weight])
        difference = Difference(distance=abs(x - y), scale=x, other_scale=y, estimated=True)
        if difference.distance > negligible and series.drift.has_other_norm((name, weight), difference):
            found = weight, difference
        if np.isfinite(difference.gap):
            series.drift.note((name, weight), difference)
    return found


@dataclass
class Moves:
    """Where each side's weights began, and where they were after the latest step."""

    first: list[np.ndarray]
    latest: list[np.ndarray]

    def step(self, a: UpdateSummary, b: UpdateSummary, gradients_differ: bool) -> tuple[Difference, float]:
        """How far apart the two moves are, and how far apart all moves have taken the weights."""
        assert a.weights and b.weights
        now = [numbers(a.weights).projections, numbers(b.weights).projections]
        mine, theirs = (end - start for start, end in zip(self.latest, now))
        self.latest, norm = now, numbers(b.weights).norm or 1.0
        if apart(a.weights, b.weights).identical:
            return IDENTICAL, 0.0
        drift = float(np.linalg.norm((now[0] - self.first[0]) - (now[1] - self.first[1]))) / norm
        distance, scale, other_scale = (float(np.linalg.norm(x)) for x in (theirs - mine, mine, theirs))
        unit = (format_of(coarsest([a.weights.dtype, b.weights.dtype, "float32"])) or FORMATS["float32"]).unit
        if distance <= max(thresholds.LAST_BITS, unit * gradients_differ) * norm:
            return IDENTICAL, drift  # the weights' own rounding, or their sketches'
        nonfinite = abs(numbers(a.weights).skipped - numbers(b.weights).skipped)
        return Difference(
            distance=distance, scale=scale, other_scale=other_scale, nonfinite=nonfinite, estimated=True
        ), drift
