"""Stands between a Keras model and its layers, and runs one layer as it is or compiled."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from divergence.sides.keras import values
from divergence.sides.keras.keras3 import Layer
from divergence.sides.keras.structure import KerasStructure
from divergence.sides.keras.values import Tensors
from divergence.sides.patching import patched

Arguments = dict[str, Any]  # a call's positional arguments under "0", "1" and so on, then its keywords
# Called as around(name, run, arguments); `run(arguments)` runs the layer itself.
Around = Callable[[str, Callable[[Arguments], Any], Arguments], Any]


@dataclass
class KerasCallPlan:
    """What it takes to make one call again, less the values of its tensors."""

    layer: str
    arguments: Any
    train: bool
    is_leaf: bool  # none of its parts is watched
    layers: Collection[str]  # those that were
    result: Any = None
    loss_holders: dict[str, Layer] = field(default_factory=dict)  # who added each of its losses, by path
    children: list[KerasCallPlan] = field(default_factory=list)


def unpacked(arguments: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = tuple(value for name, value in arguments.items() if name.isdigit())
    return positional, {name: value for name, value in arguments.items() if not name.isdigit()}


@contextmanager
def intercepted(
    structure: KerasStructure, layers: Collection[str], around: Around
) -> Iterator[Callable[[Layer, Arguments], Any]]:
    """Route this thread's calls of these layers through `around`. Gives a function that calls past it."""
    kind, thread = structure.api.keras.layers.Layer, threading.get_ident()
    call = kind.__call__

    def run(layer: Layer, arguments: Arguments) -> Any:
        args, kwargs = unpacked(arguments)
        return call(layer, *args, **kwargs)

    def wrapper(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        name = structure.names.get(id(layer))
        if not name or name not in layers or threading.get_ident() != thread:
            return call(layer, *args, **kwargs)
        arguments = {**{str(position): value for position, value in enumerate(args)}, **kwargs}
        return around(name, functools.partial(run, layer), arguments)

    with patched(kind, "__call__", functools.wraps(call)(structure.backend.untraced(wrapper))):
        yield run


def can_compile(structure: KerasStructure, name: str, tensors: Tensors) -> bool:
    members = structure.api.family(structure.layers[name])
    has_text = any(path.endswith(values.TEXT) for path in tensors)
    return not has_text and all(getattr(member, "supports_jit", True) for member in members)


def run_compiled(
    structure: KerasStructure, name: str, run: Callable[[Tensors], Any], tensors: Tensors
) -> Any:
    """`run(tensors)` through XLA. Masks, written variables and added losses come out as results."""
    api, family = structure.api, structure.family(name)
    cells = [cell for slot, cell in structure.cells.items() if slot.layer in family]
    # TensorFlow's own variables are written in place, and its backward pass runs the function again.
    held = (cell.get() for cell in cells if not structure.backend.is_tensor(cell.get()))
    variables = [(variable, variable.read_value()) for variable in held]
    cells = [cell for cell in cells if structure.backend.is_tensor(cell.get())]
    seeds = [cell for slot, cell in structure.seeds.items() if slot.layer in family]
    members, before = api.family(structure.layers[name]), [cell.get() for cell in cells + seeds]
    traced: list[Any] = []
    in_loops = api.looped_parts(structure.layers[name])  # their losses cannot leave a compiled loop

    def function(given: list[Any], weights: list[Any]) -> tuple[Tensors, dict[int, Any], list[list[Any]]]:
        for variable, start in variables:
            variable.assign(start)
        for cell, weight in zip(cells, weights):
            cell.set(weight)
        known = [{id(loss) for loss in api.added_losses(member)} for member in members]
        skeleton, results, _ = values.split(api, run(dict(zip(tensors, given))))
        traced[:] = skeleton, list(results)
        held = weights + before[len(cells) :]
        written = {n: cell.get() for n, cell in enumerate(cells + seeds) if cell.get() is not held[n]}
        added = []
        for member, old in zip(members, known):
            losses = api.added_losses(member)
            added.append([loss for loss in losses if id(loss) not in old and id(member) not in in_loops])
            losses[:] = [loss for loss in losses if id(loss) in old]
        return results, written, added

    try:
        compiled = structure.backend.compiled(structure.backend.untraced(function))
        results, written, added = compiled(list(tensors.values()), before[: len(cells)])
    finally:
        for cell, value in zip(cells + seeds, before):
            cell.set(value)
    for number, value in written.items():
        (cells + seeds)[number].set(value)
    for member, losses in zip(members, added):
        api.added_losses(member).extend(losses)
    return values.join(api, traced[0], {path: results[path] for path in traced[1]})
