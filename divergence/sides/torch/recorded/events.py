"""What a call of a model did, as one flat list of events. They refer to tensors, and hold none of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.node import map_aggregate

from divergence.sides.torch.subject import Cell
from divergence.terms import Slot
from divergence.trace.schema import Call


class Value:
    """Stands for one tensor, also after it is changed in place. Views share their base's `memory`."""

    __slots__ = ("_base", "writes")

    def __init__(self, view_of: Value | None = None) -> None:
        self._base = view_of and view_of.memory
        self.writes = 0  # of a `memory`: how many ops have written to it

    @property
    def memory(self) -> Value:
        return self._base or self


@dataclass(eq=False, slots=True)
class RecordedOp:
    """One ATen op, or one function of torch. Its arguments have a `Value` in place of each tensor."""

    function: Any  # a string names a method of the first argument
    args: Any = ()
    kwargs: Any = field(default_factory=dict)
    results: Any = None  # nested as the function returns them
    written: list[Value] = field(default_factory=list)
    grad: bool = False
    autocast: tuple[str, torch.dtype] | None = None  # device type and dtype. Most ops run below autocast
    source: str | None = None  # the line of the user's code
    obstacle: str | None = None  # why it cannot be replayed
    is_always_needed: bool = False  # even if nothing reads its results
    allocates: bool = False  # it gives memory that is yet to be filled
    strides: tuple[tuple[int, ...], int] | None = None  # with the offset: its operand's, if it relies on them
    options: dict[str, Any] | None = None  # what its general form needs to know beyond its arguments


@dataclass(eq=False, slots=True)
class Fetch:
    """Where to get a tensor that a call uses, if it neither made it nor was handed it.

    Its values are those of `slot` or `copy`. State has `cells`, and needs neither until it is written to.
    """

    value: Value
    device: torch.device
    cells: tuple[Cell, ...] = ()
    slot: Slot | None = None  # where it last crossed a layer boundary
    copy: torch.Tensor | None = None
    obstacle: str | None = None


@dataclass(eq=False, slots=True)
class Enter:
    """A layer call begins."""

    call: Call
    inputs: dict[str, Value]  # by path
    has_hooks: bool = False


@dataclass(eq=False, slots=True)
class Exit:
    """The innermost layer call ends."""

    outputs: dict[str, Value]


@dataclass(eq=False, slots=True)
class CustomBackward:
    """An `autograd.Function` has just run forward. `events` is what its backward pass went on to do."""

    inputs: list[Value | None]  # its tensor arguments, with None for those that need no gradient
    computed: list[Value]  # its differentiable results, as its forward ops left them
    outputs: list[Value]  # the same, once they lead back to this function
    events: list[Event] = field(default_factory=list)
    output_gradients: list[Value | None] = field(default_factory=list)
    input_gradients: list[Value | None] = field(default_factory=list)
    saved: list[Value] = field(default_factory=list)  # what `events` use of the forward pass


Event = RecordedOp | Fetch | Enter | Exit | CustomBackward


def values_in(nested: Any) -> Iterator[Value]:
    found: list[Any] = []
    map_aggregate(nested, found.append)
    return (item for item in found if isinstance(item, Value))


def replace_values(nested: Any, change: Callable[[Value], Any]) -> Any:
    return map_aggregate(nested, lambda item: change(item) if isinstance(item, Value) else item)


def used_by(event: Event) -> list[Value]:
    if isinstance(event, RecordedOp):
        return list(values_in((event.args, event.kwargs)))
    if isinstance(event, CustomBackward):
        return [*values_in(event.inputs), *event.computed, *event.saved]
    if isinstance(event, Fetch):
        return [event.value]
    return list((event.inputs if isinstance(event, Enter) else event.outputs).values())


def made_by(event: Event) -> list[Value]:
    if isinstance(event, RecordedOp):
        return list(values_in(event.results))
    return event.outputs if isinstance(event, CustomBackward) else []
