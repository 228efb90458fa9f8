"""Makes two whole recordings of what two sides' ranks recorded of one call, one tensor at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_

from divergence.diagnosis.index import Index
from divergence.diagnosis.ranks import merging, rows
from divergence.diagnosis.ranks.calls import ByRank
from divergence.diagnosis.ranks.editing import without
from divergence.diagnosis.ranks.level import Level
from divergence.diagnosis.ranks.matching import WEIGHT_ROLES, Match, Pieces, Rows, closest, plainest
from divergence.diagnosis.ranks.readings import Piece, Sketches
from divergence.numerics import sketch
from divergence.numerics.formats import format_of
from divergence.sides.placed import WHOLE, is_of_a_weight, spans_all_ranks
from divergence.terms import CallKey, Slot
from divergence.trace.schema import Call, Entry, Grid, Recording, Stored

UNKNOWN_LAYOUT = "the ranks' pieces make no whole that the other side has"
_ON_SOME_RANKS = "only some ranks have it"
_OTHER_ORDER = "the ranks hold its elements in another order"
_OWN_STATISTIC = "each rank computes its own from its rows"
_NOT_REDUCED_YET = "no optimizer took them, so the script may have gone on to reduce them"


@dataclass
class Joined:
    originals: list[Index]  # each side's first rank, with nothing left out
    dropped_calls: set[CallKey]  # those that only some ranks made
    recordings: list[Recording] = field(default_factory=list)
    matches: dict[Slot, Match] = field(default_factory=dict)  # in the order in which they came about
    jumps: list[Slot] = field(default_factory=list)  # far further apart than anything before them
    unread: dict[Slot, str] = field(default_factory=dict)  # left out of both, with the reason
    is_estimate: bool = False  # some tensors count as equal since their sketches are

    def shares_rows(self, side: int) -> bool:
        """Whether that side's ranks each have a part of the batch."""
        batch = (match for slot, match in self.matches.items() if slot.role == "batch")
        return any(match.readings[side].how.guess.data.kind == "shard" for match in batch)


def uses_batch_statistics(call: Call) -> bool:
    return call.training and call.type.startswith("BatchNorm")


