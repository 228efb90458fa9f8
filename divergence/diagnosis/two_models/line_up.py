"""Pairs the tensors of two models, and finds the places where their values part for good.

Tensors that have the same values are pairs. One that differs may only be another way to the same result, as
before a folded batch norm. It is a *cut* only if, given the first model's values there, the second one comes
back into line.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from divergence.diagnosis.index import listed
from divergence.diagnosis.pair import Pair
from divergence.errors import DivergenceError
from divergence.numerics import sketch
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import Limit
from divergence.sides.base import Pass
from divergence.sides.matching import Pairing, is_boundary
from divergence.terms import Slot
from divergence.trace.schema import Entry, Recording, Store

MOST_CUTS, _MOST_TRIALS = 16, 24  # each trial is a pass of the second model
_ALIKE = 0.7  # unrelated tensors are about 1.4 apart


def first_holder(recording: Recording, place: int) -> int:
    alias_of = recording.entries[place].alias_of
    return place if alias_of is None else alias_of


def paired_outputs(a: Recording, b: Recording) -> list[tuple[Entry, Entry]]:
    """By name where both have it. The rest go in order, among those of one size."""
    mine, theirs = ({entry.path: entry for entry in side.outputs()} for side in (a, b))
    pairs = [(mine.pop(path), theirs.pop(path)) for path in list(mine) if path in theirs]
    for entry in mine.values():
        fitting = (path for path, other in theirs.items() if other.tensor.size == entry.tensor.size)
        if (path := next(fitting, None)) is not None:
            pairs.append((entry, theirs.pop(path)))
    if not pairs and mine and theirs:
        return [(next(iter(mine.values())), next(iter(theirs.values())))]
    return pairs


@dataclass(frozen=True)
class Match:
    """One pass of the second model, whose entries know their partners in the first."""

    recording: Recording
    forced: Mapping[Slot, int | None]

    def pairs(self) -> Iterator[tuple[int, Entry]]:
        return ((entry.partner, entry) for entry in self.recording.entries if entry.partner is not None)

    def found(self) -> set[int]:
        """The first model's tensors that the second one came to by itself."""
        return {place for place, entry in self.pairs() if entry.slot not in self.forced}

    def partner_of(self, slot: Slot) -> int | None:
        place = next((n for n, entry in enumerate(self.recording.entries) if entry.slot == slot), None)
        return None if place is None else self.recording.entries[first_holder(self.recording, place)].partner


