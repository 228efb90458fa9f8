"""Judges each step of two scripts by its summaries: exact facts always, and numbers while they stay close."""

from __future__ import annotations

from collections.abc import Hashable

from divergence.diagnosis import curves
from divergence.diagnosis.align.batches import Aligned
from divergence.diagnosis.align.steps import by_kind, grouped
from divergence.diagnosis.checks.summaries import accumulation
from divergence.diagnosis.checks.summaries.calls import CallCheck
from divergence.diagnosis.checks.summaries.series import SummarySeries
from divergence.diagnosis.checks.summaries.updates import UpdateCheck
from divergence.diagnosis.checks.tokens import option_changes
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.verdict import Summary
from divergence.trace.summaries import CallSummary, StepSummary


class SummaryCheck:
    """Run it once the calls that were recorded by layer are in the summary.

    If `forms_differ`, the sides are two models or two layouts of ranks. The curves get every `stride`th step.
    """

    def __init__(self, summary: Summary, forms_differ: bool, rank: int = 0, stride: int = 1) -> None:
        self._summary, self._rank, self._stride = summary, rank, stride
        self.series = SummarySeries(summary, forms_differ)
        self._is_out_of_step = False  # the sides' steps no longer hold the same calls
        self._calls, self._updates = CallCheck(self.series), UpdateCheck(self.series)

    def run(self, aligned: Aligned) -> None:
        summary, series, a, b = self._summary, self.series, aligned.a, aligned.b
        assert a is not None and b is not None
        if self._is_out_of_step:
            return
        series.start(b.step)
        series.is_joined = bool(aligned.groups)
        self._calls.start(b.trains)
        self._compare_generations(a, b)
        by_layer = self._compare_calls(a, b)
        joined = {call.with_gradients for call in aligned.joined}
        self._compare_losses(a, b, joined)
        if joined:
            accumulation.enter_gaps(series, aligned)
        if True in joined:
            accumulation.check(series, a, b)
        self._compare_call_counts(a, b)
        for number, updates in enumerate(zip(a.updates, b.updates)):
            self._updates.run(*updates, (updates[1].model, number), by_layer)
        if len(a.updates) != len(b.updates):
            series.ledger.skip(f"an optimizer's step in step {b.step}", Gap.ONE_TRACE)
        was_quiet = not (summary.findings or summary.is_blocked)
        summary.enter(series.ledger, self._rank)
        if was_quiet and not by_layer and (summary.findings or summary.is_blocked):
            summary.show(b.step, self._calls.outputs)
        if (
            not self._rank
            and b.step % self._stride == 0
            and b.step > max(summary.curves.steps[-1:], default=-1)
        ):
            losses = (_loss(side, is_joined=True in joined) for side in (a, b))
            curves.add_step(
                summary.curves, b.step, next(losses), next(losses), series.drift.widest("weights")
            )

    def _compare_losses(self, a: StepSummary, b: StepSummary, joined: set[bool]) -> None:
        """One that a side computes more often, as for a log, is no result. Nor is one of other rows."""
        mine, theirs = (
            grouped(side.losses, lambda loss: (loss.name, loss.with_gradients)) for side in (a, b)
        )
        for kind, losses in theirs.items():
            if len(mine.get(kind, ())) == len(losses) and kind[1] not in joined:
                for number, both in enumerate(zip(mine[kind], losses)):
                    self._calls.loss(*both, number)

    def _compare_generations(self, a: StepSummary, b: StepSummary) -> None:
        """Their options are exact facts. Their tokens are judged as the inputs of their calls."""
        for mine, theirs in zip(a.generations, b.generations):
            changes = option_changes(mine.options | mine.search, theirs.options | theirs.search)
            if changes and mine.returned != theirs.returned:
                self.series.find("", "setup", "generation_options", "; ".join(changes[:3]), confirmed=True)

    def _compare_call_counts(self, a: StepSummary, b: StepSummary) -> None:
        mine, theirs = (sum(call.with_gradients for call in side.calls) for side in (a, b))
        if mine == theirs or not (a.updates and b.updates):
            return
        self._is_out_of_step = True
        if not self.series.is_explained:
            detail = (
                f"the optimizer steps after {mine} of the calls with gradients on side 0, and after {theirs} "
                "on side 1, as when a step is skipped"
            )
            self.series.find(b.updates[0].model, "optimizer", "script_step", detail)

    def _compare_calls(self, a: StepSummary, b: StepSummary) -> bool:
        """Gives whether any of them was recorded by layer."""
        forms_differ, by_layer = self.series.forms_differ, False

        def kind(call: CallSummary) -> Hashable:
            return call.with_gradients if forms_differ else (call.prefix, call.with_gradients)

        for mine, theirs in by_kind(a.calls, b.calls, kind):
            if mine and theirs:
                self._calls.call(mine, theirs)
                by_layer |= mine.by_layer and theirs.by_layer
            elif lone := mine or theirs:
                self.series.ledger.skip(f"a call of {lone.model} in step {b.step}", self._why_lone(lone, b))
        return by_layer

    def _why_lone(self, call: CallSummary, step: StepSummary) -> Gap:
        if call.with_gradients or not step.trains:
            return Gap.ONE_TRACE
        if self._calls.data.has_parted:  # one text may end before the other
            return Gap.MAY_BE_COMPUTED
        return Gap.OTHER_BATCHING if self.series.forms_differ else Gap.ONE_TRACE


def _loss(step: StepSummary, is_joined: bool) -> float | None:
    values = accumulation.losses_of(step)
    if not values:
        return None
    return sum(values) if is_joined else values[-1]
