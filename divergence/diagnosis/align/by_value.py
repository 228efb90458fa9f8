"""Pairs the tensors of two models, and finds the places where their values part for good.

Tensors that have the same values are pairs. One that differs may only be another way to the same result, as
before a folded batch norm. It is a *cut* only if, given the first model's values there, the second one comes
back into line.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

from divergence.diagnosis.index import listed
from divergence.diagnosis.pair import Pair
from divergence.errors import DivergenceError
from divergence.numerics import sketch, thresholds
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import Limit
from divergence.sides.base import Pass
from divergence.sides.matching import Pairing, is_boundary
from divergence.terms import Slot
from divergence.trace import traits
from divergence.trace.schema import Call, Entry, Recording, Store

_MOST_WRAPPERS = 5
MOST_CUTS, _MOST_TRIALS = 128, 24  # each trial is a pass of the second model
_ALIKE = 0.7  # unrelated tensors are about 1.4 apart


def first_holder(recording: Recording, place: int) -> int:
    alias_of = recording.entries[place].alias_of
    return place if alias_of is None else alias_of


def source_of(recording: Recording) -> Recording:
    """What it takes to run its forward pass again."""
    return Recording(entries=recording.role("batch", "draw"), structure=recording.structure)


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

    def pairs(self) -> Iterator[tuple[int, Entry]]:
        return ((entry.partner, entry) for entry in self.recording.entries if entry.partner is not None)

    def found(self) -> set[int]:
        """The first model's tensors that the second one came to by itself."""
        return {place for place, entry in self.pairs() if entry.slot not in self.forced}

    def partner_of(self, slot: Slot) -> int | None:
        place = next((n for n, entry in enumerate(self.recording.entries) if entry.slot == slot), None)
        return None if place is None else self.recording.entries[first_holder(self.recording, place)].partner


class LineUp:
    """The second side `is_guided` if it can follow the first. Otherwise only one cut shows."""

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
        self.dtype = coarsest([done.noise_dtype for done in passes]) or "float32"
        self.reach = {place: self._reach_of(self.leader.entries[place]) for place in self._sketches}
        self.names = _without_prefix(self.leader.calls, self._other.calls)
        self.own_names = {theirs: mine for mine, theirs in self.names.items()}
        self.ends = {b.slot: self.place(a.slot) for a, b in paired_outputs(self.leader, self._other)}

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
        least = 2 * Limit.nominal(coarsest([self.dtype, entry.tensor.dtype])).rel
        reach = max(least, entry.control.rel if entry.control else 0.0)
        return min(reach if self.is_guided else thresholds.CONTROL_MARGIN * reach, thresholds.GROSS)

    def run(self, forced: Mapping[Slot, int | None], keeps: bool = False) -> Match:
        if not self.is_guided:
            return self._from_free_passes(forced)
        runner = self._passes[1].runner
        assert runner is not None
        pairing = Pairing(self.leader.entries, self._sketches, self.reach, forced, keeps)
        return Match(runner.match(source_of(self._other), pairing), forced)

    def _from_free_passes(self, forced: Mapping[Slot, int | None]) -> Match:
        entries = [replace(entry, partner=None, own_error=None) for entry in self._other.entries]
        for entry in entries:
            if entry.slot in forced:
                entry.partner, entry.alias_of = forced[entry.slot], None
            elif is_boundary(entry) and entry.alias_of is None:
                gaps = {place: self._estimate(place, entry) for place in self._sketches}
                entry.partner = min(
                    (p for p in gaps if gaps[p] <= self.reach[p]), key=gaps.__getitem__, default=None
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

    def with_cuts(self, match: Match) -> Match:
        """Add cuts until the outputs agree, or no more can be found."""
        given = match.forced
        for _ in range(MOST_CUTS if self.is_guided else 1):
            if not self.open_ends(match) or (better := self._next_cut(match)) is None:
                break
            match = better
        for slot in [slot for slot in match.forced if slot not in given] if self.is_guided else ():
            fewer = replace(match, forced={s: place for s, place in match.forced.items() if s != slot})
            trial = self._trial(fewer, {}) if len(match.forced) - len(given) > 1 else None
            if trial and len(self.open_ends(trial)) <= len(self.open_ends(match)):
                match = trial  # a later cut has made that one needless
        return match

    def _next_cut(self, match: Match) -> Match | None:
        """Two branches may both differ, so a pair by name that does no harm is held while more are tried."""
        held: dict[Slot, int | None] = {}
        for slot, place, is_by_name in islice(self._candidates(match), _MOST_TRIALS):
            self._progress("Looking for where the models part")
            if (trial := self._trial(match, {**held, slot: place})) is None:
                continue
            if not self.is_guided or self._has_gained(match, trial):
                for needless in list(held):
                    fewer = {s: p for s, p in trial.forced.items() if s != needless}
                    if (without := self._trial(match, fewer)) and self._has_gained(match, without):
                        trial = without
                return trial
            held.update({slot: place} if is_by_name else {})
        slot = self.open_ends(match)[0]
        return None if slot in match.forced else self.run({**match.forced, slot: self.ends[slot]})

    def _trial(self, match: Match, more: Mapping[Slot, int | None]) -> Match | None:
        """With more pairs. None if the second model cannot take those values, or loses a pair by them."""
        try:
            trial = self.run({**match.forced, **more})
        except DivergenceError:
            return None
        lost = match.found() - trial.found() - {*more.values(), *map(match.partner_of, more)}
        return None if lost and self.is_guided else trial

    def _has_gained(self, match: Match, trial: Match) -> bool:
        given = [place for slot, place in trial.forced.items() if slot not in match.forced]
        new = (p for p in trial.found() - match.found() if not any(self._is_same(g, p) for g in given))
        return next(new, None) is not None or len(self.open_ends(trial)) < len(self.open_ends(match))

    def _candidates(self, match: Match) -> Iterator[tuple[Slot, int, bool]]:
        """For each tensor of the first model with no partner: those that may be it, and whether by name."""
        entries = match.recording.entries
        reached = {self.leader.entries[place].tensor.checksum for place, _ in match.pairs()}
        lone = [p for p in self._sketches if self.leader.entries[p].tensor.checksum not in reached]
        free = [e for e in entries if is_boundary(e) and e.alias_of is None and e.partner is None]
        by_slot = {e.slot: e for e in entries if is_boundary(e)}
        names: dict[int, list[Slot]] = {}
        for place, entry in enumerate(self.leader.entries):
            if entry.layer and (layer := self.names.get(entry.layer)):
                names.setdefault(first_holder(self.leader, place), []).append(
                    entry.slot._replace(layer=layer)
                )
        # What follows the last pair on both sides may be a pair however little alike it is.
        last = max(((p, n) for n, e in enumerate(entries) if (p := e.partner) is not None), default=(-1, -1))
        following = [e for e in entries[last[1] + 1 :] if is_boundary(e) and e.alias_of is None]
        for entry in following[:1] if self.is_guided and last[0] >= 0 else ():
            is_alike = entry.tensor.shape == self.leader.entries[last[0]].tensor.shape
            if entry.role == "input" and is_alike and entry.slot not in match.forced:
                yield entry.slot, last[0], False  # only the second model may have changed it
        for place in lone:
            shape = self.leader.entries[place].tensor.shape
            if not self.is_guided and place < last[0]:
                continue  # with no trial to tell, only what follows the last pair is taken to have parted
            named = [by_slot[slot] for slot in names.get(place, []) if slot in by_slot][:1]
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
            for slot in dict.fromkeys(slots):
                if slot not in match.forced:
                    yield slot, place, any(slot == entry.slot for entry in named)
