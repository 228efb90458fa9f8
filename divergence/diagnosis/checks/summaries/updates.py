"""One optimizer's step on two sides, by its summaries."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from divergence.diagnosis.checks.optimizer import other_clipping, other_loss_scale, other_options
from divergence.diagnosis.checks.summaries.series import SummarySeries, apart, numbers
from divergence.diagnosis.checks.weight_moves import LOOK_AT_THE_STEP
from divergence.diagnosis.gaps import Gap
from divergence.numerics import summary, thresholds
from divergence.numerics.formats import FORMATS, coarsest, format_of
from divergence.numerics.limits import Limit, output_limit
from divergence.numerics.measure import IDENTICAL, Difference
from divergence.reasons import Reason
from divergence.trace.schema import Stored
from divergence.trace.summaries import UpdateSummary


def other_facts(a: UpdateSummary, b: UpdateSummary) -> list[tuple[Reason, str]]:
    """What differs, however far the weights have drifted. Each side checked the last two against itself."""
    found: list[tuple[Reason, str]] = []
    if detail := other_options(a.options, b.options) or other_clipping(a, b):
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


def _scale_that_stays(a: UpdateSummary, b: UpdateSummary, gradients: Difference) -> str | None:
    """Another scale of the loss is no fault as long as it is undone before the step."""
    if not (detail := other_loss_scale(a, b)) or not gradients.scale:
        return None
    ratio = (b.loss_scale or 1.0) / (a.loss_scale or 1.0)
    stays = math.isclose(gradients.other_scale / gradients.scale, ratio, rel_tol=thresholds.GROSS)
    return f"{detail}, and that is not undone before the step" if stays else None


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


class UpdateCheck:
    def __init__(self, series: SummarySeries) -> None:
        self._series = series
        self._moves: dict[Hashable, Moves] = {}
        self._largest: dict[Hashable, float] = {}  # the norm of the gradients so far
        self._is_rearranged = False  # the versions of a library hold the weights of this step in other forms

    def run(self, a: UpdateSummary, b: UpdateSummary, name: Hashable, by_layer: bool) -> None:
        series = self._series
        for reason, detail in other_facts(a, b):
            series.find(b.model, "optimizer", reason, detail, confirmed=True, order=-1)
        # A recording has each call's gradients. Only the summary has those that the step used.
        was_judged = by_layer and series.forms_differ
        self._is_rearranged = series.versions_differ and set(a.names or ()) != set(b.names or ())
        self._gradients(a, b, name, by_layer, was_judged)
        if self._is_rearranged:
            series.ledger.skip("the weights' moves", Gap.OTHER_FORM)
        elif a.weights and b.weights:
            series.summary.differs |= not apart(a.weights, b.weights).identical
            self._weights(a, b, name, was_judged)
        if a.buffers and b.buffers and series.versions_differ and a.buffers.size != b.buffers.size:
            series.ledger.skip("the buffers", Gap.OTHER_FORM)
        elif a.buffers and b.buffers:
            difference = apart(a.buffers, b.buffers)
            if series.jumps("weights", (name, "buffers"), "the buffers", difference, by_layer):
                series.enter_jump("the buffers", difference)

    def _gradients(
        self, a: UpdateSummary, b: UpdateSummary, name: Hashable, by_layer: bool, was_judged: bool
    ) -> None:
        series, drift = self._series, self._series.drift
        if not (a.gradients and b.gradients):  # then they are as far apart as kinks can take them
            drift.note_kind(
                "gradients", min(math.sqrt(drift.widest("outputs")) or thresholds.LAST_BITS, thresholds.GROSS)
            )
            return
        difference = apart(a.gradients, b.gradients)
        if self._is_rearranged:
            difference = replace(difference, distance=abs(difference.scale - difference.other_scale))
        of_one_weight = self._other_norm(a, b, name)
        if detail := _scale_that_stays(a, b, difference):
            series.find(b.model, "optimizer", "optimizer_options", detail, confirmed=True, order=-1)
        if series.jumps("gradients", (name, "gradients"), "the gradients", difference, was_judged):
            series.enter_jump("the gradients", difference)
        elif self._is_rescaled(a.gradients, b.gradients, name) and not (was_judged or series.is_explained):
            series.enter_jump("the gradients' size", difference)
        # Where an index flips, an expert may get no gradient at all.
        elif of_one_weight and not (by_layer or drift.can_jump or series.is_explained):
            series.enter_jump(*of_one_weight)
        if math.isfinite(difference.gap) and series.is_comparable((name, "gradients")):
            drift.note_kind("gradients", difference.gap)

    def _is_rescaled(self, a: Stored, b: Stored, name: Hashable) -> bool:
        """A kink moves a gradient far, but not all of it by one factor. A tiny one may be one row's alone."""
        series, (mine, theirs) = self._series, (numbers(a), numbers(b))
        largest = self._largest[name] = max(self._largest.get(name, 0.0), min(mine.norm, theirs.norm))
        if not mine.norm > thresholds.VANISHED_GRADIENT * largest or self._is_rearranged:
            return False
        change, rounding = (
            abs(theirs.norm / mine.norm - 1),
            series.drift.widest("outputs") * thresholds.GRADIENT_GAIN,
        )
        if change <= max(thresholds.CLEARLY * output_limit(series.dtype), rounding):
            return False
        left = float(np.linalg.norm(theirs.projections * mine.norm / (theirs.norm or 1.0) - mine.projections))
        return (
            series.is_comparable((name, "gradients"))
            and left * thresholds.EXPLAINED_PARTS < change * mine.norm
        )

    def _other_norm(
        self, a: UpdateSummary, b: UpdateSummary, name: Hashable
    ) -> tuple[str, Difference] | None:
        """The last weight whose gradient's norm has jumped. That shows a fault that is small in the whole."""
        mine, theirs = (
            dict(zip(each.names or (), summary.unpack_norms(each.norms).tolist())) for each in (a, b)
        )
        negligible = Limit.nominal(self._series.dtype).rel * math.hypot(*theirs.values())
        drift, found = self._series.drift, None
        is_held, have_outputs_parted = (
            not drift.is_lost("gradients", (name, "gradients")),
            drift.is_lost("outputs", None),
        )
        for weight in (weight for weight in theirs if weight in mine):
            x, y = mine[weight], theirs[weight]
            difference = Difference(distance=abs(x - y), scale=x, other_scale=y, estimated=True)
            is_cut = not (x and y) and not have_outputs_parted
            if difference.distance > negligible and (
                is_cut or (is_held and drift.has_other_norm((name, weight), difference))
            ):
                found = f"the gradient of {weight}", difference
            if math.isfinite(difference.gap):
                drift.note((name, weight), difference)
        return found

    def _weights(self, a: UpdateSummary, b: UpdateSummary, name: Hashable, was_judged: bool) -> None:
        series, drift = self._series, self._series.drift
        starts = [a.weights_before, b.weights_before] if a.weights_before and b.weights_before else None
        if starts or name not in self._moves:
            start = [numbers(weights).projections for weights in starts or (a.weights, b.weights) if weights]
            self._moves[name] = Moves(start, start)
        difference, weights_gap = self._moves[name].step(a, b, gradients_differ=drift.widest("gradients") > 0)
        if series.jumps("updates", (name, "moves"), "the weights' moves", difference, was_judged):
            detail = (
                f"all before the step agrees, but the weights' moves are {100 * difference.gap:.3g}% apart"
            )
            series.find(
                b.model, "optimizer", "script_step", f"{detail}; {LOOK_AT_THE_STEP}", difference=difference
            )
        if math.isfinite(weights_gap) and series.is_comparable((name, "moves")):
            drift.note_kind("weights", weights_gap)
