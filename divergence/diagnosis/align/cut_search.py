"""Finds the places where the values of two models part for good.

A tensor that differs may only be another way to the same result, as before a folded batch norm. It is a *cut*
only if, given the first model's values there, the second one comes back into line. Each trial is a pass.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from divergence.diagnosis.align.by_value import ALIKE, LineUp, Match, first_holder
from divergence.diagnosis.align.steps import grouped
from divergence.errors import DivergenceError
from divergence.sides.matching import can_be_told_by_values, is_boundary
from divergence.terms import Slot
from divergence.trace.schema import Entry, Recording

MOST_CUTS, _MOST_TRIALS = 128, 24
_REPEATED = 3  # after so many cuts in layers of one kind, all the others of that kind are tried at once
Forced = Mapping[Slot, int | None]


class _Guess(NamedTuple):
    slot: Slot  # the second model's
    place: int  # the first model's
    is_by_name: bool = False


def _kind(recording: Recording, entry: Entry) -> Hashable:
    """The same for a tensor and its like in the model's other blocks."""
    return re.sub(r"\d+", "", entry.layer), entry.role, entry.path, recording.calls[entry.owner].type


def _first_holders(entries: list[Entry]) -> list[Entry]:
    return [e for e in entries if is_boundary(e) and e.alias_of is None and can_be_told_by_values(e.tensor)]


