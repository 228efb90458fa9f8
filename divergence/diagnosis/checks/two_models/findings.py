"""Words a finding for each pair of two models' tensors that differs, and for each weight."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from divergence.diagnosis.align.by_value import LineUp, Match, as_its_partner
from divergence.diagnosis.checks.noise_floor import NoiseFloor
from divergence.diagnosis.checks.two_models.tensor_pairs import TensorPair, differs_beyond_a_cast
from divergence.diagnosis.explain.lookalike import describe_weights
from divergence.diagnosis.index import listed
from divergence.diagnosis.pair import Pair
from divergence.errors import ReplayError
from divergence.numerics import thresholds
from divergence.numerics.formats import Array
from divergence.numerics.measure import Difference, measure
from divergence.numerics.pattern import pattern
from divergence.sides.base import Pass
from divergence.terms import CallKey
from divergence.trace import traits
from divergence.trace.result import Cost, Finding, Ranked
from divergence.trace.schema import Call, Entry, Store, state_name

_OTHER_ORDER = "the same values in another order, as when the axes are merged in another order"


def _described(call: Call) -> str:
    return f"{call.layer or 'own code'} ({call.type})"


def _is_reordered(a: Array, b: Array, gap: float) -> bool:
    if a.data.size < thresholds.FEW_ELEMENTS or gap <= thresholds.GROSS:
        return False
    return measure(*(Array.of(np.sort(each.wide(), axis=None)) for each in (a, b))).gap < gap / 100


class Findings:
    """`reweighted` is the state that differs between two checkpoints of one model, by layer."""

    def __init__(
        self,
        line_up: LineUp,
        passes: list[Pass],
        match: Match,
        store: Store,
        reweighted: dict[str, list[Entry]],
    ) -> None:
        self._line_up, self._passes, self._match, self._store = line_up, passes, match, store
        self._leader, self._reweighted = line_up.leader, reweighted
        self._pair = Pair(self._leader, passes[1].recording, store)
        self._own = Pair(self._leader, self._leader, store)  # for findings under the first model's names

    def of(self, tensor_pairs: list[TensorPair], ranked: list[Ranked]) -> list[Finding]:
        found: dict[CallKey, Finding] = {}
        weights = {state_name(e.layer, e.path) for entries in self._reweighted.values() for e in entries}
        is_clipped = False  # a static scale that is too small spoils what the next layer is handed, too
        for tensor_pair in tensor_pairs:
            inherits = is_clipped and tensor_pair.is_static
            is_clipped = tensor_pair.is_static and not tensor_pair.is_within_its_bits
            is_explained = (
                tensor_pair.is_rounding or tensor_pair.is_drawn or tensor_pair.is_within_its_bits or inherits
            )
            key = tensor_pair.other.key if tensor_pair.is_extra else tensor_pair.call.key
            if not (is_explained or key in found or weights.intersection(tensor_pair.call.uses)):
                found[key] = self._finding(tensor_pair)
        return [*self._of_weights({each.layer: each.effect for each in ranked}), *found.values()]

    def _of_weights(self, effects: dict[str, float | None]) -> list[Finding]:
        found, theirs = [], self._pair.sides[1].entries
        for layer, entries in self._reweighted.items():
            a, b = entries[0], theirs[entries[0].slot]
            difference = self._pair.between(a.tensor, b.tensor) or Difference()
            drawn = (self._pair.sketch(a.tensor).projections, self._pair.sketch(b.tensor).projections)
            detail = describe_weights(
                a.tensor, b.tensor, drawn if a.tensor.shape == b.tensor.shape else None, difference, False
            )
            call = self._pair.sides[0].calls.get(
                CallKey(layer, 0), Call(layer, 0, "", start=len(self._leader.entries))
            )
            finding = self._pair.finding(
                call, "setup", "other_checkpoint", detail=detail, confirmed=True, difference=difference
            )
            finding.tensor, effect = listed([entry.path for entry in entries], 4), effects.get(layer)
            found.append(replace(finding, cost=None if effect is None else Cost("alone", effect, 0.0)))
        return found

    def _finding(self, tensor_pair: TensorPair) -> Finding:
        first = self._leader.entries[tensor_pair.place]
        finding = self._own.finding(
            tensor_pair.call,
            "forward",
            "other_function",
            first.slot,
            difference=tensor_pair.error,
            limit=tensor_pair.limit,
            order=tensor_pair.place,
        )
        finding.counterpart, finding.stretch = (
            tensor_pair.other.layer,
            list(dict.fromkeys(tensor_pair.before)),
        )
        finding.confirmed = self._line_up.is_guided and not tensor_pair.before
        mine, is_reordered = self._match.guided.get(tensor_pair.place, first.tensor), False
        theirs = as_its_partner(tensor_pair.entry, first, tensor_pair.entry.tensor, self._store)
        if mine.ref and theirs.ref and mine.shape == theirs.shape:
            a, b = self._store.get(mine), self._store.get(theirs)
            b = self._leader.padding.filled(b, a) if self._leader.padding else b
            finding.difference = measure(a, b, ulp=True)
            finding.pattern = (
                None if tensor_pair.is_quantised else pattern(a, b, finding.difference, tensor_pair.limit)
            )
            is_reordered = _is_reordered(a, b, finding.difference.gap)
        if (bits := tensor_pair.other.quantisation) and tensor_pair.is_quantised:
            detail = f"its error is more than {bits.format} explains; look at its scales and calibration"
            if tensor_pair.before:
                detail += (
                    f", or before it at {listed(tensor_pair.before)}, for which side 1 has no counterpart"
                )
            return replace(finding, reason="wrong_scales", side=1, detail=detail, confirmed=False)
        values = _OTHER_ORDER if is_reordered else "other values"
        values = "inf or NaN" if tensor_pair.error.nonfinite else values
        if traits.is_dump(self._passes[1].info):
            return self._of_a_dump(finding, tensor_pair, values)
        if lone := self._of_a_lone_layer(finding, tensor_pair):
            return lone
        given = (
            "on the same inputs" if self._has_paired_inputs(tensor_pair) else "though what came before agrees"
        )
        finding.detail = f"side 1's {_described(tensor_pair.other)} gives {values}"
        if not is_reordered:
            finding.detail += f" {given}"
        if tensor_pair.before:
            earlier = listed(tensor_pair.before)
            finding.detail += f"; the fault may lie before, in {earlier}, for which side 1 has no counterpart"
        return self._with_reason(finding, tensor_pair)

    def _of_a_lone_layer(self, finding: Finding, tensor_pair: TensorPair) -> Finding | None:
        """One model changes a tensor that both had come to, and the other hands it on as it is."""
        first = self._leader.entries[tensor_pair.place]
        other = _described(tensor_pair.other)
        if tensor_pair.is_extra and tensor_pair.entry.role == "output":
            after = f"after {first.layer}" if first.owner >= 0 else "on its input"
            detail = f"only side 1 runs {other} {after}; without it, the models agree again"
            return replace(
                finding, reason="lone_layer", detail=detail, tensor="", confirmed=self._line_up.is_guided
            )
        free = self._pair.sides[1].entries.get(tensor_pair.entry.slot)
        is_input = (
            (d := self._pair.between(entry.tensor, free.tensor))
            and d.gap <= self._line_up.reach.get(tensor_pair.place, 0.0)
            for entry in self._pair.sides[0].operands(tensor_pair.call.key, "forward", first.slot)
            if free and first.role == "output" and tensor_pair.call.type != tensor_pair.other.type
        )
        if tensor_pair.entry.slot in self._match.forced and any(is_input):
            detail = f"side 1 has no such layer after its {other}; with it, the models agree again"
            return replace(finding, reason="lone_layer", detail=detail, confirmed=self._line_up.is_guided)
        return None

    def _of_a_dump(self, finding: Finding, tensor_pair: TensorPair, values: str) -> Finding:
        """A later pair shows that the two are meant as one. Without that, they may only be alike."""
        detail = f"the dump's {tensor_pair.other.layer} has {values}"
        is_last = all(place <= tensor_pair.place for place, _ in self._match.pairs())
        if tensor_pair.before:
            earlier = listed(tensor_pair.before)
            detail += f"; the fault is here or before, in {earlier}, of which the dump has nothing"
        else:
            detail = f"on the same input, {detail}"
        confirmed = finding.confirmed and (not is_last or tensor_pair.place in self._line_up.ends.values())
        return replace(finding, reason="dump", detail=detail, confirmed=confirmed)

    def _has_paired_inputs(self, tensor_pair: TensorPair) -> bool:
        inputs = [e for e in self._match.recording.role("input") if e.slot.call_key == tensor_pair.other.key]
        return self._line_up.is_guided and all(self._match.partner_of(e.slot) is not None for e in inputs)

    def _with_reason(self, finding: Finding, tensor_pair: TensorPair) -> Finding:
        if traits.is_export(self._passes[1].info) and not traits.is_export(self._passes[0].info):
            return self._from_an_export(finding, tensor_pair)
        if tensor_pair.call.quantisation and tensor_pair.other.quantisation:
            return replace(
                finding, reason="other_weights", detail=f"{finding.detail}: both are quantised, but not alike"
            )
        if tensor_pair.call.type != tensor_pair.other.type:
            return finding
        mine, theirs = tensor_pair.call.arguments, tensor_pair.other.arguments
        if changes := [
            f"{n} is {mine[n]} on side 0 and {theirs[n]} on side 1"
            for n in mine
            if theirs.get(n, mine[n]) != mine[n]
        ]:
            return replace(finding, detail=f"{finding.detail}: {'; '.join(changes[:3])}")
        state = (
            self._pair.sides[0].state_of(tensor_pair.call),
            self._pair.sides[1].state_of(tensor_pair.other),
        )
        if len(state[0]) == len(state[1]) and (
            other := [a.path for a, b in zip(*state) if differs_beyond_a_cast(self._pair, a.tensor, b.tensor)]
        ):
            return replace(
                finding, reason="other_weights", detail=f"{finding.detail}: its {listed(other)} differs"
            )
        return finding

    def _from_an_export(self, finding: Finding, tensor_pair: TensorPair) -> Finding:
        """Its nodes ran one by one, unoptimised. The format's own reference says whether they ran right."""
        done, finding = self._passes[1], replace(finding, side=1)
        made, truth = self._pair.sides[1].entries.get(tensor_pair.entry.slot), None
        if done.runner and made and made.tensor.ref:
            with suppress(ReplayError):
                truth = NoiseFloor(done, tensor_pair.other.key, False).truth.get(tensor_pair.entry.slot)
        if truth and made and measure(truth, self._store.get(made.tensor)).gap > tensor_pair.error.gap / 4:
            detail = f"{finding.detail}, and others than {traits.EXPORT_REFERENCE} of that node"
            return replace(finding, reason="kernel", stage=traits.EXPORT_KERNEL, detail=detail)
        blame = "the export is at fault" if truth else f"the export, or {traits.EXPORT_KERNEL}, is at fault"
        return replace(
            finding,
            reason="export",
            stage="the export",
            detail=f"{finding.detail}, with no optimisation: {blame}",
        )
