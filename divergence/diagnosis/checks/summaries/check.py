"""Judges each step of two scripts by its summaries: exact facts always, and numbers while they hold together."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from divergence.diagnosis import curves
from divergence.diagnosis.align.steps import by_kind, grouped
from divergence.diagnosis.checks.drift import Kind
from divergence.diagnosis.checks.losses import OutputErrors, other_loss, other_loss_options
from divergence.diagnosis.checks.setup import mode_detail
from divergence.diagnosis.checks.summaries.inputs import InputOrigins
from divergence.diagnosis.checks.summaries.series import Series, apart, numbers
from divergence.diagnosis.checks.summaries.updates import Moves, first_other_norm, other_facts
from divergence.diagnosis.checks.weight_moves import LOOK_AT_THE_STEP
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.verdict import Summary
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference, together
from divergence.reasons import Reason
from divergence.terms import Phase
from divergence.trace.result import Effect, Finding
from divergence.trace.schema import Stored
from divergence.trace.summaries import BACKWARD, CallSummary, LossSummary, StepSummary, UpdateSummary

_JUMPS = (Gap.NO_CONTROL, Gap.MULTIPLE)


class SummaryCheck:
    """Run it once the calls that were recorded by layer are in the summary.

    If `forms_differ`, the sides are two models, or two layouts of ranks. The curves get every `stride`th step.
    """

    def __init__(self, summary: Summary, forms_differ: bool, rank: int = 0, stride: int = 1) -> None:
        self._summary, self._rank, self._stride = summary, rank, stride
        self.series, self._origins = Series(forms_differ), InputOrigins()
        self.series.drift.can_jump = summary.can_jump
        self._dtype = coarsest([summary.dtype, *(side.noise_dtype for side in summary.result.header.sides)])
        self._moves: dict[Hashable, Moves] = {}
        self._loss_gaps: dict[Hashable, float] = {}
        self._has_jumped = False
        # Of the step at hand
        self._step, self._ledger, self._errors = 0, Ledger(), OutputErrors()
        self._outputs: list[Effect] = []
        self._has_same_inputs = self._is_by_layer = True

    def run(self, a: StepSummary, b: StepSummary) -> None:
        summary = self._summary
        self._step, self._ledger, self._errors, self._outputs = b.step, Ledger(), OutputErrors(), []
        self._has_same_inputs, self._is_by_layer = True, False
        if b.trains:
            self._origins.start_training_step()
        for x, y in by_kind(a.calls, b.calls, self._kind_of_call):
            if x and y:
                self._call(x, y, b.trains)
            elif lone := x or y:
                is_a_validation = self.series.forms_differ and b.trains and not lone.with_gradients
                self._ledger.skip(
                    f"a call of {lone.model} in step {b.step}",
                    Gap.OTHER_BATCHING if is_a_validation else Gap.ONE_TRACE,
                )
        self._losses(a.losses, b.losses)
        for number, both in enumerate(zip(a.updates, b.updates)):
            self._update(*both, (both[1].model, number))
        if len(a.updates) != len(b.updates):
            self._ledger.skip(f"an optimizer's step in step {b.step}", Gap.ONE_TRACE)
        was_quiet = not (summary.findings or summary.is_blocked)
        summary.enter(self._ledger, self._rank)
        if was_quiet and not self._is_by_layer and (summary.findings or summary.is_blocked):
            summary.show(b.step, self._outputs)
        if (
            not self._rank
            and not self._is_by_layer
            and b.step % self._stride == 0
            and b.step > max(summary.curves.steps, default=-1)
        ):
            mine, theirs = (
                next((x.value for x in reversed(side.losses) if x.name == BACKWARD), None) for side in (a, b)
            )
            curves.add_step(summary.curves, b.step, mine, theirs, self.series.drift.widest("weights"))

    def _kind_of_call(self, call: CallSummary) -> Hashable:
        return call.with_gradients if self.series.forms_differ else (call.prefix, call.with_gradients)

    @property
    def _is_explained(self) -> bool:
        """Whether the numbers may differ because of what came before. An allowed finding explains no jump."""
        findings = self._summary.findings + self._ledger.findings
        is_due = (f for f in findings if f.step <= self._step)
        return self._has_jumped or any(
            f.cause not in self._summary.allow or f.step == self._step for f in is_due
        )

    def _find(
        self, model: str, phase: Phase, reason: Reason, detail: str, layer: str = "", **fields: Any
    ) -> None:
        found = Finding(layer, 0, phase, reason, self._step, model=model, detail=detail, **fields)
        found.type = "" if layer else model
        self._ledger.add([found])

    def _doubt(
        self, kind: Kind, series: Hashable, what: str, difference: Difference, was_judged: bool
    ) -> Gap | None:
        """Enter what cannot be judged. A jump is left to the caller, who may know its cause."""
        is_covered = was_judged or (self._is_explained and not self.series.forms_differ)
        doubt = self.series.doubt(kind, series, difference, self._dtype, self._step, is_covered)
        if doubt is Gap.DRIFTED and not self._is_explained:
            self._ledger.skip(f"the {kind} from step {self._step} on", doubt)
        elif doubt is Gap.OTHER_FORM:
            self._ledger.skip(f"{what} at the later steps", doubt)
        return doubt if doubt in _JUMPS and not self._is_explained else None

    def _jump(self, what: str, difference: Difference) -> None:
        self._has_jumped = True
        self._ledger.skip(f"{what} at step {self._step}", Gap.SUMMARY_JUMP, error=difference.gap)
        self._summary.unsettled = self._step, 0
        self._summary.light.add((self._step, 0))

    # Calls

    def _call(self, a: CallSummary, b: CallSummary, trains: bool) -> None:
        by_layer, was_quiet = a.by_layer and b.by_layer, not self._is_explained
        self._is_by_layer |= by_layer
        self._dtype = coarsest([self._dtype, a.dtype, b.dtype]) if not by_layer else self._dtype
        # Ranks may batch a validation in any way, so that is compared only if it proves to be alike.
        is_trial = self.series.forms_differ and trains and not b.with_gradients
        name = b.model, b.prefix, is_trial
        if not self._has_same_inputs:
            return
        self._given(
            name,
            b.model,
            "input",
            a.inputs,
            b.inputs,
            b.with_gradients or not trains,
            by_layer or is_trial,
            trains and b.continues,
        )
        outputs = {path: apart(x, y) for path, x, y in self._paired(a.outputs, b.outputs)}
        if not self._has_same_inputs:
            return
        if not all(difference.identical for difference in outputs.values()):
            self._summary.differs = True
            if not by_layer:
                self._modes(a, b)
        if len(a.outputs) != len(b.outputs) and not (by_layer or self._is_explained):
            self._ledger.skip(f"the outputs at step {self._step}", Gap.MISSING_OUTPUT)
        floats = {path: d for path, d in outputs.items() if format_of(b.outputs[path].dtype)}
        for path, difference in (floats or outputs).items():
            what = f"the output {path}".strip()
            if self._doubt("outputs", (name, path), what, difference, by_layer or is_trial):
                self._other_outputs(a, b, what, difference)
        comparable = {
            p: d
            for p, d in floats.items()
            if self.series.is_comparable((name, p), True, False) and math.isfinite(d.gap)
        }
        self.series.drift.note_kind("outputs", together(comparable.values()).gap)
        for path, difference in comparable.items():
            self._errors.note(difference, b.outputs[path].size)
        if was_quiet:
            self._outputs = [Effect(path or "output", difference) for path, difference in outputs.items()]

    def _paired(self, a: dict[str, Stored], b: dict[str, Stored]) -> list[tuple[str, Stored, Stored]]:
        """By name if both sides have the same ones, else in order."""
        if a.keys() == b.keys():
            return [(path, a[path], tensor) for path, tensor in b.items()]
        return [(path, mine, tensor) for mine, (path, tensor) in zip(a.values(), b.items())]

    def _modes(self, a: CallSummary, b: CallSummary) -> None:
        mine, theirs = a.modes or {}, b.modes or {}
        for order, (layer, training) in enumerate(theirs.items()):
            if mine.get(layer, training) != training:
                name = ".".join(filter(None, [b.prefix, layer]))
                self._find(b.model, "setup", "mode", mode_detail(training), name, confirmed=True, order=order)

    def _other_outputs(self, a: CallSummary, b: CallSummary, what: str, difference: Difference) -> None:
        if a.training != b.training:
            self._find(b.model, "setup", "mode", mode_detail(b.training), b.prefix, difference=difference)
        else:
            self._jump(what, difference)

    def _given(
        self, name: Hashable, model: str, role: str, a: dict[str, Stored], b: dict[str, Stored],
        follows_any_output: bool, was_judged: bool, continues: bool = False,
    ) -> None:  # fmt: skip
        """A call without gradients in a training can only be given what its own step has made."""
        outputs_gap = self.series.drift.widest("outputs") if follows_any_output else self._errors.gap
        for path, x, y in self._paired(a, b):
            difference, series, is_float = apart(x, y), (name, role, path), format_of(y.dtype) is not None
            if x.dtype != y.dtype and difference.gap <= Limit.nominal(coarsest([x.dtype, y.dtype])).rel:
                continue  # a cast
            origin = self._origins.origin(series, follows_any_output, difference, is_float, outputs_gap)
            if not self.series.is_comparable(series, origin != "other data", was_judged) or origin == "same":
                continue
            self._summary.differs = True
            if origin == "computed":
                self.series.drift.note_kind("inputs", difference.gap)
            elif origin == "unknown" or (continues and outputs_gap and not is_float):
                self._has_same_inputs = False
                self._ledger.skip(f"{role} {path} at step {self._step}", Gap.MAY_BE_COMPUTED)
            elif not was_judged and (is_float or not self._is_explained):
                detail = "the shapes differ" if difference.mismatched else "the values differ"
                self._find(
                    model,
                    "setup",
                    "inputs",
                    detail,
                    tensor=f"{role} {path}",
                    difference=difference,
                    confirmed=True,
                )

    # Losses

    def _losses(self, mine: list[LossSummary], theirs: list[LossSummary]) -> None:
        """A loss that one side computes more often, as for a log, is no result of the model."""
        a, b = (grouped(side, lambda loss: (loss.name, loss.with_gradients)) for side in (mine, theirs))
        for kind in (kind for kind in b if len(a.get(kind, ())) == len(b[kind])):
            for number, (x, y) in enumerate(zip(a[kind], b[kind])):
                if self._has_same_inputs:
                    self._loss(x, y, (kind, number))

    def _loss(self, a: LossSummary, b: LossSummary, series: Hashable) -> None:
        by_layer, model = a.by_layer and b.by_layer, self._summary.result.header.model.partition(",")[0]
        is_trial = self.series.forms_differ and not b.with_gradients
        self._given(
            (b.name, is_trial),
            model,
            "the target",
            a.targets,
            b.targets,
            b.with_gradients,
            by_layer or is_trial,
        )
        if a.value is None or b.value is None or self.series.drift.widest("outputs") > thresholds.DRIFT_LOST:
            return
        if self.series.forms_differ:  # norms alone understate how far apart the outputs are
            self._errors.gap = max(self._errors.gap, self.series.drift.widest("weights"))
        limit = self._errors.loss_limit(min(abs(a.value), abs(b.value)), self._dtype)
        detail = other_loss(
            a.value, b.value, max(limit, thresholds.DRIFT_JUMP * self._loss_gaps.get(series, 0.0))
        )
        if not self.series.is_comparable(series, detail is None, by_layer or is_trial):
            return
        if math.isfinite(gap := abs(a.value - b.value)):
            self._loss_gaps[series] = max(self._loss_gaps.get(series, 0.0), gap)
        self._summary.differs |= gap > 0 and not self.series.forms_differ
        if detail and not (by_layer or self._is_explained):
            options = other_loss_options(a.options, b.options)
            self._find(
                model,
                "backward",
                "script_code",
                options or detail,
                tensor="the loss",
                confirmed=bool(options),
            )

    # Optimizer steps

    def _update(self, a: UpdateSummary, b: UpdateSummary, name: Hashable) -> None:
        for reason, detail in other_facts(a, b):
            self._find(b.model, "optimizer", reason, detail, confirmed=True, order=-1)
        # Between two layouts, the steps that were recorded by layer have had their gradients judged.
        was_judged, drift = self.series.forms_differ and self._is_by_layer, self.series.drift
        if a.gradients and b.gradients:
            difference = apart(a.gradients, b.gradients)
            is_lost = drift.is_lost("gradients", (name, "gradients"))
            one = first_other_norm(self.series, name, a, b, self._dtype)
            if self._doubt("gradients", (name, "gradients"), "the gradients", difference, was_judged):
                self._jump("the gradients", difference)
            elif one and not (is_lost or self._is_by_layer or drift.can_jump or self._is_explained):
                self._jump(f"the gradient of {one[0]}", one[1])
            drift.note_kind("gradients", difference.gap if math.isfinite(difference.gap) else 0.0)
        if a.weights and b.weights:
            self._weights(a, b, name, was_judged)
        if a.buffers and b.buffers:
            difference = apart(a.buffers, b.buffers)
            if self._doubt("weights", (name, "buffers"), "the buffers", difference, self._is_by_layer):
                self._jump("the buffers", difference)

    def _weights(self, a: UpdateSummary, b: UpdateSummary, name: Hashable, was_judged: bool) -> None:
        assert a.weights and b.weights
        if name not in self._moves or (a.weights_before and b.weights_before):
            has_start = bool(a.weights_before and b.weights_before)
            start = [
                numbers(t).projections
                for t in ((a.weights_before, b.weights_before) if has_start else (a.weights, b.weights))
                if t
            ]
            self._moves[name] = Moves(start, start)
        drift = self.series.drift
        gradients_differ = drift.widest("gradients") > 0 or not a.gradients
        if not a.gradients:  # they are not seen, and are as far apart as kinks can take them
            drift.note_kind(
                "gradients", min(math.sqrt(drift.widest("outputs")) or thresholds.LAST_BITS, thresholds.GROSS)
            )
        self._summary.differs |= not apart(a.weights, b.weights).identical
        difference, weights_gap = self._moves[name].step(a, b, gradients_differ)
        if self._doubt("updates", (name, "moves"), "the weights' moves", difference, was_judged):
            detail = f"the weights' moves are {100 * difference.gap:.3g}% apart, though all before them agrees; {LOOK_AT_THE_STEP}"
            self._find(b.model, "optimizer", "script_step", detail, difference=difference)
        if self.series.is_comparable((name, "moves"), True, False) and math.isfinite(weights_gap):
            drift.note_kind("weights", weights_gap)
