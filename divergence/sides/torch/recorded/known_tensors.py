"""Tells which `Value` each tensor of a running model is, and how a call came by it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

import torch

from divergence.sides.torch import internals, tensors
from divergence.sides.torch.capture.writes import storage
from divergence.sides.torch.recorded.events import Event, Fetch, RecordedOp, Value
from divergence.sides.torch.subject import Cell, Placement
from divergence.terms import Slot

# Tensors from outside the model, such as a global mask, are copied: this many bytes more than its state has.
_ROOM_FOR_COPIES = 1 << 28


@dataclass(eq=False)
class Scope:
    """The code of one layer call, or of one custom backward pass, and the values that it has in hand."""

    events: list[Event]
    held: dict[Value, int] = field(default_factory=dict)  # each with how many it held before
    unknown_is_obstacle: str | None = None  # set where not all ops are seen, so one of them may have made it
    has_left_torch: bool = False  # it has turned a tensor into an array or a list

    def hold(self, value: Value) -> None:
        self.held.setdefault(value, len(self.held))

    def has(self, value: Value) -> bool:
        return value in self.held


@dataclass(slots=True)
class _Known:
    tensor: weakref.ref[torch.Tensor]
    value: Value
    storage: int
    cells: tuple[Cell, ...] = ()
    # Two places that have its values, for as long as the count of writes is `writes`.
    slot: Slot | None = None
    copy: torch.Tensor | None = None
    writes: int = 0


def assign_data(tensor: torch.Tensor, source: torch.Tensor) -> None:
    tensor.data = source.data


class KnownTensors:
    """It keeps no tensor of the script's alive."""

    def __init__(self, state: Placement) -> None:
        self._known: dict[int, _Known] = {}  # by the tensor's id
        self._latest: dict[int, tuple[Value, torch.Size]] = {}  # the last result in each storage
        for cell, tensor in state.items():
            (self._find(tensor) or self._add(tensor, Value())).cells += (cell,)
        self._room = _ROOM_FOR_COPIES + sum(t.nbytes for t in state.values() if tensors.is_dense(t))

    def _find(self, tensor: torch.Tensor) -> _Known | None:
        known = self._known.get(id(tensor))
        return known if known and known.tensor() is tensor else None

    def _add(self, tensor: torch.Tensor, value: Value) -> _Known:
        known = self._known[id(tensor)] = _Known(weakref.ref(tensor), value, storage(tensor))
        return known

    def is_known(self, tensor: torch.Tensor) -> bool:
        return self._find(tensor) is not None or self._cast_state(tensor) is not None

    def value_of(self, tensor: torch.Tensor) -> Value | None:
        known = self._find(tensor)
        return known.value if known else None

    def untouched_state(self, tensor: torch.Tensor) -> tuple[Cell, ...]:
        """The cells that hold it, if it is state that nothing has written to."""
        known = self._find(tensor)
        return known.cells if known and not known.value.memory.writes else ()

    def made(self, tensor: torch.Tensor, value: Value, scope: Scope) -> Value:
        """From now on the tensor is `value`, which the code of `scope` made."""
        known = self._add(tensor, value)
        if not tensor.is_nested:
            self._latest[known.storage] = value, tensor.shape
        scope.hold(value)
        return value

    def received(self, tensor: torch.Tensor, scope: Scope) -> Value:
        """Autograd hands `scope` this gradient. It may hand it the same one twice."""
        known = self._find(tensor)
        return known.value if known and known.value in scope.held else self.made(tensor, Value(), scope)

    def crossed(self, tensor: torch.Tensor, slot: Slot, giver: Scope | None) -> Value:
        """The tensor is stored under `slot`. The model's own inputs have no `giver`."""
        if giver:
            self.used(tensor, giver)
        known = self._find(tensor) or self._add(tensor, Value())
        known.slot, known.copy, known.writes = slot, None, known.value.memory.writes
        return known.value

    def used(self, tensor: torch.Tensor, scope: Scope) -> Value:
        """The tensor's value. If `scope` does not have that, it is first given the events that get it."""
        known = self._find(tensor)
        if not (known and scope.has(known.value)) and (weight := self._cast_state(tensor)) is not None:
            # Autocast casts a weight once, and keeps the result for later calls.
            args, options = (self.used(weight, scope),), {"dtype": tensor.dtype, "device": tensor.device}
            scope.events.append(RecordedOp(internals.CAST, args, options, value := Value(), grad=True))
            return self.made(tensor, value, scope)
        is_new, known = known is None, known or self._add(tensor, Value())
        if not scope.has(known.value):
            scope.events.append(self._fetch(tensor, known, scope.unknown_is_obstacle if is_new else None))
            scope.hold(known.value)
        if known.storage != storage(tensor):
            self._note_new_data(tensor, known, scope)
        return known.value

    def _cast_state(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The parameter of which the tensor is a cast, if it is one."""
        if not tensor.requires_grad or internals.view_base(tensor) is not None:
            return None
        if (node := tensor.grad_fn) is None or node.name() != "ToCopyBackward0":
            return None
        leaf = getattr(node.next_functions[0][0], "variable", None)
        return leaf if leaf is not None and self.untouched_state(leaf) else None

    def _fetch(self, tensor: torch.Tensor, known: _Known, obstacle: str | None) -> Fetch:
        fetch, writes = Fetch(known.value, tensor.device, known.cells), known.value.memory.writes
        if known.writes != writes:
            known.slot, known.copy, known.writes = None, None, writes
        if obstacle and (tensor.dim() or tensor.requires_grad):  # a compiler passes numbers as tensors
            fetch.obstacle = obstacle
        elif known.slot or known.copy is not None:
            fetch.slot, fetch.copy = known.slot, known.copy
        elif writes or not known.cells:
            self._copy_into(fetch, tensor)
            known.copy = fetch.copy
        return fetch

    def _copy_into(self, fetch: Fetch, tensor: torch.Tensor) -> None:
        size = tensor.nbytes if tensors.is_dense(tensor) else 0
        if not tensors.is_readable(tensor) or internals.has_own_dispatch(tensor):
            fetch.obstacle = "it reads a tensor whose values cannot be kept"
        elif size > self._room:
            fetch.obstacle = "what it reads from outside the model is too large to keep"
        else:
            self._room -= size
            with internals.unwatched():
                fetch.copy = tensor.detach().to("cpu", copy=True)

    def _note_new_data(self, tensor: torch.Tensor, known: _Known, scope: Scope) -> None:
        """`tensor.data = other` is no op, so it shows only by its effect."""
        known.storage = storage(tensor)
        source, shape = self._latest.get(known.storage, (None, None))
        if source is None or shape != tensor.shape or not scope.has(source):
            scope.events.append(fetch := Fetch(source := Value(), tensor.device))
            self._copy_into(fetch, tensor)
        scope.events.append(RecordedOp(assign_data, (known.value, source), written=[known.value]))
        known.value.memory.writes += 1

    def forget(self) -> None:
        self._known.clear()
        self._latest.clear()
