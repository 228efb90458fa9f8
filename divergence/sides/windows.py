"""One side's tensors cut down to those of a side that runs fewer rows or positions at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from divergence.numerics.formats import Array, coarsest, format_of
from divergence.sides.base import Pass, Runner, Trial
from divergence.spec import Variant
from divergence.terms import CallKey, Slot
from divergence.trace.schema import Entry, Recording, Store, Stored

# The children of a layer that runs these may get any choice of its tokens, as experts do.
_SELECTING = ("nonzero", "masked_select", "index", "sort")


@dataclass(frozen=True)
class Window:
    """The `rows` out of `all_rows`, and the `positions` out of `length`, that the smaller side has."""

    rows: range = range(1)
    all_rows: int = 1
    positions: range = range(1)
    length: int = 1

    @property
    def is_trimmed(self) -> bool:
        return len(self.positions) < self.length

    def cut(self, whole: Array, shape: tuple[int, ...]) -> Array | None:
        """The axes that differ in size say which is which. None if they are no rows or positions."""
        data, has_rows = whole.data, len(self.rows) == self.all_rows
        for axis, (size, part) in enumerate(zip(data.shape, shape) if data.ndim == len(shape) else ()):
            if size == part:
                continue
            picked: np.ndarray | None
            if not has_rows and (size, part) == (self.all_rows, len(self.rows)):
                picked, has_rows = np.array(self.rows), True
            elif (picked := self._positions(size, part)) is not None:
                pass
            elif (picked := self._flattened(size, part)) is not None:
                has_rows = True
            elif has_rows and part < size and not self.positions.start and len(self.rows) < self.all_rows:
                picked = np.arange(part)  # a strided layer has shortened it, and only its end is missing
            else:
                return None
            data = data.take(picked, axis)
        return Array(whole.dtype, data) if has_rows and data.shape == shape else None

    def _positions(self, size: int, part: int) -> np.ndarray | None:
        start, stop = self.positions.start, self.positions.stop
        if size - part == self.length - len(self.positions):
            return np.arange(start, start + part)
        # With a cache, the keys are all the positions so far, and the logits may be the last one's alone.
        return np.arange(stop - part, stop) if size == self.length and part in (1, stop) else None

    def _flattened(self, size: int, part: int) -> np.ndarray | None:
        """For one axis that holds each row's positions, or its heads."""
        rows = np.array(self.rows)[:, None]
        if (size, part) == (self.all_rows * self.length, len(self.rows) * len(self.positions)):
            return (rows * self.length + np.array(self.positions)).ravel()
        each = size // self.all_rows
        is_by_row = (size, part) == (each * self.all_rows, each * len(self.rows))
        return (rows * each + np.arange(each)).ravel() if is_by_row else None


def as_leader(whole: Pass, part: Recording, window: Window, store: Store) -> Pass:
    """`whole` in the form of `part`. What it has no values for is `part`'s own, with no values to hand on."""
    theirs, calls = whole.recording.slots(), {call.key: call for call in whole.recording.calls}
    made: dict[tuple[object, ...], Stored | None] = {}
    own_slots = part.slots()

    def cut(entry: Entry) -> Stored | None:
        if (item := _item_of_its_row(entry.slot, theirs, own_slots, window)) is not None:
            return item.tensor if item.tensor.ref else None
        other = theirs.get(entry.slot)
        if other is None or not other.tensor.ref or not _is_by_token(entry, other, part):
            return None
        if (key := (other.tensor.ref, entry.tensor.shape)) not in made:
            values = window.cut(store.get(other.tensor), entry.tensor.shape)
            made[key] = store.put(values, entry.role) if values else None
        return made[key]

    cuts = [cut(entry) if entry.role not in ("batch", "state") else entry.tensor for entry in part.entries]
    for place in _each_sides_own(part, cuts):
        cuts[place] = None
    entries = [
        replace(entry, tensor=tensor or replace(entry.tensor, ref=None), control=None)
        for entry, tensor in zip(part.entries, cuts)
    ]
    if part.role("state"):
        entries = [entry for entry in entries if entry.role != "state"] + whole.recording.role("state")
    described = [
        replace(own, dtype=other.dtype, inner=coarsest([other.inner]), ops=other.ops, checked=False)
        if (other := calls.get(own.key))
        else own
        for own in part.calls
    ]
    recording = replace(part, calls=described, entries=entries, notes=[], unchecked=whole.recording.unchecked)
    runner = whole.runner and cast(Runner, _CutRunner(whole.runner, window, recording))
    return Pass(recording, whole.info, runner, whole.number, is_partial=True)


