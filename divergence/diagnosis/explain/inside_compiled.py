"""Finds the smallest modules in a compiled call that are wrong when compiled alone, and at what stage.

Watching inside would change the graph. So the model runs once uncompiled, and its calls are then compiled one
by one on those inputs, going down only where one fails.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

from divergence.diagnosis.checks.noise_floor import NoiseFloor, Values
from divergence.diagnosis.index import Index
from divergence.errors import ReplayError
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit, piece_share
from divergence.numerics.measure import measure
from divergence.numerics.pattern import pattern
from divergence.sides.base import Pass
from divergence.spec import LIKE_ITS_MODEL, Switches, Variant
from divergence.terms import PHASE_OF, CallKey, Phase, Slot
from divergence.trace import traits
from divergence.trace.schema import Call, Diagnosis, Inner

# From a pass, a call, its wrong results, the right ones and their limits, to the ops at fault.
DiagnoseEagerly = Callable[[Pass, Call, Values, Values, dict[Slot, Limit]], Diagnosis]


@dataclass
class _Trial:
    """One call, compiled alone."""

    call: Call
    done: Pass  # in which its descendants count as its own code
    truth: Values
    results: Values
    limits: dict[Slot, Limit]  # of the results that are suspect

    def wrong(self, results: Values) -> list[Slot]:
        return [
            s
            for s in self.limits
            if s in results and not self.limits[s].admits(measure(self.truth[s], results[s]))
        ]


class Locator:
    def __init__(self, done: Pass, phase: Phase, switches: Switches, eagerly: DiagnoseEagerly) -> None:
        assert done.runner is not None
        number, recording = done.runner.uncompiled(done.number)
        self._open, self._index = Pass(recording, done.info, done.runner, number), Index(recording)
        self.phase, self._switches, self._eagerly = phase, switches, eagerly

    @property
    def _backward(self) -> bool:
        return self.phase == "backward"

    def locate(self, key: CallKey) -> tuple[Inner, ...]:
        """`key` is the compiled call, which is known to be suspect."""
        if key not in self._index.calls:
            raise ReplayError("uncompiled, the model does not make that call")
        call = self._index.calls[key]
        return tuple(self._among_children(call) or self.alone(call))

    def _family(self, call: Call) -> list[Call]:
        return [
            call,
            *(each for child in self._index.children.get(call.key, []) for each in self._family(child)),
        ]

    def _among_children(self, call: Call) -> list[Inner]:
        found: list[Inner] = []
        for child in self._index.children.get(call.key, []):
            is_known = any(inner.layer == child.layer for inner in found)
            if not is_known and any(each.ops for each in self._family(child)):
                try:
                    trial = self._compiled_alone(child)
                except ReplayError:
                    continue  # then it is left to its parent
                if trial:
                    found += self._among_children(child) or self._itself(trial)
        return found

    def _compiled(self, done: Pass, call: Call, how: str) -> Values:
        return done.replay(call.key, self._backward, Variant((*self._switches, ("compile", how))))

    def _compiled_alone(self, call: Call) -> _Trial | None:
        """None if it is within the tighter limit of a piece."""
        family = self._family(call)
        done = replace(self._open, absorbed=frozenset(each.key for each in family[1:]))
        results, floor = (
            self._compiled(done, call, LIKE_ITS_MODEL),
            NoiseFloor(done, call.key, self._backward),
        )
        judged = [
            s for s in results if s in floor.truth and PHASE_OF[s.role] == self.phase and s.role != "index"
        ]
        inner = [each.inner or each.dtype for each in family]
        dtypes = {slot: coarsest([*inner, results[slot].dtype]) or "float32" for slot in judged}
        least = {s: Limit.nominal(dtypes[s] if format_of(results[s].dtype) else None) for s in judged}
        errors = {slot: measure(floor.truth[slot], results[slot]) for slot in judged}
        suspects = {slot: error for slot, error in errors.items() if not least[slot].admits(error)}
        limits = floor.limits(suspects, dtypes, traits.has_an_inner_kink(family))
        for slot, limit in limits.items():
            if not format_of(results[slot].dtype) and limit == Limit.nominal(dtypes[slot]):
                limits[slot] = Limit()  # noise does not move these whole numbers
        over = {
            s: limit for s, limit in limits.items() if not (limit * piece_share(dtypes[s])).admits(errors[s])
        }
        return _Trial(call, done, floor.truth, results, over) if over else None

    def _itself(self, trial: _Trial | None) -> list[Inner]:
        """No part of it fails alone. It is at fault if it is over the full limit."""
        if trial is None or not (wrong := trial.wrong(trial.results)):
            return []
        if self._backward and (forward := self._going_forward(trial.call)):
            return forward
        call, slot, runner = trial.call, wrong[0], self._open.runner
        assert runner is not None
        error = measure(trial.truth[slot], trial.results[slot], ulp=True)
        where = (
            None
            if error.mismatched
            else pattern(trial.truth[slot], trial.results[slot], error, trial.limits[slot])
        )
        what = (
            f"the gradient of {slot.path.replace('input:', 'its input ')}"
            if self._backward
            else f"its output {slot.path}"
        )
        inner = Inner(
            call.layer, call.call, call.type, call.source, what.strip(), error, trial.limits[slot], where
        )
        plain = self._compiled(trial.done, call, "off")
        if also_wrong := trial.wrong(plain):
            wrong_eagerly = {slot: plain[slot] for slot in also_wrong}
            found = self._eagerly(trial.done, call, wrong_eagerly, trial.truth, trial.limits)
            return [replace(inner, ops=found.ops, experiments=found.experiments)]
        variant = Variant(self._switches, absorbed=trial.done.absorbed)
        return [
            replace(inner, stage=self._stage(trial), graph=runner.graph(trial.done.number, call.key, variant))
        ]

    def _going_forward(self, call: Call) -> list[Inner]:
        """A wrong result can be too slight to show in the whole, while its gradient is not."""
        forward = copy.copy(self)
        forward.phase = "forward"
        return [replace(inner, phase="forward") for inner in forward.alone(call)]

    def alone(self, call: Call) -> list[Inner]:
        return self._itself(self._compiled_alone(call))

    def _stage(self, trial: _Trial) -> str:
        own, last_stage = traits.compiler_backend(self._open.info)
        untried: list[str] = []
        for backend, stage in traits.COMPILER_STAGES:
            try:
                if backend == own or trial.wrong(self._compiled(trial.done, trial.call, backend)):
                    return " or ".join([*untried, stage])
                untried = []
            except ReplayError:  # an earlier stage may not take what the user's back end does
                untried.append(stage)
        return " or ".join([*untried, last_stage])
