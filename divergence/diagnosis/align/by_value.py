"""Pairs the tensors of two models that have the same values, in whatever layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from divergence.diagnosis.index import listed
from divergence.diagnosis.pair import Pair, same
from divergence.errors import DivergenceError
from divergence.numerics import layouts, sketch, thresholds
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import Limit
from divergence.numerics.padding import Padding
from divergence.sides.base import Pass
from divergence.sides.matching import Pairing, can_be_told_by_values, candidates, is_boundary
from divergence.terms import Slot
from divergence.trace import traits
from divergence.trace.schema import Call, Entry, Recording, Store, Stored

_MOST_WRAPPERS = 5
ALIKE = 0.7  # unrelated tensors are about 1.4 apart


def first_holder(recording: Recording, place: int) -> int:
    alias_of = recording.entries[place].alias_of
    return place if alias_of is None else alias_of


def source_of(recording: Recording) -> Recording:
    """What it takes to run its forward pass again."""
    return Recording(entries=recording.role("batch", "draw"), structure=recording.structure)


def run_with(
    done: Pass, given: Mapping[Slot, Stored | None], padding: Padding | None, keeps: bool = False
) -> Recording:
    """A model's forward pass, with its tensors at these slots measured against others and replaced by them.

    With `keeps`, what it made there is stored, also where it is given None.
    """
    assert done.runner is not None
    entries = [Entry(*slot, tensor) for slot, tensor in given.items() if tensor]
    forced = dict.fromkeys(given) | {entry.slot: place for place, entry in enumerate(entries)}
    return done.runner.match(
        source_of(done.recording), Pairing(entries, forced=forced, keeps=keeps, padding=padding)
    )


def rounding_reach(entry: Entry, dtype: str) -> float:
    """How far the rounding of all that leads up to a tensor may take it."""
    least = 2 * Limit.nominal(coarsest([dtype, entry.tensor.dtype])).rel
    return max(least, entry.control.rel if entry.control else 0.0)


def in_the_shape_of(first: Stored, second: Stored, store: Store) -> Stored:
    """The second tensor in the first one's shape, and in whichever order of its axes is nearest to that."""
    if second.shape == first.shape or second.size != first.size or not (first.ref and second.ref):
        return second
    values = store.get(second)
    layout = layouts.closest(values, store.get(first), layouts.between(second.shape, first.shape))
    return store.put(layouts.arranged(values, first.shape, layout), "output")


def as_its_partner(entry: Entry, partner: Entry, tensor: Stored, store: Store) -> Stored:
    """A tensor that is laid out like `entry`, such as its gradient, in the layout of the entry's partner."""
    shape = partner.tensor.shape
    if (tensor.shape == shape and not entry.layout) or tensor.size != partner.tensor.size or not tensor.ref:
        return tensor
    layout = entry.layout and entry.layout.reversed()
    return store.put(layouts.arranged(store.get(tensor), shape, layout), "output")


def _without_prefix(mine: list[Call], theirs: list[Call]) -> dict[str, str]:
    """The second model's names for the first's layers. Either model may sit inside a wrapper."""
    names, own = {call.layer for call in theirs}, {call.layer for call in mine}
    best = {name: name for name in own & names}
    for outer in (call.layer for call in mine[1:_MOST_WRAPPERS]):
        inside = {n: n.removeprefix(f"{outer}.") for n in own if n.startswith(f"{outer}.")}
        best = max(best, {a: b for a, b in inside.items() if b in names}, key=len)
    for outer in (call.layer for call in theirs[1:_MOST_WRAPPERS]):
        best = max(best, {n: f"{outer}.{n}" for n in own if f"{outer}.{n}" in names}, key=len)
    return best


def paired_outputs(a: Recording, b: Recording) -> list[tuple[Entry, Entry]]:
    """By name where both have it. The rest go in order, among those of one size."""
    mine, theirs = ({entry.path: entry for entry in side.outputs()} for side in (a, b))
    pairs = [(mine.pop(path), theirs.pop(path)) for path in list(mine) if path in theirs]
    if pairs:  # a cache of another class holds other things
        mine, theirs = (
            {path: e for path, e in side.items() if not e.slot.is_carried} for side in (mine, theirs)
        )
    for name, entry in list(mine.items()):
        fitting = (path for path, other in theirs.items() if other.tensor.size == entry.tensor.size)
        if (path := next(fitting, None)) is not None:
            pairs.append((mine.pop(name), theirs.pop(path)))
    left = list(zip(mine.values(), theirs.values()))  # in other shapes
    return pairs + left if len(mine) == len(theirs) else pairs or left[:1]


