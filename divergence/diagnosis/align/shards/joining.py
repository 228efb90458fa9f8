"""Makes two whole recordings of what two sides' ranks recorded of one call, one tensor at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from divergence.diagnosis.align.shards import merging, rows, unread
from divergence.diagnosis.align.shards.editing import without
from divergence.diagnosis.align.shards.group import Group
from divergence.diagnosis.align.shards.level import RoundingLevel
from divergence.diagnosis.align.shards.matching import (
    WEIGHT_ROLES,
    Pieces,
    RowAssignment,
    ShardMatch,
    closest,
    mismatched,
)
from divergence.diagnosis.align.shards.readings import Sketches
from divergence.diagnosis.index import Index
from divergence.numerics import sketch
from divergence.numerics.formats import format_of
from divergence.sides.placed import is_of_a_weight
from divergence.terms import CallKey, Slot
from divergence.trace.schema import Recording, Stored

_GIVEN = ("state", "batch", "target", "draw")


@dataclass
class Joined:
    groups: Sequence[Group]
    originals: list[Index]  # each side's first rank, with nothing left out
    dropped_calls: set[CallKey]  # those that only some ranks made
    obstacle: str | None  # why only the weights, their gradients and their updates can be compared
    recordings: list[Recording] = field(default_factory=list)
    matches: dict[Slot, ShardMatch] = field(default_factory=dict)  # in the order in which they came about
    tensors: dict[Slot, list[Stored]] = field(default_factory=dict)  # each side's whole
    # Far further apart than rounding has taken the sides. True if their operands are not.
    jumps: dict[Slot, bool] = field(default_factory=dict)
    unread: dict[Slot, str] = field(default_factory=dict)  # left out of both sides, with the reason
    reordered: dict[Slot, ShardMatch] = field(default_factory=dict)  # the unread that have the right elements
    shares_rows: list[bool] = field(default_factory=lambda: [False, False])  # each rank has its own rows


class Joiner:
    """For one call. `level` follows how far apart the sides are."""

    def __init__(self, sketches: Sketches, level: RoundingLevel) -> None:
        self._sketches, self._level = sketches, level
        self._stored: dict[tuple[object, ...], list[Stored]] = {}
        self._first: Joined | None = None
        self.is_estimate = False  # some tensors count as equal since their sketches are

    def join(self, groups: Sequence[Group], obstacle: str | None) -> Joined:
        """The weights are those of all ranks. Their gradients and updates go with the first group alone."""
        dropped = groups[0].calls_of_only_some() | groups[1].calls_of_only_some()
        joined = Joined(groups, [Index(group.first) for group in groups], dropped, obstacle)
        pieces, lone_gradients = self._pieces(joined)
        sharing = (
            rows.sharing(pieces, self._sketches)
            if pieces and not obstacle
            else (RowAssignment(), RowAssignment())
        )
        for slot in sorted(pieces, key=lambda slot: slot.role not in ("state", "batch")):
            if joined.obstacle and slot.role not in WEIGHT_ROLES:
                joined.unread[slot] = joined.obstacle
            else:
                self._read(slot, pieces[slot], sharing, joined)
        _read_as_their_totals(lone_gradients, joined)
        left_out = joined.unread.keys() | (lone_gradients - joined.tensors.keys())
        joined.recordings = [self._whole(side, joined, left_out) for side in (0, 1)]
        merging.add_other_facts(joined.recordings, groups, joined.originals, sharing, self._sketches)
        self._first = self._first or joined
        return joined

    def _pieces(self, joined: Joined) -> tuple[dict[Slot, Pieces], set[Slot]]:
        """Those of the tensors that both sides have, and the gradients that are not read by themselves."""
        pieces, lone_gradients = dict[Slot, Pieces](), set[Slot]()
        slots = [
            slot for group in joined.groups[::-1] for slot in group.entries if slot.role not in WEIGHT_ROLES
        ]
        if self._first is None:
            every = (slot for group in joined.groups[::-1] for slot in group.whole.entries)
            slots += [slot for slot in every if slot.role in WEIGHT_ROLES]
        else:
            joined.tensors = {
                slot: both for slot, both in self._first.tensors.items() if slot.role == "state"
            }
            joined.unread = {slot: why for slot, why in self._first.unread.items() if slot.role == "state"}
        for slot in dict.fromkeys(slots):
            groups = [group.whole if slot.role in WEIGHT_ROLES else group for group in joined.groups]
            a, b = (group.pieces(slot) for group in groups)
            if slot.role == "grad" and is_of_a_weight(slot) and not (a and b and _is_checked(slot, groups)):
                lone_gradients.add(slot)  # the step's gradient says as much
            elif a and b:
                pieces[slot] = a, b
            elif any(slot in group.entries and not own for group, own in zip(groups, (a, b))):
                joined.unread[slot] = unread.ON_SOME_RANKS
            elif slot.role == "grad" and len(a or b) > 1:
                lone_gradients.add(slot)
        return pieces, lone_gradients

    def _read(self, slot: Slot, pieces: Pieces, sharing: Sequence[RowAssignment], joined: Joined) -> None:
        match = closest(slot, pieces, sharing, self._sketches)
        if match and any(slot in group.whole.reduced_later for group in joined.groups):
            match = closest(slot, pieces, sharing, self._sketches, as_terms=True) or match
        if match is None and (slot.role in _GIVEN or max(map(len, pieces)) == 1):
            match = mismatched(slot, pieces, self._sketches)
        is_jump = match is not None and self._level.is_jump(match.difference.gap)
        reason: str | None = unread.NO_WHOLE
        inherits = _inherits_a_jump(slot, joined)
        if match is not None and inherits:
            reason = None
        elif match is not None:
            reason = unread.as_a_statistic(slot, match, joined.shares_rows, self._level)
            reason = reason or (self._excuse(slot, match, joined) if is_jump else None)
        if reason and slot.role == "batch":
            joined.obstacle = reason = unread.ROWS_NOT_MATCHED
        if reason or match is None:
            joined.unread[slot] = reason or unread.NO_WHOLE
            self._level.note_unread()
            if match and reason == unread.OTHER_ORDER:
                joined.reordered[slot] = match
            return
        if not is_of_a_weight(slot):
            self._level.note_activation(match.difference)
        elif slot.role == "state" and joined.originals[1].entries[slot].requires_grad:
            self._level.note_weight(match.difference)
        joined.matches[slot], joined.tensors[slot] = match, self._tensors(slot, match)
        if is_jump:
            joined.jumps[slot] = not inherits
        for side, reading in enumerate(match.readings if slot.role == "batch" else ()):
            joined.shares_rows[side] |= reading.how.guess.data.kind == "shard"

    def _excuse(self, slot: Slot, match: ShardMatch, joined: Joined) -> str | None:
        if slot.role == "batch":
            return unread.of_the_batch(match, any(joined.shares_rows))
        if slot.role == "param_grad":
            return unread.of_a_gradient(match, [group.whole for group in joined.groups])
        batch = (m.readings for other, m in joined.matches.items() if other.role == "batch")
        if slot.role == "target" and not any(r.how.guess.data.dim for readings in batch for r in readings):
            return None  # flattening cannot reorder them if the rows come first
        return unread.as_reordered(slot, match, joined.originals[1].calls.get(slot.call_key), self._level)

    def _tensors(self, slot: Slot, match: ShardMatch) -> list[Stored]:
        key = tuple((copy.how, *(piece.tensor for piece in copy.pieces)) for copy in match.copies)
        if key not in self._stored:  # one tensor may cross many boundaries
            self._stored[key] = [copy.stored() for copy in match.copies]
        a, b = self._stored[key]
        # These must be equal, and a sum of sketches has no checksum that could show that.
        is_exact = slot.role in _GIVEN or not format_of(a.dtype)
        is_blurred = any(len(copy.pieces) > 1 and not copy.has_values for copy in match.copies)
        is_close = a.dtype == b.dtype and match.difference.gap <= sketch.resolution(a.dtype)
        if is_exact and is_blurred and is_close and a.checksum != b.checksum:
            self.is_estimate = True
            return [a, a]
        return [a, b]

    def _whole(self, side: int, joined: Joined, left_out: set[Slot]) -> Recording:
        group, tensors = joined.groups[side], joined.tensors
        if self._first:
            left_out = left_out | {entry.slot for entry in group.first.role("param_grad", "update")}
        whole = without(group.first, left_out, joined.dropped_calls)
        own = whole.slots()
        of_other_ranks = [slot for slot in tensors if slot.role == "update" and slot not in own]
        whole.entries += [next(iter(group.whole.entries[slot].values())) for slot in of_other_ranks]
        for place, entry in enumerate(whole.entries):
            if entry.slot in tensors:
                merged = (group.whole if entry.role in ("param_grad", "update") else group).merged(entry)
                whole.entries[place] = replace(merged, tensor=tensors[entry.slot][side])
        return whole


def _inherits_a_jump(slot: Slot, joined: Joined) -> bool:
    """Then it needs no other reason to be far apart."""
    index = joined.originals[1]
    if not joined.jumps or slot not in index.entries:
        return False
    made = index.recording.first_of(index.entries[slot])
    if not made.is_own_work:
        return made.slot in joined.jumps
    operands = index.operands(index.recording.calls[made.owner].key, made.phase, made.slot)
    return any(entry.slot in joined.jumps for entry in (made, *operands))


def _is_checked(slot: Slot, groups: Sequence[Group]) -> bool:
    return any(entry.check for group in groups for entry in group.entries[slot].values())


def _read_as_their_totals(lone_gradients: set[Slot], joined: Joined) -> None:
    """Where ranks regroup a tensor that one process hands on as it is, only they have a gradient."""
    for recording in (index.recording for index in joined.originals):
        for total in recording.role("input_grad", "output_grad"):
            slot = recording.first_of(total).slot
            if slot in lone_gradients and total.slot in joined.tensors:
                joined.tensors[slot] = joined.tensors[total.slot]
