"""Notices the state that a pass writes, and takes its writes to parameters back."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from divergence.numerics.formats import coarsest
from divergence.numerics.limits import Limit
from divergence.numerics.measure import measure, same_bits
from divergence.sides.torch import attributes, internals, resting, tensors
from divergence.sides.torch.on_demand import origin
from divergence.sides.torch.subject import Placement, Subject
from divergence.trace.schema import state_name

_FEW_ELEMENTS = 1 << 16


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether it is on a device that builds a graph, where a storage says nothing about a tensor's values."""
    return not (tensor.is_cpu or tensor.is_meta or resting.has_plain_memory(tensor.device))


def storage(tensor: torch.Tensor) -> int:
    return internals.storage_id(origin(tensor)) if tensors.is_dense(tensor) else id(tensor)


class Written(NamedTuple):
    name: str
    value: Any
    has_same_values: bool


class Writes:
    def __init__(self, subject: Subject, state: Placement) -> None:
        self._subject = subject
        self._counts: Counter[int] = Counter()  # in-place writes, by storage
        self._known: dict[str, tuple[Any, object]] = {}  # by name: the value, and what shows a change in it
        self._glances: dict[str, list[int] | None] = {}
        self._parameters = [(t, t.data) for t in state.values() if isinstance(t, nn.Parameter)]
        self._first_data = {id(parameter): data for parameter, data in self._parameters}
        self._unsaved: dict[int, list[torch.Tensor]] = {}
        for _, data in self._parameters:
            self._unsaved.setdefault(storage(data), []).append(data)
        self._saved: dict[int, torch.Tensor] = {}  # earlier values, by the id of a parameter's data

    def protect(self, tensor: torch.Tensor) -> None:
        """Keep a parameter's values before they are written to: sides share that memory with the model."""
        with internals.unwatched():
            self._saved.update((id(data), data.clone()) for data in self._unsaved.pop(storage(tensor), []))

    def in_place(self, tensor: torch.Tensor) -> None:
        """Call it before an op writes to the tensor."""
        self.protect(tensor)
        self._counts[storage(tensor)] += 1

    @contextmanager
    def unseen(self, state: list[torch.Tensor]) -> Iterator[None]:
        """Around code whose ops are not watched: finds its writes to this state by their effect."""
        with internals.unwatched():
            before = {id(t): (t, t.detach().clone()) for t in state if tensors.is_dense(t)}
        try:
            yield
        finally:
            with internals.unwatched():
                for tensor, old in before.values():
                    if not same_bits(tensors.to_array(tensor), tensors.to_array(old)):
                        self._saved.update(
                            (id(data), old) for data in self._unsaved.pop(storage(tensor), [])[:1]
                        )
                        self._counts[storage(tensor)] += 1

    def version(self, tensor: torch.Tensor) -> int | None:
        """A number that changes when the tensor is written to, also through `.data`, if there is one."""
        own = internals.version(tensor) if tensors.is_readable(tensor) else None
        return None if own is None else own + self._counts[storage(tensor)] + storage(tensor)

    def since_last_look(self, layers: list[str], numbers: bool = False) -> list[Written]:
        """These layers' new or changed state. Python's numbers count only with `numbers`."""
        changed = []
        for layer in layers:
            if (glance := self._glance(layer)) and glance == self._glances.get(layer):
                continue
            self._glances[layer] = glance
            for name, value in self._held(layer):
                old, old_mark = self._known.get(name, (None, None))
                self._known[name] = value, (mark := self._mark(layer, value))
                counts = numbers or isinstance(value, torch.Tensor | np.ndarray | np.generic)
                if mark != old_mark and counts:
                    before = self._first_data.get(id(old), old)
                    changed.append(Written(name, value, _has_same_values(before, value)))
        return changed

    def take_as_they_are(self, changed: list[torch.Tensor]) -> None:
        """What has happened to these tensors was no work of the model's."""
        ids = set(map(id, changed))
        for name, (value, _) in self._known.items():
            if id(value) in ids:
                self._known[name] = (
                    value,
                    self._mark(self._subject.cells[name].layer if name in self._subject.cells else "", value),
                )

    def _glance(self, layer: str) -> list[int] | None:
        """A quick stand-in for all the marks of one of torch's own layers, if it keeps nothing nested."""
        module = self._subject.layers[layer]
        held = (
            attributes.flat_values(module) if type(module).__module__.startswith("torch.nn.modules") else None
        )
        if held is None or any(isinstance(value, torch.Tensor) and is_lazy(value) for value in held):
            return None
        places = [storage(value) for value in held if isinstance(value, torch.Tensor)]
        return [*map(id, held), *places, *(self._counts[place] for place in places)]

    def _mark(self, layer: str, value: Any) -> object:
        """Something that changes whenever the value does."""
        if isinstance(value, np.ndarray):
            return id(value), value.nbytes <= attributes.LARGEST_ARRAY and zlib.crc32(value.tobytes())
        if not isinstance(value, torch.Tensor):
            return repr(value)
        if is_lazy(value):  # its storage may change by itself, and stay as it is when the values change
            is_small = not value.requires_grad and value.numel() <= _FEW_ELEMENTS
            contents = is_small and zlib.crc32(tensors.to_array(value).bytes().data)
            return id(value), self._counts[storage(value)], contents
        # No op shows a write through `.numpy()`, which only the user's own code would make.
        exposed = value.is_cpu and not value.requires_grad and value.numel() <= _FEW_ELEMENTS
        exposed = exposed and not type(self._subject.layers[layer]).__module__.startswith("torch.")
        contents = exposed and zlib.crc32(tensors.to_array(value).bytes().data)
        return id(value), storage(value), self._counts[storage(value)], contents

    def _held(self, layer: str) -> list[tuple[str, Any]]:
        module = self._subject.layers[layer]
        plain = attributes.places(module, float | int | np.generic | np.ndarray)
        found = {state_name(layer, path): holder[key] for path, holder, key in plain}
        found.update((cell.name, cell.get()) for cell in self._subject.cells_of(layer))
        return [(name, value) for name, value in found.items() if not nn.parameter.is_lazy(value)]

    def forget(self) -> None:
        self._known, self._saved, self._parameters, self._unsaved = {}, {}, [], {}
        self._first_data.clear()
        self._glances.clear()

    def undo(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Put the parameters back. Gives each one that was written, with the values that the pass left."""
        written: list[tuple[torch.Tensor, torch.Tensor]] = []
        for parameter, data in self._parameters:
            before = self._saved.pop(id(data), None)
            if before is not None or (tensors.is_dense(data) and storage(parameter) != storage(data)):
                written.append((parameter, parameter.detach().clone()))
                parameter.data = data
            if before is not None:
                tensors.overwrite(data, before)
        self._known.clear()
        self._glances.clear()
        return written


def _has_same_values(old: Any, new: Any) -> bool:
    """As when a cache follows its input to another device, or `weight_norm` computes its weight again."""
    if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
        return False
    if old.shape != new.shape or storage(old) == storage(new):  # what it held is gone
        return False
    a, b = tensors.to_array(old), tensors.to_array(new)
    return Limit.nominal(coarsest([a.dtype, b.dtype])).admits(measure(a, b))
