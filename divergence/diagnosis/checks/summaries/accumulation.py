"""A step whose rows the sides batch differently: its losses add up, and the optimizer must get the same."""

from __future__ import annotations

import math

from divergence.diagnosis.align.batches import Aligned
from divergence.diagnosis.checks.summaries.series import SummarySeries, apart
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.numerics import thresholds
from divergence.numerics.limits import Limit, output_limit
from divergence.numerics.measure import Difference
from divergence.trace.summaries import BACKWARD, StepSummary, UpdateSummary


def enter_gaps(series: SummarySeries, aligned: Aligned) -> None:
    """Without a backward pass, the outputs are all that there is to agree."""
    assert aligned.b is not None
    for (_, calls), joined in zip(aligned.groups, aligned.joined):
        if lacking := [path or "output" for path in calls[0].outputs if path not in joined.outputs]:
            is_covered = bool(joined.outputs) or aligned.b.trains
            series.ledger.skip(
                f"the model's {listed(lacking)}", Gap.NOT_JOINED if is_covered else Gap.ROWS_NOT_TOLD_APART
            )
        if any(call.gradients for call in calls) and not aligned.b.trains:
            series.ledger.skip("the gradients", Gap.NO_OPTIMIZER_STEP)
    if any(loss.name != BACKWARD and not loss.with_gradients for loss in aligned.b.losses):
        series.ledger.skip("the losses of evaluations", Gap.NOT_JOINED)


def losses_of(step: StepSummary) -> list[float]:
    return [loss.value for loss in step.losses if loss.name == BACKWARD and loss.value is not None]


def _gradients_apart(a: UpdateSummary, b: UpdateSummary) -> Difference | None:
    """Clipping hides another scale, so then the norms before it count."""
    if not (a.gradients and b.gradients):
        return None
    difference = apart(a.gradients, b.gradients)
    x, y = ((update.clipping and update.clipping.norm) or 0.0 for update in (a, b))
    before = Difference(distance=abs(x - y), scale=x, other_scale=y, estimated=True)
    return before if x and y and before.gap > difference.gap else difference


def check(series: SummarySeries, a: StepSummary, b: StepSummary) -> None:
    """Run it after the step's calls. A script may divide its gradients in place of its losses."""
    if (
        series.is_explained
        or len(a.updates) != 1
        or len(b.updates) != 1
        or series.drift.is_lost("outputs", None)
    ):
        return
    outputs_gap, model = series.drift.widest("outputs"), b.updates[0].model
    gradients = _gradients_apart(a.updates[0], b.updates[0])
    rounding = max(output_limit(series.dtype), thresholds.LAYER_GAIN * outputs_gap)
    if gradients and not rounding < gradients.gap < math.inf:
        return
    losses = losses_of(a), losses_of(b)
    x, y = (sum(each) for each in losses)
    share = max(
        thresholds.LOSS,
        thresholds.CLEARLY * Limit.nominal(series.dtype).rel,
        thresholds.LAYER_GAIN * outputs_gap,
    )
    series.largest_loss = max(series.largest_loss, min(abs(x), abs(y)))
    if all(losses) and abs(x - y) > share * series.largest_loss:
        detail = _how_losses_differ(x, y, len(losses[0]), len(losses[1]))
        series.find(model, "backward", "accumulation", detail, tensor="the loss", confirmed=True)
    elif (
        gradients and not series.drift.widest("weights") and gradients.gap > _gradient_limit(series, rounding)
    ):
        detail = (
            f"the same rows give the same loss, but the optimizer's gradients are {gradients.gap:.0%} apart"
        )
        series.find(model, "optimizer", "accumulation", detail, tensor="the gradients", difference=gradients)


def _gradient_limit(series: SummarySeries, rounding: float) -> float:
    """On equal weights. One value on the other side of a kink moves a gradient far."""
    return max(thresholds.CLEARLY * rounding, thresholds.GROSS if series.summary.has_a_kink else 0.0)


def _how_losses_differ(x: float, y: float, count: int, other_count: int) -> str:
    sums = f"the step's losses add up to {x:.6g} on side 0 and to {y:.6g} on side 1"
    side = int(abs(y) > abs(x))
    ratio = max(abs(x), abs(y)) / (min(abs(x), abs(y)) or math.nan)
    batches = (count, other_count)[side] / (count, other_count)[1 - side]
    if math.isclose(ratio, batches, rel_tol=thresholds.GROSS) and batches > 1:
        too_large = f"side {side}'s loss is {ratio:.3g} times too large"
        return f"{too_large}, as if it were not divided by the number of batches: {sums}"
    return f"the same rows give the same outputs, but {sums}, as if the batches were weighted in other ways"