class CutSearch:
    def __init__(self, line_up: LineUp, progress: Callable[[str], None]) -> None:
        self._line_up, self._leader, self._progress = line_up, line_up.leader, progress
        self._repeated: set[Hashable] = set()

    def run(self, match: Match) -> Match:
        """Add cuts until the outputs agree, or no more can be found."""
        line_up, given = self._line_up, match.forced
        for _ in range(MOST_CUTS if line_up.is_guided else 1):
            if not line_up.open_ends(match) or (better := self._next_cut(match)) is None:
                break
            match = self._in_every_block(better, given)
        for slots in self._cuts_by_kind(match, given).values() if line_up.is_guided else ():
            for group in [slots] if len(slots) > _REPEATED else [[slot] for slot in slots]:
                fewer = {slot: place for slot, place in match.forced.items() if slot not in group}
                trial = self._trial(replace(match, forced=fewer), {}) if len(fewer) > len(given) else None
                if trial and len(line_up.open_ends(trial)) <= len(line_up.open_ends(match)):
                    match = trial  # a later cut has made those needless
        return match

    def _cuts_by_kind(self, match: Match, given: Forced) -> dict[tuple[Hashable, Hashable], list[Slot]]:
        cuts = [(place, e) for place, e in match.pairs() if e.slot in match.forced and e.slot not in given]
        kinds = grouped(
            cuts,
            lambda cut: (_kind(self._leader, self._leader.entries[cut[0]]), _kind(match.recording, cut[1])),
        )
        return {kind: [entry.slot for _, entry in group] for kind, group in kinds.items()}

    def _in_every_block(self, match: Match, given: Forced) -> Match:
        """A port often has one fault in each of its blocks. Trying all at once takes only one pass."""
        leader, line_up = self._leader, self._line_up
        for kinds, slots in self._cuts_by_kind(match, given).items():
            if len(slots) < _REPEATED or kinds in self._repeated or not line_up.open_ends(match):
                continue
            self._repeated.add(kinds)
            theirs = grouped(_first_holders(match.recording.entries), lambda e: _kind(match.recording, e))
            mine = grouped(line_up.candidates, lambda place: _kind(leader, leader.entries[place]))
            places, entries = mine.get(kinds[0], []), theirs.get(kinds[1], [])
            guessed = {entry.slot: place for entry, place in zip(entries, places)}
            if len(places) != len(entries) or any(guessed.get(slot) != match.forced[slot] for slot in slots):
                continue
            more = {slot: place for slot, place in guessed.items() if match.partner_of(slot) is None}
            if (trial := self._trial(match, more)) and self._has_gained(match, trial):
                sound = {
                    entry.slot
                    for place, entry in trial.pairs()
                    if entry.slot in more and entry.own_error and entry.own_error.gap <= line_up.reach[place]
                }
                return replace(
                    trial, forced={s: place for s, place in trial.forced.items() if s not in sound}
                )
        return match

    def _next_cut(self, match: Match) -> Match | None:
        """Two branches may both differ, so a pair by name that does no harm is held while more are tried."""
        held: dict[Slot, int | None] = {}
        guesses = (guess for guess in self._guesses(match) if guess.slot not in match.forced)
        for slot, place, is_by_name in islice(guesses, _MOST_TRIALS):
            self._progress("Looking for where the models part")
            if (trial := self._trial(match, {**held, slot: place})) is None:
                continue
            if not self._line_up.is_guided or self._has_gained(match, trial):
                for needless in list(held):
                    fewer = {s: p for s, p in trial.forced.items() if s != needless}
                    if (without := self._trial(match, fewer)) and self._has_gained(match, without):
                        trial = without
                return trial
            held.update({slot: place} if is_by_name else {})
        slot = self._line_up.open_ends(match)[0]
        if slot in match.forced:
            return None
        return self._line_up.run({**match.forced, slot: self._line_up.ends[slot]})

    def _trial(self, match: Match, more: Forced) -> Match | None:
        """With more pairs. None if the second model cannot take those values, or loses a pair by them."""
        try:
            trial = self._line_up.run({**match.forced, **more})
        except DivergenceError:
            return None
        lost = match.found() - trial.found() - {*more.values(), *map(match.partner_of, more)}
        return None if lost and self._line_up.is_guided else trial

    def _has_gained(self, match: Match, trial: Match) -> bool:
        line_up = self._line_up
        given = [place for slot, place in trial.forced.items() if slot not in match.forced]
        new = (p for p in trial.found() - match.found() if not any(line_up.is_same(g, p) for g in given))
        return next(new, None) is not None or len(line_up.open_ends(trial)) < len(line_up.open_ends(match))

    def _guesses(self, match: Match) -> Iterator[_Guess]:
        """What follows the last pair on both sides may be a pair however little alike it is."""
        entries, line_up = match.recording.entries, self._line_up
        pairs = ((entry.partner, n) for n, entry in enumerate(entries) if entry.partner is not None)
        last, own = max(pairs, default=(-1, -1))
        following = _first_holders(entries[own + 1 :]) if line_up.is_guided else []
        if line_up.is_guided and last >= 0:
            yield from self._in_the_wrong_order(match)
            # Only the second model may have changed the tensor.
            yield from (
                _Guess(e.slot, last) for e in following[:2] if e.tensor.shape == entries[own].tensor.shape
            )
        reached = {self._leader.entries[place].tensor.checksum for place, _ in match.pairs()}
        lone = [p for p in line_up.candidates if self._leader.entries[p].tensor.checksum not in reached]
        if not line_up.is_guided:  # with no trial to tell, what follows the last sound weights has parted
            made = ((place, self._leader.entries[place]) for place, _ in match.pairs())
            weighted = (
                p for p, e in made if e.role == "output" and e.owner > 0 and self._leader.calls[e.owner].uses
            )
            last = max(weighted, default=-1)
            lone = [place for place in lone if place > last]
        next_ones = [place for place in lone if place > last >= 0][:2]
        named, free = self._by_name(match), [e for e in _first_holders(entries) if e.partner is None]
        for place in lone:
            tensor = self._leader.entries[place].tensor
            gaps = [line_up.estimate(place, entry) for entry in free]
            alike = [free[gaps.index(min(gaps))]] if gaps and min(gaps) < ALIKE else []
            after = [e for e in following if place > last and sorted(tensor.shape) == sorted(e.tensor.shape)][
                :2
            ]
            fitting = (e for e in (*named.get(place, [])[:1], *alike, *after) if e.tensor.size == tensor.size)
            for slot in dict.fromkeys(entry.slot for entry in fitting):
                yield _Guess(slot, place, any(slot == entry.slot for entry in named.get(place, [])[:1]))
            if (
                line_up.is_guided
                and place in next_ones
                and tensor.shape == self._leader.entries[last].tensor.shape
            ):
                yield _Guess(entries[own].slot, place)  # only the first model may have changed it

    def _in_the_wrong_order(self, match: Match) -> Iterator[_Guess]:
        """The latest tensor that is paired through another layout, if the first model has its shape too."""
        for place, entry in [(place, entry) for place, entry in match.pairs() if entry.layout][-1:]:
            for twin in self._line_up.candidates:
                has_shape = self._leader.entries[twin].tensor.shape == entry.tensor.shape
                if has_shape and twin != place and self._line_up.is_same(twin, place):
                    yield _Guess(entry.slot, twin)

    def _by_name(self, match: Match) -> dict[int, list[Entry]]:
        """For the first model's tensors, the second's that have one of their names."""
        theirs = {entry.slot: entry for entry in match.recording.entries if is_boundary(entry)}
        found: dict[int, list[Entry]] = {}
        for place, entry in enumerate(self._leader.entries):
            layer = entry.layer and self._line_up.names.get(entry.layer)
            if layer and (other := theirs.get(entry.slot._replace(layer=layer))):
                found.setdefault(first_holder(self._leader, place), []).append(other)
        return found
