"""Guides a model by one of another form: each tensor is paired with the leader's that has its values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from divergence.numerics import layouts, sketch, thresholds
from divergence.numerics.formats import Array, coarsest, format_of
from divergence.numerics.layouts import Layout
from divergence.numerics.limits import Limit
from divergence.numerics.measure import measure
from divergence.numerics.padding import Padding
from divergence.sides.sinks import Guide, Passing
from divergence.terms import Slot
from divergence.trace import traits
from divergence.trace.schema import ON_QUANTISED_TENSORS, Call, Entry, Recording, Store, Stored, is_result

_NEAREST = 3  # by their sketches or moments, which only estimate
# A result further than this from every tensor is no rounded form of one: a quantised layer's, and a grid's.
_QUANTISED, _ON_A_GRID = 0.75, 0.1


class Candidate(NamedTuple):
    """One of the leader's tensors, with zeros at its padded positions."""

    sketch: str
    moments: tuple[float, ...] | None  # None if a trace lacks its values


@dataclass(frozen=True)
class Pairing:
    """How a pass is to find its partners. Those are positions in the leader's entries."""

    leader: list[Entry]
    candidates: Mapping[int, Candidate] = field(default_factory=dict)
    reach: Mapping[int, float] = field(default_factory=dict)  # how far from each rounding may leave a tensor
    forced: Mapping[Slot, int | None] = field(default_factory=dict)  # whatever the values; None is no partner
    keeps: bool = False  # whether the values that are replaced by force are stored
    expected: Mapping[Slot, int] = field(default_factory=dict)  # for tensors whose values tell nothing
    padding: Padding | None = None
    step: int = 0


def is_boundary(entry: Entry) -> bool:
    return entry.role in ("input", "output") and not entry.slot.is_effect and entry.tensor.size > 0


def can_be_told_by_values(tensor: Stored) -> bool:
    """A shape, a zero point or a few labels equal other whole numbers by chance."""
    return format_of(tensor.dtype) is not None or tensor.size >= thresholds.FEW_ELEMENTS


def candidates(entries: list[Entry], store: Store, padding: Padding | None = None) -> dict[int, Candidate]:
    found = {}
    for place, entry in enumerate(entries):
        tensor = entry.tensor
        if not (is_boundary(entry) and entry.alias_of is None and can_be_told_by_values(tensor)):
            continue
        if tensor.ref:
            values = padding.filled(store.get(tensor)) if padding else store.get(tensor)
            found[place] = Candidate(sketch.sketch(values), layouts.moments(values))
        elif tensor.sketch:
            found[place] = Candidate((padding and tensor.unpadded) or tensor.sketch, None)
    return found


class _Table:
    """Rows of figures for some of the leader's tensors, by their number of elements."""

    def __init__(self, leader: list[Entry], figures: Mapping[int, np.ndarray]) -> None:
        groups: dict[tuple[int, int], list[int]] = {}
        for place, row in figures.items():
            groups.setdefault((leader[place].tensor.size, len(row)), []).append(place)
        self._groups = {key: (np.array(p), np.stack([figures[n] for n in p])) for key, p in groups.items()}

    def nearest(self, size: int, row: np.ndarray, taken: np.ndarray) -> list[tuple[int, float]]:
        """Each with the distance of its figures. Of equal ones, those that are not taken come first."""
        if (size, len(row)) not in self._groups:
            return []
        places, rows = self._groups[size, len(row)]
        with np.errstate(all="ignore"):
            distances = np.nan_to_num(np.linalg.norm(rows - row, axis=1), nan=math.inf)
        order = np.lexsort((taken[places], distances))[:_NEAREST]
        return list(zip(places[order].tolist(), distances[order].tolist()))


