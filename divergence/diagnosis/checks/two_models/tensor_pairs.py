"""Judges each pair of two models' tensors: do both get there from the earlier pairs by the same function?"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from divergence.diagnosis.align.by_value import LineUp, Match
from divergence.diagnosis.checks.noise_floor import NoiseFloor
from divergence.diagnosis.explain.lookalike import describe_weights
from divergence.diagnosis.index import Index, listed
from divergence.diagnosis.pair import Pair, same
from divergence.errors import ReplayError
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit
from divergence.numerics.measure import IDENTICAL, Difference, measure
from divergence.numerics.pattern import pattern
from divergence.sides.base import Pass
from divergence.sides.matching import is_boundary
from divergence.spec import Variant
from divergence.terms import CallKey
from divergence.trace import traits
from divergence.trace.result import Cost, Finding, Ranked
from divergence.trace.schema import ON_QUANTISED_TENSORS, Call, Entry, Quantisation, Store, Stored

_MOST_DOUBTS = 8  # each takes a pass of the second model


@dataclass
class Cut:
    """A pair. `call` made the first model's tensor, at `place`, and `other` the second's."""

    place: int
    entry: Entry
    call: Call
    other: Call
    error: Difference
    limit: Limit
    is_rounding: bool
    is_drawn: bool = False  # it differs behind random draws, which the two models may use in other ways
    dtype: str | None = None  # whose rounding it may show

    @property
    def is_quantised(self) -> bool:
        return bool(self.other.quantisation and not self.call.quantisation and not self.error.identical)

    @property
    def has_own_error(self) -> bool:
        """Code that is only handed quantised tensors shows the rounding of the layer before it."""
        is_handed = self.other.quantisation == ON_QUANTISED_TENSORS and self.is_within_its_bits
        return not (self.is_rounding or self.is_drawn or is_handed)

    @property
    def is_static(self) -> bool:
        return self.other.quantisation is not None and self.other.quantisation.scheme.startswith("static")

    @property
    def is_within_its_bits(self) -> bool:
        return self.is_quantised and self.error.gap <= self.limit.rel


def _only_hidden(dropped: Cut, others: list[Cut]) -> bool:
    """Whether the next pair is in TF32, whose limit would admit this one's error as it is."""
    following = min(
        (cut for cut in others if cut.place > dropped.place), key=lambda cut: cut.place, default=None
    )
    tf32 = Limit.nominal("tf32").rel
    return following is not None and following.dtype == "tf32" != dropped.dtype and dropped.error.rel < tf32


def differs_beyond_a_cast(pair: Pair, a: Stored, b: Stored) -> bool:
    """For two models' weights, of which there are only hashes and sketches."""
    if a.dtype == b.dtype or not (narrow := format_of(coarsest([a.dtype, b.dtype]))):
        return not same(a, b)
    difference = pair.between(a, b)
    return difference is None or difference.gap > 2 * narrow.unit


