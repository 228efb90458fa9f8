"""Finds lines of Python that cure a finding, by running those very lines on the whole model."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from divergence.diagnosis.pair import Pair
from divergence.fixes import Fix
from divergence.numerics.formats import FORMATS, coarsest, format_of
from divergence.numerics.limits import output_limit
from divergence.sides.base import Pass, Trial
from divergence.trace.result import Finding

_MOST_TRIALS = 48  # each is a pass of the whole model


def add_fixes(
    findings: list[Finding], free: Pair, passes: list[Pass], progress: Callable[[str], None]
) -> None:
    """Findings that one switch cures on one side share a fix."""
    groups: dict[tuple[int, str], list[Finding]] = {}
    for finding in findings:
        if cure := _cure(finding, passes):
            groups.setdefault(cure, []).append(finding)
    for (side, switch), group in groups.items():
        if passes[side].runner and not (
            switch == "tf32=off" and passes[side].info.settings["tf32"] == "emulate"
        ):
            progress("Trying the fix on the whole model")
            backward = all(finding.phase == "backward" for finding in group)
            fix = _Search(free, passes[side], side, backward).run(
                switch, [finding.layer for finding in group]
            )
            for finding in group:
                finding.fix = fix


def _cure(finding: Finding, passes: list[Pass]) -> tuple[int, str] | None:
    """The side and the switch to try. The experiments come with the cheapest to live with first."""
    if finding.counterpart is not None:
        return None  # a runtime's own option, which no lines on the model can set
    if cures := [experiment for experiment in finding.experiments if experiment.fixed]:
        return cures[0].side, cures[0].switch
    if finding.reason in ("cast", "autocast"):
        return None  # the values are lost before any lines could run, or the weights are wide already
    dtypes = [done.info.dtype for done in passes]
    side = dtypes.index(coarsest(dtypes)) if finding.side is None and dtypes[0] != dtypes[1] else finding.side
    if (
        side is None
        or finding.phase == "setup"
        or finding.cause not in ("overflow", "precision", "amplified")
    ):
        return None
    return (side, "dtype=float32") if (f := format_of(dtypes[side])) and f.mantissa < 23 else None


class _Search:
    def __init__(self, free: Pair, done: Pass, side: int, backward: bool) -> None:
        self._free, self._done, self._side, self._backward = free, done, side, backward
        self._right = free.sides[1 - side]
        # Under autocast every layer takes float32. Otherwise the next one needs the model's own dtype.
        self._own_dtype = None if done.info.settings.get("autocast", "off") != "off" else done.info.dtype

    def run(self, switch: str, layers: list[str]) -> Fix:
        """Start from the layers with findings, and add each one that then goes wrong in its turn."""
        if self._backward:
            before = self._free.pooled("param_grad")
        else:
            before = max(
                (d.rel for e in self._right.recording.outputs() if (d := self._free.difference(e.slot))),
                default=0.0,
            )
        fix = Fix(switch, self._side, of="gradients" if self._backward else "outputs", before=before)
        changed = {layer: self._result_dtype(layer, switch) for layer in layers} if fix.is_by_layer else {}
        best: Fix | None = None
        for _ in range(_MOST_TRIALS):
            fix = replace(fix, modules=tuple(changed.items()))
            trial = self._try(fix)
            if trial.failed_in is None and (best is None or self._error(trial) < best.after):
                best = replace(fix, after=self._error(trial))
            if not switch.startswith("dtype=") or (
                best and best.after <= output_limit(self._done.info.dtype) / 4
            ):
                break
            culprit = self._culprit(trial)
            if culprit is None or (culprit in changed and changed[culprit] is None):
                break
            changed[culprit] = None if culprit in changed else self._result_dtype(culprit, switch)
        return best or replace(fix, after=math.inf)

    def _try(self, fix: Fix) -> Trial:
        assert self._done.runner is not None
        lines = fix.lines(self._done.info.spec, self._done.info.backend)
        return self._done.runner.try_lines(self._done.number, lines, self._right.recording, self._backward)

    def _error(self, trial: Trial) -> float:
        if not self._backward:
            return max((e.own_error.rel for e in trial.recording.outputs() if e.own_error), default=math.inf)
        errors = [entry.own_error for entry in trial.recording.role("param_grad") if entry.own_error]
        if not errors or any(error.rel == math.inf for error in errors):
            return math.inf
        scale = math.hypot(
            *(self._free.sketch(e.tensor).norm for e in self._right.recording.role("param_grad"))
        )
        return math.hypot(*(error.distance for error in errors)) / (scale or 1.0)

    def _culprit(self, trial: Trial) -> str | None:
        """The layer that raised, else the first whose results are far off though its operands are not."""
        if trial.failed_in is not None:
            return trial.failed_in
        limit, recording = output_limit(self._done.info.dtype), trial.recording
        worst = limit / 4
        for entry in recording.entries:
            if entry.is_own_work and entry.own_error and format_of(entry.tensor.dtype):
                if entry.own_error.rel > 4 * worst:
                    return recording.calls[entry.owner].layer
                worst = max(worst, entry.own_error.rel)
        return None

    def _result_dtype(self, layer: str, switch: str) -> str | None:
        """The dtype that a widened layer hands on: the model's own, if its results fit that well."""
        if not self._own_dtype or not switch.startswith("dtype="):
            return None
        outputs = [
            e.tensor for e in self._right.recording.role("output") if e.layer == layer and e.tensor.ref
        ]
        values = (np.abs(self._free.store.get(t).wide()) for t in outputs if format_of(t.dtype))
        peak = max((float(v[v < 1e30].max(initial=0)) for v in values), default=0.0)
        return self._own_dtype if peak < FORMATS[self._own_dtype].max / 2 else None
