"""Turns a batch as people save it into the arguments of a call, and says what that took."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from divergence.errors import DivergenceError
from divergence.sides.loading.formats import listed
from divergence.sides.torch import trees
from divergence.sides.torch.loaders import arrays
from divergence.sides.torch.loaders.probe import Probe, float_dtypes, is_lazy, signature_of
from divergence.sides.torch.subject import Subject
from divergence.sides.torch.tensors import dtype_name, is_dense
from divergence.sides.torch.trees import Batch

_LABELS = ("y", "label", "labels", "target", "targets")
_WHOLE_DICT = "The batch's dict was passed as one argument."
_NARROW = (torch.int8, torch.int16, torch.int32, torch.uint16, torch.uint32, torch.uint64)


@dataclass(frozen=True)
class BatchReading:
    """One way to understand what was given."""

    batch: Batch
    targets: torch.Tensor | None = None
    notes: list[str] = field(default_factory=list)


def with_tensors(value: Any, notes: list[str]) -> Any:
    """The value with tensors in place of NumPy arrays, and plain dicts in place of other mappings."""
    if isinstance(value, np.ndarray):
        return arrays.to_tensor(value, notes)
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict or (
        isinstance(value, Mapping) and type(value).__module__.startswith(("transformers", "collections"))
    ):
        return {key: with_tensors(item, notes) for key, item in value.items()}
    return type(value)(with_tensors(item, notes) for item in value) if type(value) in (tuple, list) else value


def as_targets(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
    return tensor.detach().cpu().to(tensor.dtype if plain else torch.int64)


def _has_arrays(value: Any) -> bool:
    if isinstance(value, Mapping | tuple | list):
        return any(map(_has_arrays, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, np.ndarray)


def _binds(signature: inspect.Signature, batch: Batch) -> bool:
    try:
        signature.bind(*batch[0], **batch[1])
    except TypeError:
        return False
    return True


def _are_labels(inputs: Any, labels: Any) -> bool:
    first = next((t for _, t in trees.split(inputs)[1]), None)
    if first is None or not isinstance(labels, torch.Tensor | int):
        return False
    return (
        isinstance(labels, int)
        or not labels.dim()
        or labels.shape[:1] == first.shape[:1]
        or labels.numel() == 1
    )


def _arrangements(value: Any, signature: inspect.Signature) -> Iterator[BatchReading]:
    """Ways to make arguments of the value, the documented one first."""
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            yield BatchReading(((), dict(value)))
        key = next((k for k in value if k in _LABELS and k not in signature.parameters), None)
        if key and len(value) > 1 and isinstance(value[key], torch.Tensor):
            note = f"The batch's {key!r} was taken as labels, not as an input."
            for inner in _arrangements({k: item for k, item in value.items() if k != key}, signature):
                yield BatchReading(inner.batch, as_targets(value[key]), [note, *inner.notes])
        if len(value) == 1:
            yield BatchReading(
                (tuple(value.values()), {}),
                notes=[f"The batch's {next(iter(value))!r} is the only argument."],
            )
        yield BatchReading(((value,), {}), notes=[_WHOLE_DICT])
    elif type(value) in (tuple, list):
        if type(value) is tuple:
            yield BatchReading((value, {}))
        if len(value) > 1 and _are_labels(value[0], value[-1]):
            note = "The batch's last item was taken as labels, not as an input."
            for inner in _arrangements(value[0] if len(value) == 2 else tuple(value[:-1]), signature):
                if inner.targets is None:
                    yield BatchReading(
                        inner.batch, as_targets(torch.as_tensor(value[-1])), [note, *inner.notes]
                    )
        if type(value) is list:
            yield BatchReading((tuple(value), {}))
        yield BatchReading(((value,), {}))
    else:
        yield BatchReading(((value,), {}))


def _changed(reading: BatchReading, change: Callable[[torch.Tensor], torch.Tensor]) -> BatchReading:
    notes = []

    def leaf(_: str, tensor: torch.Tensor) -> torch.Tensor:
        new = change(tensor) if is_dense(tensor) else tensor
        if new.dtype != tensor.dtype:
            notes.append(
                f"The batch's {dtype_name(tensor.dtype)} values were converted to {dtype_name(new.dtype)}."
            )
        if new.dim() != tensor.dim():
            notes.append("The batch had no batch dimension, so one was added.")
        return new

    with torch.enable_grad():  # so that a converted tensor keeps requires_grad
        return replace(reading, batch=trees.map_batch(reading.batch, leaf), notes=reading.notes + notes)


def _conversions(reading: BatchReading, dtypes: list[torch.dtype]) -> Iterator[BatchReading]:
    """The reading in the model's dtypes, and then the further changes that might make it run."""

    def usual(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() and dtypes and tensor.dtype not in dtypes:
            return tensor.to(dtypes[0])
        if tensor.dtype == torch.complex128 and dtypes and torch.float64 not in dtypes:
            return tensor.to(torch.complex64)
        return tensor.long() if tensor.dtype in _NARROW else tensor

    def as_ids(tensor: torch.Tensor) -> torch.Tensor:
        whole = tensor.is_floating_point() and bool((tensor.frac() == 0).all())
        return tensor.long() if whole or tensor.dtype == torch.uint8 else usual(tensor)

    def as_floats(tensor: torch.Tensor) -> torch.Tensor:
        counts = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
        return tensor.to(dtypes[0] if dtypes else torch.float32) if counts else usual(tensor)

    typed = [_changed(reading, change) for change in (usual, as_ids, as_floats, lambda tensor: tensor)]
    yield from typed
    for each in typed:
        targets = (
            each.targets if each.targets is None or each.targets.shape[:1] == (1,) else each.targets[None]
        )
        yield replace(_changed(each, lambda tensor: tensor[None]), targets=targets)


class BatchFitter:
    """With `saved`, values come from a file. What code hands over is converted only if it is NumPy's."""

    def __init__(self, subject: Subject, saved: bool, origin: str) -> None:
        self._saved, self._origin, self._probe = saved, origin, Probe(subject)
        self._signature, self._dtypes = signature_of(subject), float_dtypes(subject)
        self._lazy = is_lazy(subject.model)
        self._chosen: tuple[str, ...] = ()  # how the first batch of a sequence was read

    def fit(self, given: Any) -> BatchReading:
        notes: list[str] = []
        value = with_tensors(given, notes)
        convert = self._saved or _has_arrays(given)
        if self._saved and not any(t.numel() for _, t in trees.split(value)[1]):
            raise DivergenceError(
                f"{self._origin} holds no values. Save a tensor: torch.save(x, 'batch.pt')."
            )
        possible = list(_arrangements(value, self._signature))
        readings = [reading for reading in possible if _binds(self._signature, reading.batch)]
        if not readings:
            raise self._misfit(value)
        if type(value) is not list and readings[0] is possible[0] and not convert:
            return readings[0]
        if convert:
            readings = [each for reading in readings for each in _conversions(reading, self._dtypes)]
        chosen = self._choose(readings, value)
        return replace(chosen, notes=list(dict.fromkeys(notes + chosen.notes)))

    def _choose(self, readings: list[BatchReading], value: Any) -> BatchReading:
        """The first that runs. If none does, the comparison itself will say where the likeliest fails."""
        unique: dict[tuple[str, ...], BatchReading] = {}
        for reading in readings:
            unique.setdefault(_identity(reading), reading)
        distinct = list(unique.values())
        runs = (r for r in distinct if len(distinct) == 1 or self._lazy or self._probe.accepts(r.batch))
        chosen = unique.get(self._chosen) or next(runs, None)
        if chosen is None and isinstance(value, Mapping) and _WHOLE_DICT in distinct[0].notes:
            raise self._misfit(value)
        chosen = chosen or distinct[0]
        self._chosen = _identity(chosen)
        return chosen

    def _misfit(self, value: Any) -> DivergenceError:
        if isinstance(value, Mapping):
            held = f"the keys {listed(list(map(str, value)), 6)}"
        else:
            held = f"{len(value)} items" if type(value) in (tuple, list) else "one value"
        takes = listed(list(self._signature.parameters), 8)
        return DivergenceError(
            f"{self._origin} holds {held}, but the model takes ({takes}).\n"
            "Give a tuple of its arguments in order, or a dict by those names."
        )


def _identity(reading: BatchReading) -> tuple[str, ...]:
    leaves = trees.split(reading.batch, trees.map_batch)[1]
    return (*reading.notes, *(path for path, _ in leaves))


def describe(batch: Batch, origin: str) -> str:
    """Where the batch came from, with its shapes and dtypes, in about one line."""
    leaves = [(path, t) for path, t in trees.split(batch, trees.map_batch)[1] if not t.is_nested]
    words = []
    for path, tensor in leaves:
        name, shape = "" if path[:1].isdigit() else f"{path} ", "x".join(map(str, tensor.shape)) or "scalar"
        words.append(f"{name}{shape} {dtype_name(tensor.dtype)}")
    return f"{listed(words, 2) or 'no tensors'}, {origin}"