class Joiner:
    """For one call. `level` follows how far apart the sides are."""

    def __init__(self, sides: Sequence[ByRank], sketches: Sketches, level: Level) -> None:
        self._sides, self._sketches, self._level = sides, sketches, level
        self._slots = [{rank: recording.slots() for rank, recording in side.items()} for side in sides]
        self._stored: dict[tuple[object, ...], list[Stored]] = {}
        self._weights: dict[Slot, Match | None] = {}

    def join(self, place: int | None, obstacle: str | None) -> Joined:
        """With a `place`, only the ranks that have that share of the batch, but for their weights."""
        groups = [self._group(side, place) for side in self._sides]
        firsts = [side[min(group)] for side, group in zip(self._sides, groups)]
        joined = Joined([Index(first) for first in firsts], self._calls_of_some_ranks(groups))
        held = [
            dict.fromkeys(s for r in group for s in slots[r]) for slots, group in zip(self._slots, groups)
        ]
        pieces, left_out = dict[Slot, Pieces](), set[Slot]()
        for slot in {**held[1], **held[0]}:
            a, b = (self._pieces(side, slot, groups[side]) for side in (0, 1))
            if place and slot.role in ("param_grad", "update"):  # they are judged with the first place
                left_out.add(slot)
            elif obstacle and slot.role not in WEIGHT_ROLES:
                joined.unread[slot] = obstacle
            elif a and b:
                pieces[slot] = a, b
            elif (slot in held[0] and not a) or (slot in held[1] and not b):
                joined.unread[slot] = _ON_SOME_RANKS
            elif slot.role == "grad" and is_of_a_weight(slot):  # a sharded weight has only the step's
                left_out.add(slot)
        sharing = rows.sharing(pieces, self._sketches) if pieces and not obstacle else (Rows(), Rows())
        tensors: dict[Slot, list[Stored]] = {}
        for slot in sorted(pieces, key=lambda slot: slot.role not in ("state", "batch")):
            if match := self._match(slot, pieces[slot], sharing, joined):
                tensors[slot] = self._tensors(slot, match, joined)
        computed = self._computed(groups, sharing)
        for side, (first, group) in enumerate(zip(firsts, groups)):
            whole = without(first, joined.unread.keys() | left_out, joined.dropped_calls)
            whole.entries = [
                self._entry(side, entry, group, tensors[entry.slot][side]) if entry.slot in tensors else entry
                for entry in whole.entries
            ]
            whole.computed = {name: both[side] for name, both in computed.items()}
            merging.add_facts_of_calls(whole, [self._sides[side][rank] for rank in group])
            joined.recordings.append(whole)
        merging.settle_facts_of_the_batch(joined.recordings, self._sides, groups)
        return joined

    @staticmethod
    def _group(side: ByRank, place: int | None) -> dict[int, Grid]:
        grids = {rank: recording.grid or Grid() for rank, recording in side.items()}
        if place is None:
            return grids
        return {r: replace(g, data_size=1, data_place=0) for r, g in grids.items() if g.data_place == place}

    def _calls_of_some_ranks(self, groups: list[dict[int, Grid]]) -> set[CallKey]:
        found: set[CallKey] = set()
        for side, group in zip(self._sides, groups):
            made = [{call.key for call in side[rank].calls} for rank in group]
            found |= set.union(*made) - set.intersection(*made)
        return found

    def _pieces(self, side: int, slot: Slot, group: dict[int, Grid]) -> list[Piece]:
        """Empty unless every rank that should have one does."""
        slots, every = self._slots[side], self._group(self._sides[side], None)
        first = slots[min(group)].get(slot)
        if slot.role in WEIGHT_ROLES or (first and spans_all_ranks(first.tensor, every[min(group)])):
            group = every
        if not all(slot in slots[rank] for rank in group):
            return []
        return [Piece(rank, grid, slots[rank][slot].tensor) for rank, grid in group.items()]

    def _match(self, slot: Slot, pieces: Pieces, sharing: Sequence[Rows], joined: Joined) -> Match | None:
        """None for a tensor that cannot be read."""
        if slot.role in WEIGHT_ROLES:
            if slot not in self._weights:
                self._weights[slot] = closest(slot, pieces, sharing, self._sketches)
            match = self._weights[slot]
        else:
            match = closest(slot, pieces, sharing, self._sketches)
        if match is None and (slot.role in ("state", "batch", "target") or max(map(len, pieces)) == 1):
            match = plainest(slot, pieces, self._sketches)
        if match is None:
            joined.unread[slot] = UNKNOWN_LAYOUT
            return None
        is_jump = self._level.is_jump(match.difference.gap)
        if reason := is_jump and self._why_it_says_nothing(slot, match, joined):
            joined.unread[slot] = reason
            return None
        self._level.note(slot, match.difference)
        joined.matches[slot] = match
        joined.jumps += [slot] if is_jump else []
        return match

    def _why_it_says_nothing(self, slot: Slot, match: Match, joined: Joined) -> str | None:
        """For a tensor that is far apart under every reading, a reason why healthy ranks could hold that."""
        if slot.role == "param_grad":
            for side, reading in zip(self._sides, match.readings):
                if len(reading.copies) > 1 and not all(r.gradients_are_final for r in side.values()):
                    return _NOT_REDUCED_YET
        if is_of_a_weight(slot) or slot.role in ("batch", "target", "draw"):
            return None
        for side, reading in enumerate(match.readings):
            guess = reading.how.guess.data
            has_no_rows = guess.kind != "shard" and (len(reading.copies) > 1 or guess != WHOLE)
            if has_no_rows and joined.shares_rows(side):
                return _OWN_STATISTIC
        difference, call = match.difference, joined.originals[1].calls.get(slot.call_key)
        is_guessed = any(split.kind == "shard" for reading in match.readings for split in reading.how.guess)
        has_same_norm = math.isclose(difference.scale, difference.other_scale, rel_tol=self._level.of_norms)
        is_normalised = call is not None and uses_batch_statistics(call)  # that fixes the norm too
        return _OTHER_ORDER if is_guessed and has_same_norm and not is_normalised else None

    def _tensors(self, slot: Slot, match: Match, joined: Joined) -> list[Stored]:
        key = tuple((copy.how, *(piece.tensor for piece in copy.pieces)) for copy in match.copies)
        if key not in self._stored:  # one tensor may cross many boundaries
            self._stored[key] = [copy.stored() for copy in match.copies]
        a, b = self._stored[key]
        is_exact = slot.role in ("state", "batch", "target", "draw") or not format_of(a.dtype)
        is_blurred = any(len(copy.pieces) > 1 and not copy.has_values for copy in match.copies)
        is_close = a.dtype == b.dtype and match.difference.gap <= sketch.resolution(a.dtype)
        if is_exact and is_blurred and is_close and a.checksum != b.checksum:
            joined.is_estimate = True
            return [a, a]
        return [a, b]

    def _entry(self, side: int, entry: Entry, group: Collection[int], tensor: Stored) -> Entry:
        """With the worst of the ranks' float64 checks, and the widest of their controls."""
        ranks = self._slots[side] if entry.role in WEIGHT_ROLES else group
        own = [self._slots[side][rank][entry.slot] for rank in ranks]
        checks, controls = [e.check for e in own if e.check], [e.control for e in own if e.control]
        worst = max(checks, key=lambda check: check.limit.load(check.error), default=None)
        return replace(entry, tensor=tensor, check=worst, control=reduce(or_, controls) if controls else None)

    def _computed(self, groups: list[dict[int, Grid]], sharing: Sequence[Rows]) -> dict[str, list[Stored]]:
        """What the scripts made of the outputs, where every rank made it and it has rows."""
        found = {}
        every = [[side[rank].computed for rank in group] for side, group in zip(self._sides, groups)]
        for name in (name for name in every[1][0] if all(name in each for side in every for each in side)):
            a, b = (
                [Piece(rank, grid, each[name]) for (rank, grid), each in zip(group.items(), side)]
                for group, side in zip(groups, every)
            )
            match = closest(Slot("", 0, "output", name), (a, b), sharing, self._sketches)
            if match and all(
                own[0].grid.data_size == 1 or reading.how.guess.data.kind == "shard"
                for own, reading in zip((a, b), match.readings)
            ):
                found[name] = [copy.stored() for copy in match.copies]
        return found
