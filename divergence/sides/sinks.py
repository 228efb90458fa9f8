"""What a pass does with each tensor: store it, measure and replace it, or repair it."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from divergence.numerics.formats import Array, coarsest, format_of
from divergence.numerics.limits import Limit
from divergence.numerics.measure import IDENTICAL, Difference, measure, same_bits
from divergence.numerics.padding import Padding, is_other_spelling
from divergence.spec import Tolerance
from divergence.terms import Slot
from divergence.trace.schema import Entry, Measured, Recording, Store, Stored, is_result

HANDED_ON = ("input_grad", "output_grad", "whole_grad")
_BETWEEN_LAYERS = ("input", "output", "grad", *HANDED_ON)


class Passing(Protocol):
    """A tensor as it crosses a boundary, wherever it is."""

    def host(self) -> Array:
        """Its values, which may mean a copy from its device."""

    def measure_on_device(self, other: Array, screen: float, row_screen: float) -> Difference | None:
        """As `measure(other, self.host())`, if its device can do that without the copy."""


@dataclass
class OnHost:
    values: Array

    def host(self) -> Array:
        return self.values

    def measure_on_device(self, other: Array, screen: float, row_screen: float) -> None:
        return None


class Sink(Protocol):
    def take(self, entry: Entry, tensor: Passing, recording: Recording) -> Array | None:
        """Note one tensor, whose layout the entry has. Values that it returns are handed on in its place."""


def _save(store: Store, entry: Entry, values: Array) -> None:
    layout, entry.tensor = entry.tensor, store.put(values, entry.role)
    if layout.strides is not None or layout.offset:
        entry.tensor = replace(entry.tensor, strides=layout.strides, offset=layout.offset)


def _measured(other: Array, tensor: Passing, screen: float) -> Difference:
    return tensor.measure_on_device(other, screen, 0.0) or measure(other, tensor.host(), screen=screen)


def _is_padded(padding: Padding | None, entry: Entry) -> bool:
    return padding is not None and padding.padded(entry.tensor.shape) is not None


class Guide:
    """Another pass's tensors, by slot."""

    def __init__(self, recording: Recording, store: Store) -> None:
        self.recording, self.store = recording, store
        self.entries = {e.slot: e for e in recording.entries if e.tensor.ref is not None}

    def values(self, slot: Slot) -> Array | None:
        entry = self.entries.get(slot)
        return self.store.get(entry.tensor) if entry else None

    def holds_the_same(self, a: Slot, b: Slot) -> bool:
        return a in self.entries and b in self.entries and self.entries[a].tensor == self.entries[b].tensor

    def lacks(self, entry: Entry) -> bool:
        """Whether it has nothing that could stand in for this tensor."""
        own = self.entries.get(entry.slot)
        return own is None or is_other_spelling(own.tensor.dtype, entry.tensor.dtype)

    def complete(self, guided: Recording) -> None:
        """Take in what a pass that followed this guide had of its own, so that its calls can be replayed."""
        for entry in filter(self.lacks, guided.role("input", "output")):
            first = guided.first_of(entry)
            known = self.entries.get(first.slot) if first is not entry else entry
            if known and known.tensor.ref:
                self.entries[entry.slot] = replace(entry, tensor=known.tensor)


class Recorder:
    """Runs free, but for the guide's random draws. Without a store, it keeps nothing."""

    def __init__(self, store: Store | None, guide: Guide) -> None:
        self._store, self._guide = store, guide

    def take(self, entry: Entry, tensor: Passing, recording: Recording) -> Array | None:
        drawn = self._guide.values(entry.slot) if entry.role == "draw" else None
        if entry.alias_of is None and self._store is not None:
            fits = drawn is not None and drawn.shape == entry.tensor.shape
            _save(self._store, entry, drawn.cast(entry.tensor.dtype) if drawn and fits else tensor.host())
        return drawn


def recorder(store: Store, guide: Guide, leader: Recording | None) -> Recorder:
    return LightRecorder(store, guide, Guide(leader, store)) if leader else Recorder(store, guide)


class LightRecorder(Recorder):
    """Runs free. It stores the results, and only measures the tensors between layers against the leader's."""

    def __init__(self, store: Store, guide: Guide, leader: Guide) -> None:
        super().__init__(store, guide)
        self._leader = leader

    def take(self, entry: Entry, tensor: Passing, recording: Recording) -> Array | None:
        theirs, store = self._leader.entries.get(entry.slot), self._leader.store
        is_inner = entry.role in _BETWEEN_LAYERS and entry.owner >= 0 and not is_result(entry.slot)
        if entry.alias_of is not None:
            first = entry.tensor.measured
            if first and not (is_inner and theirs and theirs.tensor.checksum == first.against):
                _save(store, entry, tensor.host())
            return None
        if not (is_inner and theirs and theirs.tensor.shape == entry.tensor.shape):
            return super().take(entry, tensor, recording)
        led, padding = theirs.tensor, self._leader.recording.padding
        difference = _apart(entry, store.get(led), tensor, padding)
        if not difference.identical:
            entry.tensor = replace(entry.tensor, measured=Measured(led.checksum, difference))
        elif led.dtype == entry.tensor.dtype and not _is_padded(padding, entry):
            entry.tensor = replace(entry.tensor, checksum=led.checksum, ref=led.ref)
        else:  # equal in meaning, which need not be in bits
            _save(store, entry, tensor.host())
        return None


