"""What two scripts do around the calls that were recorded by layer."""

from __future__ import annotations

import math
from collections import defaultdict

from divergence.diagnosis.checks import optimizer
from divergence.diagnosis.checks.losses import LossCheck, OutputErrors, slope_of_the_loss
from divergence.diagnosis.checks.weight_moves import WeightMoves
from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.numerics.limits import inherited_limit
from divergence.terms import Slot
from divergence.trace.result import Finding


class ScriptCheck:
    """Without `has_all_gradients`, other ranks move the weights too."""

    def __init__(self, has_all_gradients: bool) -> None:
        self._has_all_gradients = has_all_gradients
        self._losses: dict[tuple[str, str], LossCheck] = defaultdict(LossCheck)
        self._moves: dict[tuple[str, str], WeightMoves] = defaultdict(WeightMoves)
        self._errors, self._step = OutputErrors(), -1  # of the outputs of one step
        self._earlier_outputs = 0.0  # the widest gap in any earlier call
        self._updates_apart: float | None = None  # the distances of all updates so far, added up
        self._line_before: str | None = None  # that of the latest call
        self.has_trained = False

    @property
    def input_limit(self) -> float:
        """A script may feed a model what an earlier call gave."""
        return inherited_limit(self._earlier_outputs, thresholds.CARRIED_GAIN)

    def loaded_state(self, pair: Pair, is_first: bool) -> set[Slot]:
        is_resumed = is_first and pair.step > 0 and pair.sides[1].recording.backward
        return self._moves[pair.called].loaded_state(pair, self.has_trained or is_resumed)

    def place_other_inputs(self, findings: list[Finding]) -> None:
        """For a call before which all has agreed."""
        for found in findings:
            if found.reason == "inputs":
                found.agreed_until = self._line_before

    def run(self, pair: Pair, drifted: bool, has_outputs: bool, in_tf32: bool) -> list[Finding]:
        """For a call in which all layers agree. It lacks `has_outputs` if some of those could not be read."""
        if pair.step != self._step:
            self._errors, self._step = OutputErrors(), pair.step
        for entry in pair.sides[1].recording.outputs():
            if difference := pair.difference(entry.slot):
                self._errors.note(difference, entry.tensor.size, slope_of_the_loss(pair, entry.slot))
        self._errors.dtype = "tf32" if in_tf32 else None
        found = []
        if has_outputs and not optimizer.recorded_loop_settings(pair):
            found = self._losses[pair.called].run(pair, self._errors, drifted)
        if self._has_all_gradients:
            found += self._moves[pair.called].moves(pair)
        if self._updates_apart is not None and not found:
            found = self._moves[pair.called].untrained(pair, self._updates_apart)
        return found

    def end_call(self, pair: Pair) -> None:
        self._line_before = pair.sides[1].recording.script_line or ""
        self.has_trained |= any(side.recording.backward or side.recording.optimizer for side in pair.sides)
        if updates := [d.distance for _, b in pair.matched("update") if (d := pair.difference(b.slot))]:
            self._updates_apart = (self._updates_apart or 0.0) + math.hypot(*updates)
        self._earlier_outputs = max(self._earlier_outputs, min(pair.pooled("output"), 1.0))