@dataclass(frozen=True)
class Match:
    """One pass of the second model, whose entries know their partners in the first."""

    recording: Recording
    forced: Mapping[Slot, int | None]
    # Where it was the first model that was guided: what that made of the second's values, by its places.
    guided: Mapping[int, Stored] = field(default_factory=dict)

    def pairs(self) -> Iterator[tuple[int, Entry]]:
        return ((entry.partner, entry) for entry in self.recording.entries if entry.partner is not None)

    def found(self) -> set[int]:
        """The first model's tensors that the second one came to by itself."""
        return {place for place, entry in self.pairs() if entry.slot not in self.forced}

    def holder_of(self, slot: Slot) -> Entry | None:
        """The entry that first held the tensor at this slot. That one knows the partner."""
        return self.recording.first_of(self._slots[slot]) if slot in self._slots else None

    def partner_of(self, slot: Slot) -> int | None:
        holder = self.holder_of(slot)
        return holder.partner if holder else None

    @cached_property
    def _slots(self) -> dict[Slot, Entry]:
        return self.recording.slots()


class LineUp:
    """The second side `is_guided` if it can follow the first. Otherwise only one cut shows."""

    def __init__(self, passes: list[Pass], store: Store, step: int = 0) -> None:
        self._passes, self._store, self._step = passes, store, step
        self.leader, self._other = passes[0].recording, passes[1].recording
        can_follow = passes[1].runner is not None or traits.is_dump(passes[1].info)
        self.is_guided = can_follow and passes[0].can_lead
        self._pair = Pair(self.leader, self._other, store)
        self._places = self._pair.sides[0].places
        self._padding = self.leader.padding
        self.candidates = candidates(self.leader.entries, store, self._padding)
        self.dtype = coarsest([done.noise_dtype for done in passes]) or "float32"
        self.reach = {place: self._reach_of(self.leader.entries[place]) for place in self.candidates}
        self.names = _without_prefix(self.leader.calls, self._other.calls)
        self.own_names = {theirs: mine for mine, theirs in self.names.items()}
        self.ends = {b.slot: self.place(a.slot) for a, b in paired_outputs(self.leader, self._other)}
        own = self._pair.sides[1].entries
        self._expected = {self._other.first_of(own[slot]).slot: place for slot, place in self.ends.items()}

    def place(self, slot: Slot) -> int:
        """Of the entry that first held one of the first model's tensors."""
        return first_holder(self.leader, self._places[slot])

    def has_unshared_draws(self, start: int, stop: int) -> bool:
        """Whether the first model draws between two of its entries, in a way that the second may not."""
        mine, theirs = (
            [(e.slot, e.tensor.shape) for e in side.role("draw")] for side in (self.leader, self._other)
        )
        return mine != theirs and any(entry.role == "draw" for entry in self.leader.entries[start:stop])

    def _reach_of(self, entry: Entry) -> float:
        reach = rounding_reach(entry, self.dtype)
        return min(reach if self.is_guided else thresholds.CONTROL_MARGIN * reach, thresholds.GROSS)

    def run(self, forced: Mapping[Slot, int | None], keeps: bool = False) -> Match:
        if not self.is_guided:
            return self._from_free_passes(forced)
        runner = self._passes[1].runner
        assert runner is not None
        pairing = Pairing(
            self.leader.entries,
            self.candidates,
            self.reach,
            forced,
            keeps,
            self._expected,
            self._padding,
            self._step,
        )
        return Match(runner.match(source_of(self._other), pairing), forced)

    def _from_free_passes(self, forced: Mapping[Slot, int | None]) -> Match:
        entries = [replace(entry, partner=None, own_error=None) for entry in self._other.entries]
        for entry in entries:
            if entry.slot in forced:
                entry.partner, entry.alias_of = forced[entry.slot], None
            elif (
                not can_be_told_by_values(entry.tensor)
                and (place := self._expected.get(entry.slot)) is not None
            ):
                entry.partner = place if same(self.leader.entries[place].tensor, entry.tensor) else None
            elif is_boundary(entry) and entry.alias_of is None and can_be_told_by_values(entry.tensor):
                gaps = {place: self.estimate(place, entry) for place in self.candidates}
                entry.partner = min(
                    (p for p in gaps if gaps[p] <= self.reach[p]), key=gaps.__getitem__, default=None
                )
            if entry.partner is not None:
                theirs = self.leader.entries[entry.partner].tensor
                entry.own_error = (
                    self._pair.between(theirs, entry.tensor, padding=self._padding)
                    if theirs.shape == entry.tensor.shape
                    else None
                )
        return Match(replace(self._other, entries=entries), forced)

    def estimate(self, place: int, entry: Entry) -> float:
        """How far one of the second model's tensors is from one of the first's, by their sketches."""
        theirs, mine = self.leader.entries[place].tensor, entry.tensor
        if theirs.size != mine.size or not (mine.ref or mine.sketch):
            return math.inf
        if mine.sketch is None:
            values = self._padding.filled(self._store.get(mine)) if self._padding else self._store.get(mine)
            mine = entry.tensor = replace(mine, sketch=sketch.sketch(values))
        own = (self._padding and mine.unpadded) or mine.sketch
        sketches = (
            sketch.unpack(theirs.dtype, self.candidates[place].sketch),
            sketch.unpack(mine.dtype, own or ""),
        )
        return sketch.estimate(*sketches).gap

    def open_ends(self, match: Match) -> list[Slot]:
        """The second model's outputs that have not come to the first's."""
        return [slot for slot, place in self.ends.items() if not self.is_same(match.partner_of(slot), place)]

    def is_same(self, partner: int | None, place: int) -> bool:
        """A tensor and its reshaped copy are one."""
        entries = self.leader.entries
        return partner is not None and entries[partner].tensor.checksum == entries[place].tensor.checksum

    def quantised_by_name(self) -> dict[Slot, int | None]:
        """In a quantised model, values do not tell partners from faults, so names must.

        A tensor's last name is that of the last layer that was fused into its maker.
        """
        quantised = [call for call in self._other.calls if call.quantisation]
        if not self.is_guided or not quantised or any(map(traits.is_quantised_export, quantised)):
            return {}
        entries, forced = self._other.entries, dict[Slot, int | None]()
        for place, entry in enumerate(entries):
            first = entries[first_holder(self._other, place)]
            slot = entry.slot._replace(layer=self.own_names.get(entry.layer, ""))
            if first.owner >= 0 and is_boundary(entry) and slot.layer and slot in self._places:
                is_alike = self.leader.entries[self._places[slot]].tensor.shape == entry.tensor.shape
                forced.update({first.slot: self.place(slot)} if is_alike else {})
        return forced

    def asked_for(self, words: tuple[str, ...]) -> dict[Slot, int | None]:
        """`--pair FIRST=SECOND` pairs two layers' outputs. With no FIRST, the second's have no partner."""
        forced: dict[Slot, int | None] = {}
        for word in words:
            first, equals, second = word.partition("=")
            if not equals or not second:
                raise DivergenceError(f"--pair {word} is not FIRST=SECOND. Name a layer of each model.")
            theirs = self._outputs_of(self._other, second, word)
            mine = self._outputs_of(self.leader, first, word) if first else []
            forced.update(dict.fromkeys(theirs))
            forced.update({slot: self.place(own) for own, slot in zip(mine, theirs)})
        return forced

    @staticmethod
    def _outputs_of(recording: Recording, layer: str, word: str) -> list[Slot]:
        if not (slots := [e.slot for e in recording.role("output") if e.layer == layer and is_boundary(e)]):
            some = listed([call.layer for call in recording.calls[1:]], 8)
            raise DivergenceError(
                f"--pair {word}: no layer {layer!r} gave an output. That model has: {some}."
            )
        return slots