class Matcher:
    """A sink. It notes each tensor's `partner` and hands that partner on, so that no error is inherited."""

    def __init__(self, guide: Guide, pairing: Pairing) -> None:
        self._guide, self._pairing, self._leader = guide, pairing, pairing.leader
        given = pairing.candidates.items()
        sketches = {p: sketch.unpack(self._leader[p].tensor.dtype, c.sketch).projections for p, c in given}
        self._sketches = _Table(self._leader, sketches)
        self._moments = _Table(self._leader, {p: np.array(c.moments) for p, c in given if c.moments})
        self._taken = np.zeros(len(self._leader), bool)
        self._orders: set[tuple[int, ...]] = set()  # of axes, that this model has been seen to use

    def take(self, entry: Entry, tensor: Passing, recording: Recording) -> Array | None:
        if entry.role == "draw":
            return self._guide.values(entry.slot)
        pairing, is_forced = self._pairing, entry.slot in self._pairing.forced
        if not is_boundary(entry) or not (is_forced or entry.alias_of is None):
            return None
        mine = tensor.host()
        unpadded = pairing.padding.filled(mine) if pairing.padding else mine
        entry.alias_of = None
        entry.tensor = Stored(mine.dtype, mine.shape, sketch.checksum(mine), sketch=sketch.sketch(unpadded))
        if is_result(entry.slot) or (pairing.keeps and is_forced):
            entry.tensor = replace(self._guide.store.put(mine, entry.role), sketch=entry.tensor.sketch)
        if is_forced:
            place = pairing.forced[entry.slot]
            layout = None if place is None else self._layout(entry, place, mine)
        else:
            maker = recording.calls[entry.owner] if entry.owner >= 0 else None
            place, layout = self._partner(entry, mine, unpadded, maker)
        if place is None:
            return None
        theirs = self._values(place, mine, layout)
        entry.partner, entry.layout, entry.own_error = place, layout, measure(theirs, mine)
        self._taken[place] = True
        self._orders.update([layout.order] if layout else [])
        return None if entry.own_error.identical else theirs

    def _layout(self, entry: Entry, place: int, mine: Array) -> Layout | None:
        """Between equal shapes, another order may be a fault. It counts only if the model works in it."""
        theirs = self._leader[place].tensor
        possible = layouts.between(theirs.shape, mine.shape)
        if theirs.shape == mine.shape and entry.owner >= 0:
            possible = tuple(each for each in possible if each is None or each.order in self._orders)
        return layouts.closest(self._guide.store.get(theirs), mine, possible)

    def _values(self, place: int, mine: Array, layout: Layout | None) -> Array:
        """A leader's tensor in this model's layout, with this model's own values at the padded positions."""
        values, padding = self._guide.store.get(self._leader[place].tensor), self._pairing.padding
        if values.data.size != mine.data.size:
            return values
        if padding and padding.padded(values.shape) is not None:
            values = padding.filled(
                values, layouts.arranged(mine, values.shape, layout and layout.reversed())
            )
        return layouts.arranged(values, mine.shape, layout)

    def _partner(
        self, entry: Entry, mine: Array, unpadded: Array, maker: Call | None
    ) -> tuple[int | None, Layout | None]:
        for ways in self._ways_to_pair(entry, mine, unpadded):
            found = []
            for place, layout in ways:
                gap = measure(self._values(place, mine, layout), mine, screen=math.inf).gap
                if gap <= max(self._reach(place, mine), self._quantised_reach(place, mine, maker)):
                    other_rank = len(self._leader[place].tensor.shape) != len(mine.shape)
                    found.append(((gap, other_rank, bool(self._taken[place]), place), layout))
            if found:
                (*_, place), layout = min(found, key=lambda each: each[0])
                return place, layout
        return None, None

    def _ways_to_pair(
        self, entry: Entry, mine: Array, unpadded: Array
    ) -> Iterator[list[tuple[int, Layout | None]]]:
        """The nearest tensors with their elements in this order, and then those in another."""
        if not can_be_told_by_values(entry.tensor):
            expected = self._pairing.expected.get(entry.slot)
            yield [] if expected is None else [(expected, None)]
            return
        own, size = sketch.unpack(mine.dtype, entry.tensor.sketch or ""), entry.tensor.size
        if not (nearest := self._sketches.nearest(size, own.projections, self._taken)):
            return
        yield [(place, None) for place, _ in nearest]
        moments = np.array(layouts.moments(unpadded))
        yield [
            (place, self._layout(entry, place, mine))
            for place, distance in self._moments.nearest(size, moments, self._taken)
            if distance <= math.sqrt(len(moments)) * own.norm * max(self._reach(place, mine), 1e-9)
        ]

    def _reach(self, place: int, mine: Array) -> float:
        rounding = 2 * Limit.nominal(coarsest([self._leader[place].tensor.dtype, mine.dtype])).rel
        return max(self._pairing.reach.get(place, 0.0), rounding) if format_of(mine.dtype) else 0.0

    def _quantised_reach(self, place: int, mine: Array, maker: Call | None) -> float:
        if not (maker and maker.quantisation and format_of(mine.dtype)):
            return 0.0
        if maker.quantisation == ON_QUANTISED_TENSORS and not traits.is_one_piece(maker):
            return _ON_A_GRID
        return 0.0 if self._taken[place] else _QUANTISED
