"""What one side's ranks recorded of one call, by slot."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, reduce
from operator import or_

from divergence.diagnosis.align.shards.readings import RankTensor
from divergence.numerics import sketch
from divergence.sides.placed import spans_all_ranks
from divergence.terms import CallKey, Slot
from divergence.trace.schema import Entry, Grid, Recording

ByRank = dict[int, Recording]


class Group:
    """All the ranks of a side, or those that have one share of the batch."""

    def __init__(self, recordings: ByRank, whole: Group | None = None) -> None:
        self.recordings, self.whole = recordings, whole or self
        self.first = recordings[min(recordings)]
        self.grids = {rank: recording.grid or Grid() for rank, recording in recordings.items()}
        if whole:
            self.grids = {rank: replace(g, data_size=1, data_place=0) for rank, g in self.grids.items()}
        self.entries: dict[Slot, dict[int, Entry]] = {}
        for rank, recording in recordings.items():
            for entry in recording.entries:
                self.entries.setdefault(entry.slot, {})[rank] = entry

    @property
    def data_size(self) -> int:
        return self.grids[min(self.grids)].data_size

    def shares(self) -> list[Group]:
        """In the order of their places in the batch."""
        by_place: dict[int, ByRank] = {}
        for rank, grid in self.grids.items():
            by_place.setdefault(grid.data_place, {})[rank] = self.recordings[rank]
        return [Group(recordings, self) for _, recordings in sorted(by_place.items())]

    def calls_of_only_some(self) -> set[CallKey]:
        made = [{call.key for call in recording.calls} for recording in self.recordings.values()]
        return set.union(*made) - set.intersection(*made)

    def pieces(self, slot: Slot) -> list[RankTensor]:
        """Empty unless every rank that should have one does."""
        entries = self.entries.get(slot, {})
        rank, entry = next(iter(entries.items()), (0, None))
        if entry and self is not self.whole and spans_all_ranks(entry.tensor, self.whole.grids[rank]):
            return self.whole.pieces(slot)
        if entry and slot.role == "update" and len(entries) == 1 and not entry.tensor.shard:
            return [
                RankTensor(rank, Grid(), entry.tensor)
            ]  # a sharded optimizer steps each weight on one rank
        if len(entries) < len(self.grids):
            return []
        return [RankTensor(rank, self.grids[rank], entry.tensor) for rank, entry in entries.items()]

    @cached_property
    def reduced_later(self) -> set[Slot]:
        """Gradients that differ between replicas, which yet make one update: the optimizer reduces them."""
        found, moves = set(), False
        for slot in (slot for slot in self.entries if slot.role == "param_grad"):
            gradients, updates = (
                [p.tensor for p in self.pieces(s)] for s in (slot, slot.with_role("update"))
            )
            is_one_update = len(updates) > 1 and len({update.checksum for update in updates}) == 1
            if is_one_update and len({each.checksum for each in gradients if not each.shard}) > 1:
                found.add(slot)
                moves |= bool(updates[0].sketch and sketch.unpack(updates[0].dtype, updates[0].sketch).norm)
        return found if moves else set()  # updates that are all zero, as in a warm-up, show nothing

    def merged(self, entry: Entry) -> Entry:
        """With the worst of the ranks' float64 checks, and the widest of their controls."""
        own = self.entries[entry.slot].values()
        checks, controls = [e.check for e in own if e.check], [e.control for e in own if e.control]
        worst = max(checks, key=lambda check: check.limit.load(check.error), default=None)
        return replace(entry, check=worst, control=reduce(or_, controls) if controls else None)
