"""One recording, arranged for lookup, and its tensors in words."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from divergence.numerics.formats import format_of
from divergence.terms import MASK_OF, TOTALS, CallKey, Phase, Slot, picking_op
from divergence.trace.schema import Call, Entry, Recording, Store, state_name


class Index:
    """A recording, arranged by the call whose own code made or received each tensor."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._keys, self._entries = [call.key for call in recording.calls], list(recording.entries)
        slots = [entry.slot for entry in self._entries]
        self.calls = dict(zip(self._keys, recording.calls))
        self.entries = dict(zip(slots, self._entries))
        self.places = dict(zip(slots, range(len(slots))))
        self.made: dict[tuple[CallKey, Phase], list[Entry]] = {}
        self.children: dict[CallKey, list[Call]] = {}
        for call in recording.calls[1:]:
            self.children.setdefault(self._keys[call.parent], []).append(call)
        for entry in self._entries:
            if entry.is_own_work:
                self.made.setdefault((self._keys[entry.owner], entry.phase), []).append(entry)

    @cached_property
    def _state(self) -> dict[str, Entry]:
        return {state_name(e.layer, e.path): e for e in self._entries if e.role == "state"}

    @cached_property
    def _at_point(self) -> dict[int | None, list[Entry]]:
        found: dict[int | None, list[Entry]] = {}
        for entry in self._entries:
            if entry.role in ("input", "output") and entry.point is not None:
                found.setdefault(entry.point, []).append(entry)
        return found

    @cached_property
    def _received(self) -> dict[tuple[CallKey, Phase], list[Entry]]:
        found: dict[tuple[CallKey, Phase], list[Entry]] = {}
        for entry in self._entries:
            if entry.role in TOTALS and entry.owner >= 0:
                found.setdefault((self._keys[entry.owner], "backward"), []).append(entry)
            elif entry.role in ("input", "draw"):
                found.setdefault((CallKey(entry.layer, entry.call), "forward"), []).append(entry)
            elif entry.role == "output":
                maker = self.calls.get(CallKey(entry.layer, entry.call))
                if maker and maker.parent >= 0:
                    found.setdefault((self._keys[maker.parent], "forward"), []).append(entry)
        return found

    def operands(self, key: CallKey, phase: Phase, before: Slot | None = None) -> list[Entry]:
        """What a call's own code worked on: inputs, children's outputs and, in backward, gradients."""
        forward = self._received.get((key, "forward"), [])
        received = forward + self._received.get((key, "backward"), []) if phase == "backward" else forward
        if before not in self.places:
            return received
        return [entry for entry in received if self.places[entry.slot] < self.places[before]]

    def state_of(self, call: Call) -> list[Entry]:
        return [self._state[name] for name in call.uses if name in self._state]

    def differentiated(self, gradient: Entry) -> Entry | None:
        """What a `grad` entry is the gradient of: its call's input, or a child's input or output."""
        key = gradient.slot.call_key
        family = {key, *(child.key for child in self.children.get(key, []))}
        return next((e for e in self._at_point.get(gradient.point, []) if e.slot.call_key in family), None)

    def order(self, call: Call, phase: Phase, after: int | None, slot: Slot | None = None) -> float:
        """When something happened within its pass: by the children done before it, else by its tensor."""
        children = self.children.get(call.key, [])
        if after is None and phase == "forward" and slot in self.places:
            return self.places[slot]
        if after is None:  # backward: a gradient for a child's output was made after that child ran forward
            source = self.differentiated(self.entries[slot]) if slot in self.entries else None
            keys = [child.key for child in children]
            after = keys.index(source.slot.call_key) + 1 if source and source.slot.call_key in keys else 0
        position = children[min(after, len(children)) - 1].stop - 0.5 if after and children else call.start
        return -position if phase == "backward" else position

    def label(self, slot: Slot, owner: CallKey) -> str:
        """A tensor of the call `owner`, in words."""
        name = slot.path.partition(".")[2]
        if slot.role == "grad":
            source = self.differentiated(self.entries[slot])
            if source is None:
                return f"the gradient of {slot.path.lstrip('/')}"
            if source.slot.call_key != owner:
                return f"the gradient of {source.layer}'s {source.role}"
            return f"the gradient of its {source.role}" + (
                "" if source.path in ("", "0") else f" {source.path}"
            )
        if slot.is_written_state:
            return f"the state {name} that it writes" + (
                f" into {slot.layer}" if slot.call_key != owner else ""
            )
        if slot.role == "input" and slot.call_key != owner:
            return f"what it passes to {slot.layer}"
        if slot.role in ("index", "picked"):
            return f"the {'indices' if slot.role == 'index' else 'values'} from {picking_op(slot)}"
        if slot.path.startswith(MASK_OF):
            return "the mask of its output"
        if slot.role == "inference_output":
            return result_name(slot)
        if slot.is_effect:
            return f"its argument {name}"
        return f"its {slot.role.replace('_grad', ' gradient')} {slot.path}".strip()


def result_name(slot: Slot) -> str:
    """One of a step's results, in words."""
    name = state_name(slot.layer, slot.path.partition(".")[2] if slot.is_effect else slot.path)
    if slot.path.startswith(MASK_OF):
        return "the mask of the model's output"
    if slot.role == "inference_output":
        return f"{result_name(slot.with_role('output'))} without gradients"
    if slot.role in ("param_grad", "update"):
        return f"the {'update' if slot.role == 'update' else 'gradient'} of {name}"
    if slot.role == "state" or slot.is_written_state:
        return name
    what = f"{slot.role.removesuffix('_grad')} {name}".strip()
    return f"the model's {what}" if slot.role == "output" else f"the gradient of {what}"


def listed(names: list[str], most: int = 3) -> str:
    unique = list(dict.fromkeys(name or "the model" for name in names))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most} more" if len(unique) > most else "")


def is_poisoned(index: Index, store: Store, key: CallKey, phase: Phase) -> bool:
    """Whether a call was handed NaN or inf. In the forward pass, -inf is only a mask."""
    for entry in index.operands(key, phase):
        if entry.tensor.ref and format_of(entry.tensor.dtype):
            values = store.get(entry.tensor).values()
            if (np.isnan(values) | (values == np.inf)).any():
                return True
    return False