def _apart(entry: Entry, theirs: Array, tensor: Passing, padding: Padding | None) -> Difference:
    """As `Pair.difference` gives it, with the ULP that a report shows of the forward pass."""
    if padding and _is_padded(padding, entry):
        theirs, tensor = padding.filled(theirs), OnHost(padding.filled(tensor.host()))
    if entry.phase == "forward":
        return measure(theirs, tensor.host(), ulp=True, screen=math.inf)
    return _measured(theirs, tensor, math.inf)


class Follower:
    """Measures each tensor against the guide's, then hands the guide's on. It stores only suspects."""

    def __init__(self, guide: Guide, tolerance: Tolerance | None) -> None:
        self._guide, self._tolerance = guide, tolerance

    def take(self, entry: Entry, tensor: Passing, recording: Recording) -> Array | None:
        theirs = self._guide.entries.get(entry.slot)
        if theirs is None or is_other_spelling(theirs.tensor.dtype, entry.tensor.dtype):
            if entry.role in ("input", "output") and entry.alias_of is None:
                mine = tensor.host()
                _save(self._guide.store, entry, mine)
                entry.own_error = measure(self._guide.store.get(theirs.tensor), mine) if theirs else None
            return None
        if entry.alias_of is not None:
            first = recording.entries[entry.alias_of]
            led = self._guide.entries.get(first.slot)
            if led and led.tensor.checksum == theirs.tensor.checksum:
                due = entry.role in HANDED_ON and first.role == "grad" and first.own_error != IDENTICAL
                return self._guide.store.get(theirs.tensor) if due else None
            layout = entry.tensor  # the guide made something new here
            entry.alias_of = None
            entry.tensor = Stored(layout.dtype, layout.shape, strides=layout.strides, offset=layout.offset)
        guide, padding = self._guide.store.get(theirs.tensor), self._guide.recording.padding
        limit = Limit.nominal(coarsest([entry.tensor.dtype, guide.dtype]))
        if not (self._tolerance or _is_padded(padding, entry)):
            entry.own_error = tensor.measure_on_device(guide, limit.worst, limit.row)
        is_cleared = entry.own_error is not None and limit.admits(entry.own_error)
        if entry.own_error == IDENTICAL or (not is_cleared and same_bits(guide, tensor.host())):
            entry.own_error = IDENTICAL
            return None
        if not is_cleared:
            mine = padding.filled(tensor.host(), guide) if padding else tensor.host()
            entry.own_error = limit.measure(guide, mine, self._tolerance)
            if entry.role != "whole_grad" and (entry.own_error.violates or not limit.admits(entry.own_error)):
                _save(self._guide.store, entry, mine)
        return None if entry.role in ("grad", "param_grad") else guide


class Measurer(Recorder):
    """Runs free, and measures the step's results or every tensor."""

    def __init__(self, guide: Guide, everywhere: bool) -> None:
        super().__init__(None, guide)
        self._everywhere = everywhere

    def take(self, entry: Entry, tensor: Passing, recording: Recording) -> Array | None:
        if entry.role == "draw":
            return super().take(entry, tensor, recording)
        if not (is_result(entry.slot) or (self._everywhere and entry.alias_of is None)):
            return None
        first = recording.first_of(entry)
        if first.own_error and self._guide.holds_the_same(first.slot, entry.slot):
            entry.own_error = first.own_error
        elif (theirs := self._guide.values(entry.slot)) is not None:
            screen = 0.0 if self._everywhere else math.inf
            if recording.padding and _is_padded(recording.padding, entry):
                tensor = OnHost(recording.padding.filled(tensor.host(), theirs))
            entry.own_error = _measured(theirs, tensor, screen)
        return None


class Repairer(Recorder):
    """Runs free, but takes out the error that some layers' own code made in the guided pass.

    The errors that those layers inherit stay, which replacing their results would wipe out too.
    """

    def __init__(self, guide: Guide, guided: Recording, slots: Collection[Slot]) -> None:
        super().__init__(None, guide)
        self._made = {e.slot: e.tensor for e in guided.entries if e.slot in slots and e.tensor.ref}
        self._owed: dict[int | None, np.ndarray] = {}
        self.results: list[Entry] = []  # the outputs and parameter gradients, measured against the guide

    def take(self, entry: Entry, tensor: Passing, recording: Recording) -> Array | None:
        if entry.role == "draw":
            return super().take(entry, tensor, recording)
        theirs = self._guide.entries.get(entry.slot)
        if theirs is None or theirs.tensor.shape != entry.tensor.shape:
            return None
        correction = self._owed.pop(entry.point, None) if entry.role.endswith("_grad") else None
        if entry.slot in self._made:
            wanted, wrong = (self._guide.store.get(s).wide() for s in (theirs.tensor, self._made[entry.slot]))
            correction = _sum(wanted, -wrong)
            if entry.role == "grad":
                self._owed[entry.point] = _sum(self._owed.get(entry.point, 0), correction)
                return None
        repaired = None
        if correction is not None:
            wanted, dtype = self._guide.store.get(theirs.tensor).wide(), entry.tensor.dtype
            usable = np.isfinite(correction) & bool(format_of(dtype))
            repaired = Array.rounded(np.where(usable, _sum(tensor.host().wide(), correction), wanted), dtype)
        if (entry.role == "param_grad" or (entry.role, entry.layer) == ("output", "")) and not any(
            entry.point == done.point for done in self.results[-1:] if entry.role == done.role == "param_grad"
        ):
            right, mine = self._guide.store.get(theirs.tensor), repaired or tensor.host()
            own = measure(
                right, recording.padding.filled(mine, right) if recording.padding else mine, screen=math.inf
            )
            self.results.append(replace(entry, own_error=own))
        return repaired


def _sum(a: np.ndarray | int, b: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # inf and NaN are expected here
        return a + b