class TensorPairCheck:
    def __init__(
        self, line_up: LineUp, passes: list[Pass], store: Store, reweighted: dict[str, list[Entry]]
    ) -> None:
        self._line_up, self._passes, self._store, self._reweighted = line_up, passes, store, reweighted
        self._leader = line_up.leader
        self._pair = Pair(self._leader, passes[1].recording, store)
        self._limits: dict[int, Limit] = {}
        self._match: Match | None = None
        self.not_replayed: set[int] = set()  # the places whose limit is only the control's

    def without_false_pairs(self, match: Match) -> Match:
        """A tensor may be near another by chance, as before a slight adapter. Such a pair does harm."""
        for _ in range(_MOST_DOUBTS if self._line_up.is_guided else 0):
            faults = [cut for cut in self.judge(match) if not (cut.is_rounding or cut.is_quantised)]
            if not (doubted := [cut for cut in faults if cut.entry.slot not in match.forced]):
                break
            trial = self._line_up.run({**match.forced, doubted[0].entry.slot: None})
            judged = self.judge(trial)
            left = [cut for cut in judged if not (cut.is_rounding or cut.is_quantised)]
            is_better = len(left) < len(faults) and not self._line_up.open_ends(trial)
            is_better &= not _only_hidden(doubted[0], judged)
            match = (
                trial
                if is_better
                else replace(match, forced={**match.forced, doubted[0].entry.slot: doubted[0].place})
            )
        return match

    def judge(self, match: Match) -> list[Cut]:
        self._match = match
        return [self._cut(match, place, entry) for place, entry in match.pairs() if entry.owner >= 0]

    def _cut(self, match: Match, place: int, entry: Entry) -> Cut:
        theirs, error = self._leader.entries[place], entry.own_error or IDENTICAL
        call, other = self._leader.calls[max(theirs.owner, 0)], match.recording.calls[entry.owner]
        if entry.role == "input" and any(p == place and e is not entry for p, e in match.pairs()):
            call = self._leader.calls[max(call.parent, 0)]  # the second model does more between two layers
        if other.quantisation and not call.quantisation and not error.identical:
            # A fused layer makes the last one's result, and has the first one's name.
            if name := self._line_up.own_names.get(other.layer):
                call = self._pair.sides[0].calls.get(CallKey(name, other.call), call)
            return Cut(place, entry, call, other, error, self._bit_width(place, other.quantisation), False)
        dtypes = [
            *self._dtypes_since_last_pair(match, place, entry),
            call.inner,
            other.inner,
            entry.tensor.dtype,
            theirs.tensor.dtype,
        ]
        dtype = coarsest(dtypes) or "float32"
        limit = Limit.nominal(dtype if format_of(entry.tensor.dtype) else None)
        if self._line_up.is_guided and not limit.admits(error):
            limit |= self._floor(place, call, error, dtype)
        if not (self._line_up.is_guided or entry.slot in match.forced):
            # The error has built up, and the tensors were paired only if it is within the control's reach.
            limit = Limit(
                max(limit.rel, thresholds.SKETCH_ERROR * self._line_up.reach[place]),
                math.inf,
                math.inf,
                math.inf,
            )
        is_rounding = limit.admits(error)
        is_drawn = not is_rounding and self._line_up.has_unshared_draws(self._after_last_pair(place), place)
        return Cut(place, entry, call, other, error, limit, is_rounding, is_drawn, dtype)

    def _dtypes_since_last_pair(self, match: Match, place: int, entry: Entry) -> list[str | None]:
        """Each side's arithmetic in the calls that made this pair from the one before."""
        if not any(done.info.has_tf32 for done in self._passes):
            return [done.info.dtype for done in self._passes]
        entries = match.recording.entries
        own = next(n for n, each in enumerate(entries) if each is entry)
        start = next(
            (
                n + 1
                for n in reversed(range(own))
                if entries[n].partner is not None and entries[n].is_own_work
            ),
            0,
        )
        stretches = (
            (self._leader, self._leader.entries[self._after_last_pair(place) : place + 1]),
            (match.recording, entries[start : own + 1]),
        )
        return [
            traits.noise_dtype(done.info, (recording.calls[e.owner] for e in made if e.is_own_work))
            for done, (recording, made) in zip(self._passes, stretches)
        ]

    def _whole(self, call: Call) -> Pass:
        """The first side, with a call's descendants counting as its own code."""
        index = self._pair.sides[0]
        inside, waiting = set[CallKey](), [call]
        while waiting:
            children = index.children.get(waiting.pop().key, [])
            inside, waiting = inside | {child.key for child in children}, waiting + children
        return replace(self._passes[0], absorbed=frozenset(inside))

    def _floor(self, place: int, call: Call, error: Difference, dtype: str) -> Limit:
        """What rounding does in the first model's layer. Failing that, in all that leads up to it."""
        entry = self._leader.entries[place]
        if place not in self._limits and self._passes[0].runner:
            done = (
                self._whole(call) if entry.slot.call_key == call.key and call.parent >= 0 else self._passes[0]
            )
            with suppress(ReplayError):
                floor = NoiseFloor(done, call.key, False)
                limits = floor.limits(
                    {entry.slot: error}, {entry.slot: dtype}, traits.has_an_inner_kink([call])
                )
                if limit := limits.get(entry.slot):
                    is_exact = not format_of(entry.tensor.dtype) and limit == Limit.nominal(dtype)
                    self._limits[place] = Limit() if is_exact else limit
        if place not in self._limits and not entry.check:
            self.not_replayed.add(place)
        stored = entry.check.limit if entry.check else entry.control or Limit()
        known = self._limits.get(place, stored)
        # Layers before it that have no counterpart add their own rounding, which only the control has seen.
        return known | entry.control * 0.25 if entry.control and self._unpaired_before(place) else known

    def _after_last_pair(self, place: int) -> int:
        assert self._match is not None
        return max((other for other, _ in self._match.pairs() if other < place), default=-1) + 1

    def _unpaired_before(self, place: int) -> list[Entry]:
        """What the first model's other layers have made since the last pair."""
        entries, start = self._leader.entries, self._after_last_pair(place)
        between = (e for e in entries[start:place] if is_boundary(e) and e.is_own_work and e.role == "output")
        return [entry for entry in between if entry.owner != entries[place].owner]

    def _bit_width(self, place: int, bits: Quantisation) -> Limit:
        """A few times what rounding the first model's layers since the last pair to that many bits does."""
        if place not in self._limits:
            entry = self._leader.entries[place]
            errors = []
            for made in (*self._unpaired_before(place), entry):
                gain = (
                    entry.control.rel / made.control.rel
                    if entry.control and made.control and made.control.rel
                    else 1.0
                )
                errors.append(self._rounded_to(made, bits) * max(gain, 1.0))
            if bits.scheme.startswith("static") and entry.tensor.ref:  # its result lies on a grid too
                values = self._store.get(entry.tensor).values().astype(float)
                span = max(values.max(), 0) - min(values.min(), 0)
                errors.append(span / 2**7 / (math.sqrt((values**2).mean()) or 1.0))
            self._limits[place] = Limit(thresholds.BIT_WIDTH_MARGIN * math.hypot(*errors) + 1e-3)
        return self._limits[place]

    def _rounded_to(self, entry: Entry, bits: Quantisation) -> float:
        """The error of one result when its layer's weights and inputs have so many bits."""
        if entry.owner < 0:
            return 0.0
        if not (self._passes[0].runner and entry.tensor.ref):
            return math.inf
        call, variant = self._leader.calls[entry.owner], Variant(bits=(bits.weight_bits, bits.input_bits))
        done = self._whole(call) if entry.role == "output" and call.parent >= 0 else self._passes[0]
        try:
            rounded = done.replay(call.key, False, variant)
        except ReplayError:
            return math.inf
        return (
            measure(self._store.get(entry.tensor), rounded[entry.slot]).gap if entry.slot in rounded else 0.0
        )

    def findings(self, cuts: list[Cut], ranked: list[Ranked]) -> list[Finding]:
        found: dict[CallKey, Finding] = {}
        is_clipped = False  # a static scale that is too small spoils what the next layer is handed, too
        for cut in cuts:
            inherits = is_clipped and cut.is_static
            is_clipped = cut.is_static and not cut.is_within_its_bits
            is_explained = cut.is_rounding or cut.is_drawn or cut.is_within_its_bits or inherits
            if not (is_explained or cut.call.key in found or self._reads_other_weights(cut)):
                found[cut.call.key] = self._finding(cut)
        effects = {each.layer: each.effect for each in ranked}
        return [*self._weight_findings(effects), *found.values()]

    def _reads_other_weights(self, cut: Cut) -> bool:
        names = {f"{e.layer}.{e.path}".lstrip(".") for entries in self._reweighted.values() for e in entries}
        return bool(names.intersection(cut.call.uses))

    def _weight_findings(self, effects: dict[str, float | None]) -> list[Finding]:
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

    def _finding(self, cut: Cut) -> Finding:
        theirs, index = self._leader.entries[cut.place], self._pair.sides[0]
        finding = Pair(self._leader, self._leader, self._store).finding(
            cut.call,
            "forward",
            "other_function",
            theirs.slot,
            difference=cut.error,
            limit=cut.limit,
            order=cut.place,
        )
        finding.counterpart, finding.confirmed = _described(cut.other), self._line_up.is_guided
        if theirs.tensor.ref and cut.entry.tensor.ref and theirs.tensor.shape == cut.entry.tensor.shape:
            a, b = self._store.get(theirs.tensor), self._store.get(cut.entry.tensor)
            finding.difference = measure(a, b, ulp=True)
            finding.pattern = None if cut.is_quantised else pattern(a, b, finding.difference, cut.limit)
        if (bits := cut.other.quantisation) and cut.is_quantised:
            detail = f"its error is more than {bits.format} explains; look at its scales and calibration"
            return replace(finding, reason="wrong_scales", side=1, detail=detail, confirmed=False)
        given = "on the same inputs" if self._has_paired_inputs(cut) else "though what came before agrees"
        finding.detail = f"side 1's {finding.counterpart} gives other values {given}"
        if before := [entry.layer for entry in self._unpaired_before(cut.place)]:
            finding.detail += (
                f"; the fault may lie before, in {listed(before)}, for which side 1 has no counterpart"
            )
        return self._with_reason(finding, cut, index)

    def _has_paired_inputs(self, cut: Cut) -> bool:
        assert self._match is not None
        inputs = [e for e in self._match.recording.role("input") if e.slot.call_key == cut.other.key]
        return self._line_up.is_guided and all(self._match.partner_of(e.slot) is not None for e in inputs)

    def _with_reason(self, finding: Finding, cut: Cut, index: Index) -> Finding:
        if traits.is_export(self._passes[1].info) and not traits.is_export(self._passes[0].info):
            return self._from_an_export(finding, cut)
        if cut.call.quantisation and cut.other.quantisation:
            return replace(
                finding, reason="other_weights", detail=f"{finding.detail}: both are quantised, but not alike"
            )
        if cut.call.type != cut.other.type:
            return finding
        mine, theirs = cut.call.arguments, cut.other.arguments
        if changes := [
            f"{n} is {mine[n]} on side 0 and {theirs[n]} on side 1"
            for n in mine
            if theirs.get(n, mine[n]) != mine[n]
        ]:
            return replace(finding, detail=f"{finding.detail}: {'; '.join(changes[:3])}")
        state = index.state_of(cut.call), self._pair.sides[1].state_of(cut.other)
        if len(state[0]) == len(state[1]) and (
            other := [a.path for a, b in zip(*state) if differs_beyond_a_cast(self._pair, a.tensor, b.tensor)]
        ):
            return replace(
                finding, reason="other_weights", detail=f"{finding.detail}: its {listed(other)} differs"
            )
        return finding

    def _from_an_export(self, finding: Finding, cut: Cut) -> Finding:
        """Its nodes ran one by one, unoptimised. The format's own reference says whether they ran right."""
        done, finding = self._passes[1], replace(finding, side=1)
        made, truth = self._pair.sides[1].entries.get(cut.entry.slot), None
        if done.runner and made and made.tensor.ref:
            with suppress(ReplayError):
                truth = NoiseFloor(done, cut.other.key, False).truth.get(cut.entry.slot)
        if truth and made and measure(truth, self._store.get(made.tensor)).gap > cut.error.gap / 4:
            detail = f"{finding.detail}, and others than {traits.EXPORT_REFERENCE} of that node"
            return replace(finding, reason="kernel", stage=traits.EXPORT_KERNEL, detail=detail)
        blame = "the export is at fault" if truth else f"the export, or {traits.EXPORT_KERNEL}, is at fault"
        return replace(
            finding,
            reason="export",
            stage="the export",
            detail=f"{finding.detail}, with no optimisation: {blame}",
        )


def _described(call: Call) -> str:
    return f"{call.layer or 'own code'} ({call.type})"