def _item_of_its_row(
    slot: Slot, whole: dict[Slot, Entry], part: dict[Slot, Entry], window: Window
) -> Entry | None:
    """For an item of a list with one for each row, such as a label: that row's item in the whole batch."""
    names = slot.path.split(".")
    for at in (at for at, name in enumerate(names) if name.isdigit() and len(window.rows) < window.all_rows):

        def item(number: int, at: int = at) -> Slot:
            return slot._replace(path=".".join([*names[:at], str(number), *names[at + 1 :]]))

        lengths = ((whole, window.all_rows), (part, len(window.rows)))
        if all(item(count - 1) in slots and item(count) not in slots for slots, count in lengths):
            found = whole.get(item(window.rows[int(names[at])]))
            return found if found and found.tensor.shape == part[slot].tensor.shape else None
    return None


def _is_by_token(entry: Entry, other: Entry, part: Recording) -> bool:
    """A cache holds keys that are turned by their positions, and an index may count across the rows."""
    first = part.first_of(entry)
    if entry.role in ("index", "picked"):
        return len(entry.tensor.shape) > 1 and entry.tensor.shape[-1:] == other.tensor.shape[-1:]
    return not (entry.slot.is_written_state or (first.role == "output" and first.slot.is_carried))


def _each_sides_own(part: Recording, cuts: list[Stored | None]) -> list[int]:
    """Tensors that need not be alike: routed tokens, and positions that count from elsewhere.

    Those are judged by their effect in the layer that uses them.
    """
    parents, own = {call.parent for call in part.calls}, list[int]()
    for position, call in enumerate(part.calls[1:], 1):
        places = range(call.start, call.stop)
        inputs = [n for n in places if part.entries[n].slot[:3] == (*call.key, "input")]
        counted = [
            n
            for n in inputs
            if (tensor := cuts[n])
            and "int" in tensor.dtype
            and tensor.checksum != part.entries[n].tensor.checksum
        ]
        is_flat = any(
            len(t.shape) == 2 and format_of(t.dtype) for t in (part.entries[n].tensor for n in inputs)
        )
        is_routed = is_flat and any(op in _SELECTING for op in part.calls[call.parent].ops)
        own += places if is_routed or (counted and position not in parents) else counted
    firsts = set(own)
    return [n for n, e in enumerate(part.entries) if n in firsts or (e.alias_of in firsts and e.layer)]


class _CutRunner:
    """The whole side's runner, with the results of its replays cut down in the same way."""

    def __init__(self, runner: Runner, window: Window, recording: Recording) -> None:
        self._runner, self._window = runner, window
        self._shapes = {entry.slot: entry.tensor.shape for entry in recording.entries if entry.tensor.ref}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def replay(self, number: int, key: CallKey, variant: Variant, backward: bool) -> dict[Slot, Array]:
        results = self._runner.replay(number, key, variant, backward)
        cuts = {
            s: self._window.cut(made, self._shapes[s]) for s, made in results.items() if s in self._shapes
        }
        return {slot: values for slot, values in cuts.items() if values is not None}

    def try_lines(self, *_: object) -> Trial:
        return Trial(Recording(), "")
