"""Asks one side why its layer is wrong: reruns it, looks at each op, and changes one setting at a time."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from divergence.diagnosis.checks.noise_floor import NoiseFloor, Values
from divergence.diagnosis.explain.inside_compiled import Locator
from divergence.errors import DivergenceError, ReplayError
from divergence.numerics.formats import SHORT_MANTISSAS
from divergence.numerics.limits import Limit
from divergence.numerics.measure import measure
from divergence.sides.base import Pass
from divergence.spec import Switches, Variant
from divergence.terms import Phase, Slot
from divergence.trace import traits
from divergence.trace.schema import Call, Diagnosis, Experiment

_RERUNS = 3
_NO_TF32 = ("tf32", "off")


class RemainingError(NamedTuple):
    error: float
    fine: bool  # it is within the limits


@dataclass
class WrongResults:
    """A call's wrong results in one pass, and what would count as right."""

    call: Call
    phase: Phase
    wrong: Values
    right: list[Values]  # agreeing with any one of these is a cure
    limits: dict[Slot, Limit]

    def against(self, targets: Values, results: Values) -> RemainingError:
        """The error that is left in `results`."""
        shared = [slot for slot in self.wrong if slot in targets and slot in results]
        left = {slot: self.limits[slot].measure(targets[slot], results[slot]) for slot in shared}
        fine = bool(left) and all(self.limits[slot].admits(difference) for slot, difference in left.items())
        return RemainingError(
            max((difference.rel for difference in left.values()), default=float("inf")), fine
        )


class Experimenter:
    def __init__(self, done: Pass, symptom: WrongResults) -> None:
        self._done, self._symptom = done, symptom
        self._key, self._backward = symptom.call.key, symptom.phase == "backward"

    def _replay(self, switches: Switches = ()) -> Values:
        return self._done.replay(self._key, self._backward, Variant(switches))

    def _inspect(self, switches: Switches = (), rerun: bool = False) -> Diagnosis:
        with suppress(ReplayError):
            return self._done.inspect(self._key, self._backward, Variant(switches, thorough=True), rerun)
        return Diagnosis(self._symptom.phase)

    def experiment(self, switch: tuple[str, str], base: Switches = ()) -> tuple[Experiment, Values]:
        name = "=".join(switch)
        try:
            results = self._replay((*base, switch))
        except DivergenceError as failure:
            return Experiment(name, note=str(failure)[:120]), {}
        outcomes = [self._symptom.against(targets, results) for targets in self._symptom.right]
        best = min(outcomes, key=lambda outcome: (not outcome.fine, outcome.error))
        return Experiment(name, error=best.error, fixed=best.fine), results

    def _ten_bits_explain(self, without: Values) -> bool:
        """Whether what TF32 changes is no more than its mantissa explains. It also selects other kernels."""
        changes = {
            slot: measure(without[slot], wrong)
            for slot, wrong in self._symptom.wrong.items()
            if slot in without
        }
        large = {slot: change for slot, change in changes.items() if not Limit.nominal("tf32").admits(change)}
        if not large:
            return True
        with suppress(ReplayError):
            floor = NoiseFloor(self._done, self._key, self._backward)
            limits = floor.limits(
                large, dict.fromkeys(large, "tf32"), traits.has_an_inner_kink([self._symptom.call])
            )
            return all(slot in limits and limits[slot].admits(change) for slot, change in large.items())
        return False

    def tf32_only(self) -> Diagnosis | None:
        """The quick test for the many layers that TF32 explains, once one of them has had the full one."""
        if self._done.info.has_tf32:
            tried, results = self.experiment(_NO_TF32)
            if tried.fixed and self._ten_bits_explain(results):
                return Diagnosis(self._symptom.phase, experiments=(tried,), tf32=True)
        return None

    def _inside(self, switches: Switches) -> Diagnosis:
        """For a compiled call."""

        def eagerly(
            done: Pass, call: Call, wrong: Values, truth: Values, limits: dict[Slot, Limit]
        ) -> Diagnosis:
            return Experimenter(
                done, WrongResults(call, self._symptom.phase, wrong, [truth], limits)
            ).diagnose()

        phase = self._symptom.phase
        try:
            return Diagnosis(phase, inner=Locator(self._done, phase, switches, eagerly).locate(self._key))
        except ReplayError:
            return Diagnosis(phase, opaque=True)

    def diagnose(self) -> Diagnosis:
        symptom, call = self._symptom, self._symptom.call
        try:
            first = self._replay()
            reruns = [symptom.against(first, self._replay()) for _ in range(_RERUNS - 1)]
        except ReplayError:
            return Diagnosis(symptom.phase, reproduced=False)
        if symptom.wrong.keys().isdisjoint(first):
            return Diagnosis(symptom.phase, reproduced=False)
        error = min(symptom.against(targets, symptom.wrong).error for targets in symptom.right)
        spread = max(rerun.error for rerun in reruns)
        if spread and (spread >= error / 4 or not all(rerun.fine for rerun in reruns)):
            return replace(self._inspect(rerun=True), spread=spread)
        again = symptom.against(symptom.wrong, first)
        reproduced = again.fine or again.error < error / 4
        if not reproduced and call.builtin and not call.training and not call.call:
            # Such a layer replays faithfully, so it was the layer that changed.
            return replace(self._inspect(rerun=True), spread=again.error)
        experiments, tf32 = [], False
        if self._done.info.has_tf32:
            tried, results = self.experiment(_NO_TF32)
            experiments.append(tried)
            tf32 = (
                bool(results) and not symptom.against(first, results).fine and self._ten_bits_explain(results)
            )
            if tf32 and tried.fixed and reproduced:
                return replace(self._inspect(), experiments=(tried,), tf32=True)
        base = (_NO_TF32,) if tf32 else ()
        if traits.is_one_piece(call):
            return replace(
                self._inside(base), experiments=tuple(experiments), reproduced=reproduced, tf32=tf32
            )
        if reproduced and self._done.runner:
            experiments += [self.experiment(switch, base)[0] for switch in self._done.runner.switches(call)]
        found = replace(self._inspect(base), experiments=tuple(experiments), reproduced=reproduced, tf32=tf32)
        return replace(found, shortened=self._short_mantissa()) if traits.has_its_own_kernel(call) else found

    def _short_mantissa(self) -> str | None:
        """A format that gives float64 the same wrong results, once its products' operands are in it."""
        for name, bits, rounding in SHORT_MANTISSAS:
            with suppress(ReplayError):
                variant = Variant(reference=True, mantissa=(bits, rounding))
                results = self._done.replay(self._key, self._backward, variant)
                if self._symptom.against(results, self._symptom.wrong).fine:
                    return name
        return None
