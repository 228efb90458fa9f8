"""Asks one side why its layer is wrong: reruns it, looks at each op, and changes one setting at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from divergence.errors import DivergenceError, ReplayError
from divergence.numerics.formats import Array, format_of
from divergence.numerics.limits import Limit
from divergence.numerics.measure import measure
from divergence.sides.opening import Session
from divergence.spec import SideSpec, Variant
from divergence.terms import Slot
from divergence.trace.schema import Call, Diagnosis, Experiment, SideInfo

_RERUNS = 3
_OTHER = {"on": "off", "off": "on", "warn": "on"}
_Switches = tuple[tuple[str, str], ...]


@dataclass
class Symptom:
    """A call's wrong results in one pass, and what would count as right."""

    call: Call
    phase: str
    wrong: dict[Slot, Array]
    right: list[dict[Slot, Array]]  # agreeing with any one of these is a cure
    limits: dict[Slot, Limit]

    def against(self, targets: dict[Slot, Array], results: dict[Slot, Array]) -> tuple[float, bool]:
        """The error that is left in `results`, and whether it is within the limits."""
        shared = [slot for slot in self.wrong if slot in targets and slot in results]
        left = {
            slot: measure(targets[slot], results[slot], screen=self.limits[slot].worst) for slot in shared
        }
        fine = bool(left) and all(self.limits[slot].admits(difference) for slot, difference in left.items())
        return max((difference.rel for difference in left.values()), default=float("inf")), fine


def has_tf32(info: SideInfo) -> bool:
    return info.settings.get("tf32", "off") != "off"


def _switches(info: SideInfo, call: Call) -> Iterator[tuple[str, str]]:
    """The settings that could have a bearing on this call, the cheapest to live with first."""
    now, ops, device = info.settings, " ".join(call.ops), SideSpec.parse(info.spec).device_type
    if "transformer" in ops or "multi_head" in ops:
        yield "fastpath", "off"
    if "scaled_dot_product" in ops:
        yield "sdpa", "math"
    yield "layout", "contiguous"
    if device == "cuda":
        yield "cudnn", _OTHER[now["cudnn"]]
    elif device == "cpu":
        yield "onednn", _OTHER[now["onednn"]]
    yield "deterministic", _OTHER[now["deterministic"]]
    if device == "cpu" and now["threads"] != "1":
        yield "threads", "1"
    if (f := format_of(call.dtype)) and f.mantissa < 52:
        yield "dtype", "float32" if f.mantissa < 23 else "float64"


class Doctor:
    def __init__(self, session: Session, info: SideInfo, symptom: Symptom) -> None:
        self._session, self._info, self._symptom = session, info, symptom
        self._key, self._backward = symptom.call.key, symptom.phase == "backward"

    def _replay(self, switches: _Switches = ()) -> dict[Slot, Array]:
        return self._session.replay(self._key, Variant(switches), self._backward)

    def _inspect(self, switches: _Switches = (), rerun: bool = False) -> Diagnosis:
        with suppress(ReplayError):
            return self._session.inspect(self._key, self._backward, rerun, Variant(switches))[-1]
        return Diagnosis(self._symptom.phase)

    def experiment(
        self, switch: tuple[str, str], base: _Switches = ()
    ) -> tuple[Experiment, dict[Slot, Array]]:
        name = "=".join(switch)
        try:
            results = self._replay((*base, switch))
        except DivergenceError as failure:
            return Experiment(name, note=str(failure)[:120]), {}
        outcomes = [self._symptom.against(targets, results) for targets in self._symptom.right]
        error, fixed = min(outcomes, key=lambda outcome: (not outcome[1], outcome[0]))
        return Experiment(name, error=error, fixed=fixed), results

    def tf32_only(self) -> Diagnosis | None:
        """The quick test for the many layers that TF32 explains, once one of them has had the full one."""
        if has_tf32(self._info) and (tried := self.experiment(("tf32", "off"))[0]).fixed:
            return Diagnosis(self._symptom.phase, experiments=(tried,), tf32=True)
        return None

    def diagnose(self) -> Diagnosis:
        symptom = self._symptom
        try:
            reruns = [symptom.against(symptom.wrong, first := self._replay())]
            reruns += [symptom.against(first, self._replay()) for _ in range(_RERUNS - 1)]
        except ReplayError:
            return Diagnosis(symptom.phase, reproduced=False)
        error = min(symptom.against(targets, symptom.wrong)[0] for targets in symptom.right)
        spread = max(moved for moved, _ in reruns[1:])
        if spread and (spread >= error / 4 or not all(fine for _, fine in reruns[1:])):
            return replace(self._inspect(rerun=True), spread=spread)
        reproduced = reruns[0][1] or reruns[0][0] < error / 4
        if not reproduced and symptom.call.builtin and not symptom.call.training and not symptom.call.call:
            # Such a layer replays faithfully, so it was the layer that changed.
            return replace(self._inspect(rerun=True), spread=reruns[0][0])
        base: _Switches = ()
        experiments, tf32 = [], False
        if has_tf32(self._info):
            tried, results = self.experiment(("tf32", "off"))
            if tried.fixed and reproduced:
                return replace(self._inspect(), experiments=(tried,), tf32=True)
            experiments.append(tried)
            tf32 = bool(results) and not symptom.against(first, results)[1]
            base = (("tf32", "off"),) if tf32 else ()
        found = self._inspect(base)
        if reproduced:
            experiments += [
                self.experiment(switch, base)[0] for switch in _switches(self._info, symptom.call)
            ]
        return replace(found, experiments=tuple(experiments), reproduced=reproduced, tf32=tf32)