class LineUp:
    """If the second side can follow the first, `is_guided`. Otherwise both ran free, and only one cut shows."""

    def __init__(self, passes: list[Pass], store: Store, progress: Callable[[str], None]) -> None:
        self._passes, self._store, self._progress = passes, store, progress
        self.leader, self._other = passes[0].recording, passes[1].recording
        self.is_guided = passes[1].runner is not None and passes[0].can_lead
        self._pair = Pair(self.leader, self._other, store)
        self._places = self._pair.sides[0].places
        self._sketches = {
            place: entry.tensor.sketch or sketch.sketch(store.get(entry.tensor))
            for place, entry in enumerate(self.leader.entries)
            if is_boundary(entry) and entry.alias_of is None and (entry.tensor.ref or entry.tensor.sketch)
        }
        self.dtype = coarsest([done.info.noise_dtype for done in passes]) or "float32"
        self._reach = {place: self._reach_of(self.leader.entries[place]) for place in self._sketches}
        self.ends = {b.slot: self.place(a.slot) for a, b in paired_outputs(self.leader, self._other)}

    def place(self, slot: Slot) -> int:
        """Of the entry that first held one of the first model's tensors."""
        return first_holder(self.leader, self._places[slot])

    def _reach_of(self, entry: Entry) -> float:
        least = 2 * Limit.nominal(coarsest([self.dtype, entry.tensor.dtype])).rel
        reach = max(least, entry.control.rel if entry.control else 0.0)
        return min(reach if self.is_guided else 4 * reach, 0.25)

    def run(self, forced: Mapping[Slot, int | None], keeps: bool = False) -> Match:
        if not self.is_guided:
            return self._from_free_passes(forced)
        runner = self._passes[1].runner
        assert runner is not None
        return Match(runner.match(self.leader, Pairing(self._sketches, self._reach, forced, keeps)), forced)

    def _from_free_passes(self, forced: Mapping[Slot, int | None]) -> Match:
        entries = [replace(entry, partner=None, own_error=None) for entry in self._other.entries]
        for entry in entries:
            if entry.slot in forced:
                entry.partner, entry.alias_of = forced[entry.slot], None
            elif is_boundary(entry) and entry.alias_of is None:
                gaps = {place: self._estimate(place, entry) for place in self._sketches}
                entry.partner = min(
                    (p for p in gaps if gaps[p] <= self._reach[p]), key=gaps.__getitem__, default=None
                )
            if entry.partner is not None:
                theirs = self.leader.entries[entry.partner].tensor
                entry.own_error = (
                    self._pair.between(theirs, entry.tensor) if theirs.shape == entry.tensor.shape else None
                )
        return Match(replace(self._other, entries=entries), forced)

    def _estimate(self, place: int, entry: Entry) -> float:
        theirs, mine = self.leader.entries[place].tensor, entry.tensor
        if theirs.size != mine.size or not (mine.ref or mine.sketch):
            return math.inf
        if mine.sketch is None:
            mine = entry.tensor = replace(mine, sketch=sketch.sketch(self._store.get(mine)))
        return sketch.estimate(
            sketch.unpack(theirs.dtype, self._sketches[place]), self._pair.sketch(mine)
        ).gap

    def open_ends(self, match: Match) -> list[Slot]:
        """The second model's outputs that have not come to the first's."""
        return [slot for slot, place in self.ends.items() if not self._is_same(match.partner_of(slot), place)]

    def _is_same(self, partner: int | None, place: int) -> bool:
        """A tensor and its reshaped copy are one."""
        entries = self.leader.entries
        return partner is not None and entries[partner].tensor.checksum == entries[place].tensor.checksum

    def asked_for(self, words: tuple[str, ...]) -> dict[Slot, int | None]:
        """`--pair FIRST=SECOND` pairs the outputs of two layers. With no FIRST, the second's have no partner."""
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

    def with_cuts(self, match: Match) -> Match:
        """Add cuts until the outputs agree, or no more can be found."""
        for _ in range(MOST_CUTS if self.is_guided else 1):
            if not self.open_ends(match) or (better := self._next_cut(match)) is None:
                break
            match = better
        return match

    def _next_cut(self, match: Match) -> Match | None:
        before = match.found()
        for number, (slot, place) in enumerate(self._candidates(match)):
            if number >= _MOST_TRIALS:
                break
            self._progress("Looking for where the models part")
            try:
                trial = self.run({**match.forced, slot: place})
            except DivergenceError:
                continue  # its code cannot take those values, so the two are no pair
            gained = {p for p in trial.found() - before if not self._is_same(p, place)}
            closes_an_end = len(self.open_ends(trial)) < len(self.open_ends(match))
            if not self.is_guided or ((gained or closes_an_end) and not before - trial.found() - {place}):
                return trial
        slot = self.open_ends(match)[0]
        return None if slot in match.forced else self.run({**match.forced, slot: self.ends[slot]})

    def _candidates(self, match: Match) -> Iterator[tuple[Slot, int]]:
        """For each tensor of the first model that has no partner, in order: those that may be meant for it."""
        entries = match.recording.entries
        reached = {self.leader.entries[place].tensor.checksum for place, _ in match.pairs()}
        lone = [p for p in self._sketches if self.leader.entries[p].tensor.checksum not in reached]
        free = [e for e in entries if is_boundary(e) and e.alias_of is None and e.partner is None]
        by_slot = {e.slot: e for e in entries if is_boundary(e)}
        names: dict[int, list[Slot]] = {}
        for place, entry in enumerate(self.leader.entries):
            names.setdefault(first_holder(self.leader, place), []).append(entry.slot)
        # What follows the last pair on both sides may be a pair however little alike it is.
        last = max(((p, n) for n, e in enumerate(entries) if (p := e.partner) is not None), default=(-1, -1))
        following = [e for e in entries[last[1] + 1 :] if is_boundary(e) and e.alias_of is None]
        for place in lone:
            shape = self.leader.entries[place].tensor.shape
            if not self.is_guided and place < last[0]:
                continue  # with no trial to tell, only what follows the last pair is taken to have parted
            named = [by_slot[slot] for slot in names[place] if slot in by_slot and slot.layer][:1]
            gaps = {number: self._estimate(place, entry) for number, entry in enumerate(free)}
            alike = [
                free[number] for number in sorted(gaps, key=gaps.__getitem__)[:1] if gaps[number] < _ALIKE
            ]
            after = (
                [e for e in following if e.tensor.shape == shape][:2]
                if place > last[0] and self.is_guided
                else []
            )
            slots = (e.slot for e in (*named, *alike, *after) if e.tensor.size == math.prod(shape))
            yield from ((slot, place) for slot in dict.fromkeys(slots) if slot not in match.forced)
