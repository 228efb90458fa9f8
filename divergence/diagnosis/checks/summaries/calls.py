"""The calls of one step and their losses on two sides, by their summaries."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from divergence.diagnosis.checks.losses import OutputErrors, other_loss, other_loss_options
from divergence.diagnosis.checks.setup import mode_detail
from divergence.diagnosis.checks.summaries.inputs import DataCheck, Use
from divergence.diagnosis.checks.summaries.series import SummarySeries, apart, paired
from divergence.diagnosis.explain.lookalike import describe_targets
from divergence.diagnosis.gaps import Gap
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import flip_limit
from divergence.numerics.measure import Difference, together
from divergence.trace.result import Effect
from divergence.trace.schema import state_name
from divergence.trace.summaries import CallSummary, LossSummary

_FADING = 0.9  # from call to call


def _moved_on_one_side(a: CallSummary, b: CallSummary) -> str | None:
    """Both sides may change their weights between steps, as by clamping them or loading the best ones."""
    less, more = sorted([a.weights_moved, b.weights_moved])
    if more <= max(thresholds.MOVED_BETWEEN_STEPS, thresholds.CLEARLY * less):
        return None
    return (
        f"outside the optimizer's step, side 0 changes its weights by {a.weights_moved:.0%} and side 1 by "
        f"{b.weights_moved:.0%}, as by loading another checkpoint"
    )


class CallCheck:
    def __init__(self, series: SummarySeries) -> None:
        self._series, self.data = series, DataCheck(series)
        self._loss_gaps: dict[Hashable, float] = {}  # the widest so far
        self._element_sizes: dict[Hashable, float] = {}  # of each output, lately
        # Of the step at hand
        self._errors, self._trains, self._model = OutputErrors(), False, ""
        self._agreed_until: str | None = None  # the line of the call before, if all has agreed so far
        self.outputs: list[Effect] = []  # of the first call in trouble, else of the last

    def start(self, trains: bool) -> None:
        self._errors, self._trains, self.outputs = OutputErrors(), trains, []
        self.data.start(trains)

    def _use(self, name: Hashable, with_gradients: bool, by_layer: bool, continues: bool = False) -> Use:
        is_validation = self._trains and not with_gradients
        is_trial = is_validation and self._series.forms_differ
        gap = self._errors.gap if is_validation else self._series.drift.widest("outputs")
        return Use((name, is_trial), is_validation, by_layer or is_trial, gap, self._trains and continues)

    def call(self, a: CallSummary, b: CallSummary) -> None:
        series, by_layer = self._series, a.by_layer and b.by_layer
        use = self._use((b.model, b.prefix), b.with_gradients, by_layer, b.continues)
        was_quiet = not series.is_explained
        self._agreed_until = (series.script_line or "") if was_quiet and self._model else None
        series.script_line = b.script_line
        self._model, series.dtype = b.model, coarsest([series.dtype, a.dtype, b.dtype])
        if was_quiet and not by_layer and (detail := _moved_on_one_side(a, b)):
            series.find(b.model, "setup", "script_weights", detail, confirmed=True)
        fed_back = set(a.fed_back) & set(b.fed_back)
        for path, difference in self.data.others(use, "input", a.inputs, b.inputs, fed_back):
            self._find_other_data(f"input {path}", difference)
        if self.data.has_parted:
            return
        outputs = {path: apart(x, y) for path, x, y in paired(a.outputs, b.outputs)}
        if was_quiet:
            self.outputs = [Effect(path or "output", difference) for path, difference in outputs.items()]
        if not all(difference.identical for difference in outputs.values()):
            series.summary.differs = True
            if not by_layer:
                self._modes(a, b)
        if len(a.outputs) != len(b.outputs) and not (by_layer or series.is_explained):
            series.ledger.skip(f"the outputs at step {series.step}", Gap.MISSING_OUTPUT)
        self._outputs(use, a, b, outputs)
        self._gradients(use, a, b)

    def _modes(self, a: CallSummary, b: CallSummary) -> None:
        for order, (layer, training) in enumerate((b.modes or {}).items()):
            if (a.modes or {}).get(layer, training) != training:
                name = state_name(b.prefix, layer) if layer else b.prefix
                self._series.find(
                    b.model, "setup", "mode", mode_detail(training), name, confirmed=True, order=order
                )

    def _outputs(self, use: Use, a: CallSummary, b: CallSummary, outputs: dict[str, Difference]) -> None:
        """Some whole numbers flip with the least rounding once the numbers beside them differ."""
        series = self._series
        floats = {
            path: self._on_its_usual_scale((use.name, path), difference, b.outputs[path].size)
            for path, difference in outputs.items()
            if format_of(b.outputs[path].dtype)
        }
        may_flip = not all(difference.identical for difference in floats.values())
        for path, difference in (outputs | floats).items():
            what = f"the output {path}".strip()
            limit = flip_limit(b.outputs[path].size, together(floats.values()).gap)
            if may_flip and path not in floats and difference.gap <= limit:
                if not difference.identical:
                    series.ledger.skip(f"{what} at step {series.step}", Gap.FLIPPED_WHOLE_NUMBERS)
            elif series.jumps("outputs", (use.name, path), what, difference, use.was_judged):
                self._enter_jump(a, b, what, difference)
        alike = {
            p: d for p, d in floats.items() if series.is_comparable((use.name, p)) and math.isfinite(d.gap)
        }
        series.drift.note_kind("outputs", together(alike.values()).gap)
        for path, difference in alike.items():
            self._errors.note(difference, b.outputs[path].size)

    def _on_its_usual_scale(self, name: Hashable, difference: Difference, size: int) -> Difference:
        """An output of few elements is near zero by chance, so it is measured on the scale it lately had."""
        root, lately = math.sqrt(size or 1), self._element_sizes.get(name, 0.0)
        self._element_sizes[name] = max(_FADING * lately, difference.least_scale / root)
        if size >= thresholds.FEW_ELEMENTS:
            return difference
        scale, other_scale = (max(norm, lately * root) for norm in (difference.scale, difference.other_scale))
        return replace(difference, scale=scale, other_scale=other_scale)

    def _enter_jump(self, a: CallSummary, b: CallSummary, what: str, difference: Difference) -> None:
        if a.training == b.training:
            self._series.enter_jump(what, difference)
        else:
            self._series.find(
                b.model, "setup", "mode", mode_detail(b.training), b.prefix, difference=difference
            )

    def _gradients(self, use: Use, a: CallSummary, b: CallSummary) -> None:
        series = self._series
        if a.gradients.keys() != b.gradients.keys() and not (
            use.was_judged or series.forms_differ or series.is_explained
        ):
            series.ledger.skip(f"gradients at step {series.step}", Gap.MISSING_GRADIENT)
        for name, theirs in b.gradients.items():
            if name in a.gradients and theirs.size >= thresholds.FEW_ELEMENTS:
                difference = apart(a.gradients[name], theirs)
                if series.jumps("gradients", (use.name, name), f"the {name}", difference, use.was_judged):
                    series.enter_jump(f"the {name}", difference)

    def _find_other_data(self, what: str, difference: Difference, how: str | None = None) -> None:
        detail = how or ("the shapes differ" if difference.mismatched else "the values differ")
        self._series.find(
            self._model,
            "setup",
            "inputs",
            detail,
            tensor=what,
            difference=difference,
            confirmed=True,
            agreed_until=self._agreed_until,
        )

    def loss(self, a: LossSummary, b: LossSummary, number: int) -> None:
        """`number` counts the step's losses of that function."""
        series, use = self._series, self._use(b.name, b.with_gradients, a.by_layer and b.by_layer)
        fed_back = set(a.fed_back) & set(b.fed_back)
        for path, difference in self.data.others(use, "target", a.targets, b.targets, fed_back):
            labels = [np.array(side.labels[path]) for side in (a, b) if path in side.labels]
            has_other_labels = len(labels) == 2 and not np.array_equal(labels[0], labels[1])
            self._find_other_data(
                "the targets", difference, describe_targets(*labels) if has_other_labels else None
            )
        if not self.data.has_parted and a.value is not None and b.value is not None:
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

    def _other_value(self, use: Use, name: Hashable, a: float, b: float) -> str | None:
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
