"""Builds a recording from what a framework reports at its layer boundaries.

Each tensor that crosses a boundary gets a gradient of its own there, as behind an identity op. What arrives
at a call's input is that call's work, and what arrives at its output is its caller's.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from divergence.numerics.formats import Array, coarsest
from divergence.sides.sinks import OnHost, Sink
from divergence.terms import ADDED_LOSS, Role, Slot
from divergence.trace.schema import Call, Entry, Recording, Stored, Unchecked, state_name


class Crossing(NamedTuple):
    place: int  # its entry's position
    replacement: Array | None
    # Give it the gradient that arrives there. It gives the one to hand on instead, if any.
    on_gradient: Callable[[Array], Array | None]


class Tape:
    def __init__(self, sink: Sink) -> None:
        self.recording = Recording(holds_state=True)
        self.stack: list[int] = []  # the positions of the calls that are running
        self.failed: str | None = None  # the layer that raised
        # For each call, the `grad` entries of its own code, by the slots that they are gradients of.
        self.gradient_slots: list[dict[Slot, Slot]] = []
        self._sink = sink
        self._counts: Counter[str] = Counter()
        self._ended_children: list[int] = []
        self._draws: list[int] = []
        self._points: dict[Slot, int] = {}

    @property
    def running(self) -> Call:
        return self.recording.calls[self.stack[-1]]

    def begin(self, call: Call) -> None:
        call.call, call.parent = self._counts[call.layer], self.stack[-1] if self.stack else -1
        call.start = call.stop = len(self.recording.entries)
        self._counts[call.layer] += 1
        self.stack.append(len(self.recording.calls))
        self.recording.calls.append(call)
        self.gradient_slots.append({})
        self._ended_children.append(0)
        self._draws.append(0)

    def end(self) -> None:
        call = self.recording.calls[self.stack.pop()]
        call.stop = len(self.recording.entries)
        if call.parent >= 0:
            self._ended_children[call.parent] += 1

    def skip(self, what: str, reason: str, essential: bool = False) -> None:
        if (item := Unchecked(what, reason, essential)) not in self.recording.unchecked:
            self.recording.unchecked.append(item)

    def cross(
        self, role: Role, path: str, values: Array, alias_of: int | None = None, has_gradient: bool = False
    ) -> Crossing:
        """An input or output of the running call. An alias is the very tensor of an earlier crossing."""
        position, call = self.stack[-1], self.running
        slot = Slot(call.layer, call.call, role, path)
        maker, user = (call.parent, position) if role == "input" else (position, call.parent)
        name = f"input:{path}" if role == "input" else f"child {self._ended_children[user]} output:{path}"
        # Keras collects an added loss by itself, so the gradient that comes back for one is no caller's work.
        is_users_work = user >= 0 and not path.startswith(ADDED_LOSS)
        point = self._point(slot) if has_gradient else None
        place, replacement = self._note(slot, values, maker, alias_of, point)
        for member in (call, self.recording.calls[call.parent]) if call.parent >= 0 else (call,):
            member.dtype = coarsest([member.dtype, values.dtype])

        def on_gradient(gradient: Array) -> Array | None:
            made = self._own_gradient(user, slot, name, gradient) if is_users_work else None
            total = slot.with_role("input_grad" if role == "input" else "output_grad")
            return self._note(total, gradient, maker, made, point)[1]

        return Crossing(place, replacement, on_gradient)

    def weight(self, slot: Slot) -> Callable[[Array], Array | None]:
        """Gives the function that takes the running call's own gradient for a weight."""
        position, call, name = self.stack[-1], self.running, state_name(slot.layer, slot.path)

        def on_gradient(gradient: Array) -> None:
            self._own_gradient(position, slot, name.removeprefix(f"{call.layer}."), gradient)
            call.uses += [] if name in call.uses else [name]

        return on_gradient

    def weight_total(self, slot: Slot, gradient: Array) -> None:
        self._note(slot.with_role("param_grad"), gradient, -1, None, self._point(slot))

    def upstream(self, path: str, gradient: Array) -> None:
        self._note(Slot("", 0, "upstream", path), gradient, -1)

    def next_draw(self) -> Slot:
        call, number = self.running, self._draws[self.stack[-1]]
        self._draws[self.stack[-1]] += 1
        return Slot(call.layer, call.call, "draw", str(number))

    def draw(self, slot: Slot, values: Array) -> Array:
        """Gives the values to go on with."""
        return self._note(slot, values, self.stack[-1])[1] or values

    def _point(self, slot: Slot) -> int:
        return self._points.setdefault(slot, len(self._points))

    def _own_gradient(self, owner: int, of: Slot, name: str, gradient: Array) -> int:
        slot = self.gradient_slots[owner][of] = Slot(*self.recording.calls[owner].key, "grad", name)
        return self._note(slot, gradient, owner, None, self._point(of))[0]

    def _note(
        self, slot: Slot, values: Array, owner: int, alias_of: int | None = None, point: int | None = None
    ) -> tuple[int, Array | None]:
        entries = self.recording.entries
        if alias_of is not None and entries[alias_of].alias_of is not None:
            alias_of = entries[alias_of].alias_of
        stored = Stored(values.dtype, values.shape) if alias_of is None else replace(entries[alias_of].tensor)
        entry = Entry(*slot, stored, owner, alias_of, point)
        given = self._sink.take(entry, OnHost(values), self.recording)
        entries.append(entry)
        return len(entries) - 1, given.cast(values.dtype) if given and given.shape == values.shape else None
