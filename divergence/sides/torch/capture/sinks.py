"""What a pass does with each tensor: store it, measure and replace it, or repair it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from divergence.numerics.formats import Array, coarsest
from divergence.numerics.limits import Limit
from divergence.numerics.measure import IDENTICAL, measure
from divergence.sides.torch import tensors
from divergence.spec import Tolerance
from divergence.terms import Slot
from divergence.trace.schema import Entry, Recording, Store, is_result

HANDED_ON = ("input_grad", "output_grad", "whole_grad")


class Guide:
    """Another pass's tensors, by slot."""

    def __init__(self, recording: Recording, store: Store) -> None:
        self.recording, self.store = recording, store
        self.entries = {e.slot: e for e in recording.entries if e.tensor.ref is not None}

    def values(self, slot: Slot) -> Array | None:
        entry = self.entries.get(slot)
        return self.store.get(entry.tensor) if entry else None


class Recorder:
    """Runs free, but for the guide's random draws. Without a store, it keeps nothing."""

    def __init__(self, store: Store | None, guide: Guide) -> None:
        self._store, self._guide = store, guide

    def take(self, entry: Entry, tensor: torch.Tensor, recording: Recording) -> Array | None:
        drawn = self._guide.values(entry.slot) if entry.role == "draw" else None
        if drawn is not None and drawn.shape == entry.tensor.shape:
            tensor = tensors.like(drawn, tensor)
        if entry.alias_of is None and self._store is not None:
            entry.tensor = tensors.save(self._store, tensor, entry.role)
        return drawn


class Follower:
    """Measures each tensor against the guide's, then hands the guide's on. It stores only suspects."""

    def __init__(self, guide: Guide, tolerance: Tolerance | None) -> None:
        self._guide, self._tolerance = guide, tolerance

    def take(self, entry: Entry, tensor: torch.Tensor, recording: Recording) -> Array | None:
        theirs = self._guide.entries.get(entry.slot)
        if theirs is None:
            return None
        if entry.alias_of is not None:
            first = recording.entries[entry.alias_of]
            led = self._guide.entries.get(first.slot)
            if led and led.tensor.checksum == theirs.tensor.checksum:
                due = entry.role in HANDED_ON and first.role == "grad" and first.own_error != IDENTICAL
                return self._guide.store.get(theirs.tensor) if due else None
            entry.alias_of, entry.tensor = (
                None,
                tensors.layout_of(tensor),
            )  # the guide made something new here
        mine, guide = tensors.to_array(tensor), self._guide.store.get(theirs.tensor)
        limit = Limit.nominal(coarsest([mine.dtype, guide.dtype]))
        entry.own_error = limit.measure(guide, mine, self._tolerance)
        if entry.own_error.identical:
            return None
        if entry.role != "whole_grad" and (entry.own_error.violates or not limit.admits(entry.own_error)):
            entry.tensor = tensors.with_layout(self._guide.store.put(mine, entry.role), tensor)
        return None if entry.role in ("grad", "param_grad") else guide


class Measurer(Recorder):
    """Runs free, and measures the step's results or every tensor. `jitter` moves the batch first."""

    def __init__(
        self, guide: Guide, everywhere: bool, jitter: Callable[[torch.Tensor], object] | None = None
    ) -> None:
        super().__init__(None, guide)
        self._jitter, self._everywhere = jitter, everywhere

    def take(self, entry: Entry, tensor: torch.Tensor, recording: Recording) -> Array | None:
        if entry.role == "draw":
            return super().take(entry, tensor, recording)
        if self._jitter and entry.role == "input" and entry.owner < 0 and entry.alias_of is None:
            self._jitter(tensor)
        wanted = is_result(entry.slot) or (self._everywhere and entry.alias_of is None)
        if wanted and (theirs := self._guide.values(entry.slot)) is not None:
            entry.own_error = measure(
                theirs, tensors.to_array(tensor), screen=0 if self._everywhere else math.inf
            )
        return None


class Repairer(Recorder):
    """Runs free, but takes out the error that some layers' own code made in the guided pass.

    The errors that those layers inherit stay, which replacing their results would wipe out too.
    """

    def __init__(self, guide: Guide, guided: Recording, slots: Collection[Slot]) -> None:
        super().__init__(None, guide)
        self._made = {e.slot: e.tensor for e in guided.entries if e.slot in slots and e.tensor.ref}
        self._owed: dict[int | None, torch.Tensor] = {}
        self.results: list[Entry] = []  # the outputs and parameter gradients, measured against the guide

    def take(self, entry: Entry, tensor: torch.Tensor, recording: Recording) -> Array | None:
        if entry.role == "draw":
            return super().take(entry, tensor, recording)
        theirs = self._guide.entries.get(entry.slot)
        if theirs is None or theirs.tensor.shape != entry.tensor.shape:
            return None
        correction = self._owed.pop(entry.point, None) if entry.role.endswith("_grad") else None
        if entry.slot in self._made:
            right, wrong = (
                self._wide(self._guide.store.get(s)) for s in (theirs.tensor, self._made[entry.slot])
            )
            correction = right - wrong
            if entry.role == "grad":
                self._owed[entry.point] = self._owed.get(entry.point, 0) + correction
                return None
        repaired = None
        if correction is not None:
            right = self._wide(self._guide.store.get(theirs.tensor))
            moved = self._wide(tensors.to_array(tensor)) + correction
            usable = correction.isfinite() & tensors.is_float(tensor)
            repaired = tensors.to_array(torch.where(usable, moved, right).to(tensor.dtype))
        if (entry.role == "param_grad" or (entry.role, entry.layer) == ("output", "")) and not any(
            entry.point == done.point for done in self.results[-1:] if entry.role == done.role == "param_grad"
        ):
            own = measure(
                self._guide.store.get(theirs.tensor), repaired or tensors.to_array(tensor), screen=math.inf
            )
            self.results.append(replace(entry, own_error=own))
        return repaired

    @staticmethod
    def _wide(array: Array) -> torch.Tensor:
        values = tensors.from_array(array)
        return values.to(torch.complex128 if values.is_complex() else torch.float64)
