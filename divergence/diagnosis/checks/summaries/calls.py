"""The calls of one step and their losses on two sides, by their summaries."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from divergence.diagnosis.checks.losses import OutputErrors, other_loss, other_loss_options
from divergence.diagnosis.checks.setup import mode_detail
from divergence.diagnosis.checks.summaries.inputs import InputOrigins
from divergence.diagnosis.checks.summaries.series import Series, apart
from divergence.diagnosis.explain.lookalike import describe_targets
from divergence.diagnosis.gaps import Gap
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference, together
from divergence.trace.result import Effect
from divergence.trace.schema import Stored, state_name
from divergence.trace.summaries import CallSummary, LossSummary


def _paired(a: dict[str, Stored], b: dict[str, Stored]) -> list[tuple[str, Stored, Stored]]:
    """By name if both sides have the same ones, else in order."""
    if a.keys() == b.keys():
        return [(path, a[path], tensor) for path, tensor in b.items()]
    return [(path, mine, tensor) for mine, (path, tensor) in zip(a.values(), b.items())]


class _Use(NamedTuple):
    """A call of a model or of a loss function."""

    name: Hashable  # the same for its like at other steps
    is_validation: (
        bool  # it is without gradients in a training, so it can only be given what its own step has made
    )
    was_judged: bool  # by layer. Or the forms differ and it is a validation, which ranks may batch in any way
    continues: bool = False


class CallCheck:
    def __init__(self, series: Series) -> None:
        self._series, self._origins = series, InputOrigins()
        self._loss_gaps: dict[Hashable, float] = {}  # the widest so far
        # Of the step at hand
        self._errors, self._trains, self._has_same_inputs, self._model = OutputErrors(), False, True, ""
        self.outputs: list[Effect] = []  # of the first call in trouble, else of the last

    def start(self, trains: bool) -> None:
        self._errors, self._trains, self._has_same_inputs, self.outputs = OutputErrors(), trains, True, []
        if trains:
            self._origins.start_training_step()

    def _use(self, name: Hashable, with_gradients: bool, by_layer: bool) -> _Use:
        is_validation = self._trains and not with_gradients
        is_trial = is_validation and self._series.forms_differ
        return _Use((name, is_trial), is_validation, by_layer or is_trial)

    def call(self, a: CallSummary, b: CallSummary) -> None:
        series, by_layer = self._series, a.by_layer and b.by_layer
        use = self._use((b.model, b.prefix), b.with_gradients, by_layer)._replace(
            continues=self._trains and b.continues
        )
        self._model, series.dtype, was_quiet = (
            b.model,
            coarsest([series.dtype, a.dtype, b.dtype]),
            not series.is_explained,
        )
        for path, difference in self._other_data(use, "input", a.inputs, b.inputs):
            self._find_other_data(f"input {path}", difference)
        if not self._has_same_inputs:
            return
        outputs = {path: apart(x, y) for path, x, y in _paired(a.outputs, b.outputs)}
        if was_quiet:
            self.outputs = [Effect(path or "output", difference) for path, difference in outputs.items()]
        if not all(difference.identical for difference in outputs.values()):
            series.summary.differs = True
            if not by_layer:
                self._modes(a, b)
        if len(a.outputs) != len(b.outputs) and not (by_layer or series.is_explained):
            series.ledger.skip(f"the outputs at step {series.step}", Gap.MISSING_OUTPUT)
        self._outputs(use, a, b, outputs)

    def _modes(self, a: CallSummary, b: CallSummary) -> None:
        for order, (layer, training) in enumerate((b.modes or {}).items()):
            if (a.modes or {}).get(layer, training) != training:
                name = state_name(b.prefix, layer) if layer else b.prefix
                self._series.find(
                    b.model, "setup", "mode", mode_detail(training), name, confirmed=True, order=order
                )

    def _outputs(self, use: _Use, a: CallSummary, b: CallSummary, outputs: dict[str, Difference]) -> None:
        """Whole numbers flip with the least rounding once the numbers beside them differ."""
        series = self._series
        floats = {
            path: difference for path, difference in outputs.items() if format_of(b.outputs[path].dtype)
        }
        may_flip = not all(difference.identical for difference in floats.values())
        for path, difference in (floats if may_flip else outputs).items():
            what = f"the output {path}".strip()
            if not series.jumps("outputs", (use.name, path), what, difference, use.was_judged):
                continue
            if a.training != b.training:
                series.find(
                    b.model, "setup", "mode", mode_detail(b.training), b.prefix, difference=difference
                )
            else:
                series.enter_jump(what, difference)
        alike = {
            p: d for p, d in floats.items() if series.is_comparable((use.name, p)) and math.isfinite(d.gap)
        }
        series.drift.note_kind("outputs", together(alike.values()).gap)
        for path, difference in alike.items():
            self._errors.note(difference, b.outputs[path].size)

    def _other_data(
        self, use: _Use, role: str, a: dict[str, Stored], b: dict[str, Stored]
    ) -> Iterator[tuple[str, Difference]]:
        """The inputs or targets that differ, and that cannot have been computed from earlier outputs."""
        series = self._series
        outputs_gap = self._errors.gap if use.is_validation else series.drift.widest("outputs")
        for path, x, y in _paired(a, b) if self._has_same_inputs else ():
            difference, name, is_float = apart(x, y), (use.name, role, path), format_of(y.dtype) is not None
            is_cast = x.dtype != y.dtype and difference.gap <= Limit.nominal(coarsest([x.dtype, y.dtype])).rel
            origin = (
                "same"
                if is_cast
                else self._origins.origin(name, use.is_validation, difference, y, outputs_gap)
            )
            if origin == "other data":
                series.note_unlike(name, use.was_judged)
            if origin == "same" or not series.is_comparable(name):
                continue
            series.summary.differs = True
            if origin == "computed":
                series.drift.note_kind("inputs", difference.gap)
            elif origin == "unknown" or (use.continues and outputs_gap and not is_float):
                self._has_same_inputs = False
                series.ledger.skip(f"{role} {path} at step {series.step}", Gap.MAY_BE_COMPUTED)
            elif not series.is_explained or (is_float and not use.was_judged):
                yield path, difference

    def _find_other_data(self, what: str, difference: Difference, how: str | None = None) -> None:
        detail = how or ("the shapes differ" if difference.mismatched else "the values differ")
        self._series.find(
            self._model, "setup", "inputs", detail, tensor=what, difference=difference, confirmed=True
        )

    def loss(self, a: LossSummary, b: LossSummary, number: int) -> None:
        """`number` counts the step's losses of that function."""
        series, use = self._series, self._use(b.name, b.with_gradients, a.by_layer and b.by_layer)
        for path, difference in self._other_data(use, "target", a.targets, b.targets):
            labels = [np.array(side.labels[path]) for side in (a, b) if path in side.labels]
            has_other_labels = len(labels) == 2 and not np.array_equal(labels[0], labels[1])
            self._find_other_data(
                "the targets", difference, describe_targets(*labels) if has_other_labels else None
            )
        if self._has_same_inputs and a.value is not None and b.value is not None:
            detail = self._other_value(use, (use.name, b.with_gradients, number), a.value, b.value)
            if detail and not (use.was_judged or series.is_explained):
                options = other_loss_options(a.options, b.options)
                series.find(
                    self._model,
                    "backward",
                    "script_code",
                    options or detail,
                    tensor="the loss",
                    confirmed=bool(options),
                )

    def _other_value(self, use: _Use, name: Hashable, a: float, b: float) -> str | None:
        series = self._series
        if series.drift.widest("outputs") > thresholds.DRIFT_LOST:
            return None
        if series.forms_differ:  # norms alone understate how far apart the outputs are
            self._errors.gap = max(self._errors.gap, series.drift.widest("weights"))
        else:
            series.summary.differs |= abs(a - b) > 0
        widest = self._loss_gaps.get(name, 0.0)
        limit = max(
            self._errors.loss_limit(min(abs(a), abs(b)), series.dtype), thresholds.DRIFT_JUMP * widest
        )
        if math.isfinite(a - b):
            self._loss_gaps[name] = max(widest, abs(a - b))
        if detail := other_loss(a, b, limit):
            series.note_unlike(name, use.was_judged)
        return detail if series.is_comparable(name) else None
