"""Guides a model by one of another form: each tensor is paired with the leader's that has its values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from divergence.numerics import sketch
from divergence.numerics.formats import Array, coarsest, format_of
from divergence.numerics.limits import Limit
from divergence.numerics.measure import measure
from divergence.sides.sinks import Guide, Read
from divergence.terms import Slot
from divergence.trace.schema import Entry, Recording, Stored, is_result

_NEAREST = 3  # by their sketches, which only estimate
_QUANTISED = 0.75  # a quantised result further than this from every tensor is not a rounded form of one


@dataclass(frozen=True)
class Pairing:
    """How a pass is to find its partners. Those are positions in the leader's entries."""

    leader: list[Entry]
    candidates: Mapping[int, str] = field(default_factory=dict)  # with their sketches
    reach: Mapping[int, float] = field(default_factory=dict)  # how far from each rounding may leave a tensor
    forced: Mapping[Slot, int | None] = field(default_factory=dict)  # whatever the values; None is no partner
    keeps: bool = False  # whether the values that are replaced by force are stored


def is_boundary(entry: Entry) -> bool:
    return entry.role in ("input", "output") and not entry.slot.is_effect and entry.tensor.size > 0


class Matcher:
    """A sink. It notes each tensor's `partner` and hands that partner on, so that no error is inherited."""

    def __init__(self, guide: Guide, pairing: Pairing) -> None:
        self._guide, self._pairing, self._leader = guide, pairing, pairing.leader
        self._by_size: dict[int, dict[int, np.ndarray]] = {}
        for place, text in pairing.candidates.items():
            tensor = self._leader[place].tensor
            self._by_size.setdefault(tensor.size, {})[place] = sketch.unpack(tensor.dtype, text).projections
        self._taken: set[int] = set()

    def take(self, entry: Entry, read: Read, recording: Recording) -> Array | None:
        if entry.role == "draw":
            return self._guide.values(entry.slot)
        is_forced = entry.slot in self._pairing.forced
        if not is_boundary(entry) or not (is_forced or entry.alias_of is None):
            return None
        mine = read()
        entry.alias_of = None
        entry.tensor = Stored(mine.dtype, mine.shape, sketch.checksum(mine), sketch=sketch.sketch(mine))
        place = self._pairing.forced[entry.slot] if is_forced else self._partner(entry, mine, recording)
        if is_result(entry.slot) or (self._pairing.keeps and is_forced):
            entry.tensor = replace(self._guide.store.put(mine, entry.role), sketch=entry.tensor.sketch)
        if place is None:
            return None
        theirs = self._values(place, mine)
        entry.partner, entry.own_error = place, measure(theirs, mine)
        self._taken.add(place)
        return None if entry.own_error.identical else theirs

    def _values(self, place: int, like: Array) -> Array:
        """A leader's tensor. Another shape of the same elements, in the same order, is the same tensor."""
        values = self._guide.store.get(self._leader[place].tensor)
        return (
            Array(values.dtype, values.data.reshape(like.shape))
            if values.data.size == like.data.size
            else values
        )

    def _partner(self, entry: Entry, mine: Array, recording: Recording) -> int | None:
        assert entry.tensor.sketch is not None
        own = sketch.unpack(mine.dtype, entry.tensor.sketch).projections
        distances = {
            place: float(np.nan_to_num(np.linalg.norm(projections - own), nan=math.inf))
            for place, projections in self._by_size.get(entry.tensor.size, {}).items()
            if projections.shape == own.shape
        }
        quantisation = recording.calls[entry.owner].quantisation if entry.owner >= 0 else None
        is_rounded = quantisation and quantisation.scheme != "onnx"  # there, a node is half a layer
        found = []
        for place in sorted(distances, key=lambda p: (distances[p], p in self._taken, p))[:_NEAREST]:
            theirs = self._values(place, mine)
            gap, dtype = measure(theirs, mine, screen=math.inf).gap, coarsest([theirs.dtype, mine.dtype])
            reach = (
                max(self._pairing.reach.get(place, 0.0), 2 * Limit.nominal(dtype).rel)
                if format_of(mine.dtype)
                else 0
            )
            if gap <= reach or (is_rounded and gap <= _QUANTISED and place not in self._taken):
                found.append((gap, place in self._taken, place))
        return min(found)[2] if found else None
