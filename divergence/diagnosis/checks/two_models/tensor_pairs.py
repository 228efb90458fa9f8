"""Judges each pair of two models' tensors: do both get there from the earlier pairs by the same function?"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace

from divergence.diagnosis.align.by_value import LineUp, Match
from divergence.diagnosis.align.stretches import stretches
from divergence.diagnosis.checks.noise_floor import NoiseFloor
from divergence.diagnosis.pair import Pair, same
from divergence.errors import ReplayError
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit
from divergence.numerics.measure import IDENTICAL, Difference, measure
from divergence.sides.base import Pass
from divergence.sides.matching import is_boundary
from divergence.spec import Variant
from divergence.terms import CallKey
from divergence.trace import traits
from divergence.trace.schema import ON_QUANTISED_TENSORS, Call, Entry, Quantisation, Store, Stored

_MOST_DOUBTS = 8  # each takes a pass of the second model


@dataclass
class TensorPair:
    """One tensor of each model. `call` made the first's, at `place`, and `other` the second's."""

    place: int
    entry: Entry
    call: Call
    other: Call
    error: Difference
    limit: Limit
    is_rounding: bool
    is_drawn: bool = False  # it differs behind random draws, which the two models may use in other ways
    dtype: str | None = None  # whose rounding it may show
    before: list[str] = field(
        default_factory=list
    )  # the first model's layers with no partner that lead to it
    is_extra: bool = False  # the second model had come to that tensor already, and has changed it since

    @property
    def is_quantised(self) -> bool:
        return bool(self.other.quantisation and not self.call.quantisation and not self.error.identical)

    @property
    def has_own_error(self) -> bool:
        """Code that is only handed quantised tensors shows the rounding of the layer before it."""
        is_handed = self.other.quantisation == ON_QUANTISED_TENSORS and self.is_within_its_bits
        return not (self.is_rounding or self.is_drawn or is_handed)

    @property
    def is_fault(self) -> bool:
        return not (self.is_rounding or self.is_quantised)

    @property
    def is_static(self) -> bool:
        return self.other.quantisation is not None and self.other.quantisation.scheme.startswith("static")

    @property
    def is_within_its_bits(self) -> bool:
        return self.is_quantised and self.error.gap <= self.limit.rel


def _only_hidden(dropped: TensorPair, others: list[TensorPair]) -> bool:
    """Whether the next pair is in TF32, whose limit would admit this one's error as it is."""
    following = min(
        (tensor_pair for tensor_pair in others if tensor_pair.place > dropped.place),
        key=lambda tensor_pair: tensor_pair.place,
        default=None,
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
    def __init__(self, line_up: LineUp, passes: list[Pass], store: Store) -> None:
        self._line_up, self._passes, self._store = line_up, passes, store
        self._leader = line_up.leader
        self._pair = Pair(self._leader, passes[1].recording, store)
        self._limits: dict[int, Limit] = {}
        self._stretches: dict[int, list[int]] = {}
        self.not_replayed: set[int] = set()  # the places whose limit is only the control's

    def without_false_pairs(self, match: Match) -> Match:
        """A tensor may be near another by chance, as before a slight adapter. Such a pair does harm."""
        for _ in range(_MOST_DOUBTS if self._line_up.is_guided else 0):
            faults = [tensor_pair for tensor_pair in self.judge(match) if tensor_pair.is_fault]
            if not (
                doubted := [
                    tensor_pair for tensor_pair in faults if tensor_pair.entry.slot not in match.forced
                ]
            ):
                break
            trial = self._line_up.run({**match.forced, doubted[0].entry.slot: None})
            judged = self.judge(trial)
            left = [tensor_pair for tensor_pair in judged if tensor_pair.is_fault]
            is_better = len(left) < len(faults) and not self._line_up.open_ends(trial)
            is_better &= not _only_hidden(doubted[0], judged)
            match = (
                trial
                if is_better
                else replace(match, forced={**match.forced, doubted[0].entry.slot: doubted[0].place})
            )
        return match

    def judge(self, match: Match) -> list[TensorPair]:
        self._stretches = stretches(self._pair.sides[0], {place for place, _ in match.pairs()})
        tensor_pairs, since = [], []  # the second model's calls since its last pair
        for entry in match.recording.entries:
            if entry.is_own_work:
                since.append(match.recording.calls[entry.owner])
            if entry.partner is not None and entry.owner >= 0:
                tensor_pairs.append(
                    self._judged_pair(
                        match, entry.partner, entry, since or [match.recording.calls[entry.owner]]
                    )
                )
                since = []
        return tensor_pairs

    def _judged_pair(self, match: Match, place: int, entry: Entry, since: list[Call]) -> TensorPair:
        theirs, error = self._leader.entries[place], entry.own_error or IDENTICAL
        call, other = self._leader.calls[max(theirs.owner, 0)], match.recording.calls[entry.owner]
        if entry.slot in match.forced and not other.quantisation:  # it may follow a quantised node
            other = next(filter(traits.is_quantised_export, reversed(since)), other)
        if other.quantisation and not call.quantisation and not error.identical:
            # A fused layer makes the last one's result, and has the first one's name.
            node = (other.quantisation.layer or "").lstrip("/")
            names = (
                CallKey(name, other.call) for name in (node, self._line_up.own_names.get(other.layer)) if name
            )
            call = next(filter(None, map(self._pair.sides[0].calls.get, names)), call)
            before = [entry.layer for entry in self._unpaired_before(place) if entry.layer != call.layer]
            limit = self._bit_width(place, other.quantisation)
            return TensorPair(place, entry, call, other, error, limit, False, before=before)
        twins = (e for p, e in match.pairs() if p == place and e is not entry)
        is_extra = entry.slot in match.forced and any(e.tensor.shape == entry.tensor.shape for e in twins)
        if is_extra:
            call = self._leader.calls[max(call.parent, 0)]
        dtypes = [
            *self._dtypes_since_last_pair(place, since),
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
                max(limit.rel, thresholds.SKETCH_ERROR * self._line_up.reach.get(place, 0.0)),
                math.inf,
                math.inf,
                math.inf,
            )
        is_rounding = limit.admits(error)
        start = min(self._stretches[place], default=self._leader.calls[max(theirs.owner, 0)].start)
        is_drawn = not is_rounding and self._line_up.has_unshared_draws(self._after_last_pair(start), place)
        before = [entry.layer for entry in self._unpaired_before(place)] if not is_extra else []
        return TensorPair(
            place, entry, call, other, error, limit, is_rounding, is_drawn, dtype, before, is_extra
        )

    def _dtypes_since_last_pair(self, place: int, since: list[Call]) -> list[str | None]:
        """Each side's arithmetic in the calls since the pairs before. A dump has its own for each tensor."""
        leader = self._leader
        mine = [leader.calls[leader.entries[n].owner] for n in (*self._stretches[place], place)]
        both = zip(self._passes, (mine, since))
        return [traits.noise_dtype(done.info, calls) for done, calls in both if not traits.is_dump(done.info)]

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
        if not (entry.control and self._unpaired_before(place)):
            return known
        finer = min(Limit.nominal(dtype).rel / Limit.nominal(self._line_up.dtype).rel, 1.0)
        return known | entry.control * (0.25 * finer)

    def _after_last_pair(self, place: int) -> int:
        return max((other for other in self._stretches if other < place), default=-1) + 1

    def _unpaired_before(self, place: int) -> list[Entry]:
        """What the first model's other layers have made on the way from the earlier pairs."""
        entries = self._leader.entries
        between = (entries[n] for n in self._stretches[place] if is_boundary(entries[n]))
        return [e for e in between if e.role == "output" and e.owner != entries[place].owner]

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
