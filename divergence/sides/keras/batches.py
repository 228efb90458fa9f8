"""A Keras model's batch: read, fitted to its inputs, and held as arrays by path."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from divergence.errors import DivergenceError
from divergence.numerics import seeded
from divergence.numerics.formats import DTYPES, Array, format_of
from divergence.sides.keras import values
from divergence.sides.keras.structure import KerasStructure
from divergence.sides.loading import code
from divergence.sides.loading.data import as_numpy
from divergence.sides.loading.formats import listed
from divergence.sides.taped.program import Batch
from divergence.terms import Role, Slot

_LABELS = ("y", "label", "labels", "target", "targets")
_MOST_BATCHES = 1000


def declared_inputs(structure: KerasStructure) -> list[Any]:
    inputs = structure.api.input_structure(structure.model)
    return [] if inputs is None else structure.api.flatten(inputs)


def packed(structure: KerasStructure, parts: Mapping[str, Any]) -> Any:
    """The model's one argument, from its parts by path."""
    if not (declared := declared_inputs(structure)):
        return nested(parts)
    if len(parts) != len(declared):
        raise DivergenceError(
            f"The model takes {len(declared)} inputs, and the batch has {len(parts)}. "
            "If the batch is a trace's, record that again in full, from this model."
        )
    return structure.api.pack(structure.api.input_structure(structure.model), list(parts.values()))


def nested(parts: Mapping[str, Any]) -> Any:
    """The lists and dicts that `flattened` took apart."""

    def built(items: list[tuple[list[str], Any]]) -> Any:
        if not items[0][0]:
            return items[0][1]
        keys = dict.fromkeys(path[0] for path, _ in items)
        inner = {key: built([(path[1:], part) for path, part in items if path[0] == key]) for key in keys}
        if all(key.isdigit() for key in inner):
            return list(inner.values())
        return {unquote(key): part for key, part in inner.items()}

    whole = built([(path.removesuffix(values.TEXT).split("."), part) for path, part in parts.items()])
    return whole[0] if isinstance(whole, list) and len(whole) == 1 else whole


def _is_one_array(value: Any) -> bool:
    """Lists of numbers or of strings are, but not lists of arrays."""
    if isinstance(value, list):
        return bool(value) and all(
            _is_one_array(item) if isinstance(item, list) else np.isscalar(item) for item in value
        )
    return not isinstance(value, tuple | Mapping)


def flattened(value: Any) -> dict[str, Any]:
    """Its arrays by path. A lone array is at "0", so the one in a list of one is at "0.0"."""
    if _is_one_array(value) or (isinstance(value, list | tuple) and len(value) == 1):
        value = (value,)
    return dict(_parts(value, ()))


def _parts(container: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for key, part in container.items() if isinstance(container, Mapping) else enumerate(container):
        if not _is_one_array(part):
            yield from _parts(part, (*path, _word(key)))
        elif part is not None:
            yield ".".join((*path, _word(key))), part


def _word(key: Any) -> str:
    """A key as a part of a path, where dots separate and plain digits are a position."""
    word = quote(str(key), safe="").replace(".", "%2E")
    return f"%{ord(word[0]):X}{word[1:]}" if isinstance(key, str) and word.isdigit() else word


def as_entry(role: Role, path: str, array: np.ndarray, name: str) -> tuple[Slot, Array]:
    is_text = array.dtype.kind in "US" or (
        array.dtype == object and all(isinstance(s, str | bytes) for s in array.flat)
    )
    if is_text:
        return Slot("", 0, role, path + values.TEXT), values.text_as_array(array)
    if array.dtype.name not in DTYPES:
        raise DivergenceError(f"{name} holds {array.dtype}, not numbers or strings. Give dense arrays.")
    return Slot("", 0, role, path), Array.of(array)


class KerasBatchFitter:
    """Reads what the user gave as a batch for the model. `notes` gets every conversion."""

    def __init__(self, structure: KerasStructure, notes: list[str], name: str = "The batch") -> None:
        self._structure, self._notes, self._name = structure, notes, name
        self._declared = declared_inputs(structure)

    def _note(self, note: str) -> None:
        self._notes += [] if note in self._notes else [note]

    def fit(self, value: Any, with_labels: bool = True) -> Batch:
        x, y = self._without_labels(value) if with_labels else (value, None)
        parts = self._by_position(x) if self._declared else flattened(x)
        if not parts:
            raise DivergenceError(f"{self._name} holds no array. Give one for each of the model's inputs.")
        declared = self._declared or [None] * len(parts)
        batch = dict(
            as_entry("batch", path, self._converted(as_numpy(part), wanted), self._name)
            for (path, part), wanted in zip(parts.items(), declared)
        )
        if y is not None:
            self._note("The labels in the batch are not passed to the model; --steps takes them as targets.")
            batch.update([as_entry("target", "", as_numpy(y), self._name)])
        return batch

    def _without_labels(self, value: Any) -> tuple[Any, Any]:
        if isinstance(value, Mapping):
            key = next((key for key in _LABELS if key in value and key not in self._names()), None)
            return {k: v for k, v in value.items() if k != key}, value.get(key)
        if isinstance(value, tuple) and len(value) == 1:  # as Keras takes (x,)
            return value[0], None
        if _is_one_array(value) or not self._declared or len(value) < 2 or not _is_one_array(value[-1]):
            return value, None
        if len(flattened(value[:-1])) == len(self._declared):
            return value[0] if len(value) == 2 else value[:-1], value[-1]
        return value, None

    def _names(self) -> list[str]:
        """What each input is called: its key if the model takes a dict, else its own name."""
        given = self._structure.api.input_structure(self._structure.model)
        keys = {id(tensor): key for key, tensor in given.items()} if isinstance(given, Mapping) else {}
        return [keys.get(id(tensor), tensor.name) for tensor in self._declared]

    def _by_position(self, x: Any) -> dict[str, Any]:
        names = self._names()
        if isinstance(x, Mapping) and set(names) <= set(x):
            parts = [x[name] for name in names]
            if unused := [str(key) for key in x if key not in names]:
                self._note(f"The model has no input named {listed(unused)}; that was left out.")
        elif isinstance(x, Mapping) and len(names) > 1:
            raise DivergenceError(
                f"{self._name} has the keys {listed(list(map(str, x)), 8)}. Name them as the model's inputs: "
                f"{listed(names, 8)}."
            )
        else:
            parts = list(flattened(x).values())
        if len(parts) != len(names):
            raise DivergenceError(
                f"{self._name} holds {len(parts)} arrays. Give one for each input: {listed(names, 8)}."
            )
        return {str(position): part for position, part in enumerate(parts)}

    def _converted(self, array: np.ndarray, declared: Any) -> np.ndarray:
        wanted = "float32" if declared is None else values.dtype_name(declared)
        if declared is not None and array.ndim == len(declared.shape) - 1:
            sizes = zip(declared.shape[1:], (*array.shape[1:], 1))
            lacks_last = array.ndim and declared.shape[-1] == 1 and all(a in (None, b) for a, b in sizes)
            self._note(
                "The batch was given a last axis of 1." if lacks_last else "One sample became a batch of one."
            )
            array = array[..., None] if lacks_last else array[None]
        is_float, wants_float = array.dtype.kind == "f", bool(format_of(wanted))
        wanted = "float32" if wanted == "bfloat16" else wanted
        is_lossless = (
            array.dtype.kind in "iuf" and wanted in DTYPES and np.array_equal(array.astype(wanted), array)
        )
        if array.dtype.name != wanted and (is_float if wants_float else is_lossless):
            self._note(f"The batch's {array.dtype} became {wanted}.")
            return array.astype(wanted)
        return array

    def sequence(self, value: Any) -> list[Batch]:
        """`--batches`: a list, a dataset, or arrays stacked along a first axis."""
        stacked = (
            list(value.values()) if isinstance(value, Mapping) else value if type(value) is tuple else []
        )
        if stacked and all(getattr(part, "ndim", 0) for part in stacked):
            if len({len(part) for part in stacked}) > 1:
                raise DivergenceError(f"{self._name} differ in number. Save one of each array for each step.")
            value = [dict(zip(value, row)) if isinstance(value, Mapping) else row for row in zip(*stacked)]
        if (
            not isinstance(value, Iterable)
            or isinstance(value, Mapping | str)
            or getattr(value, "ndim", 1) == 0
        ):
            raise DivergenceError(f"{self._name} are no sequence. Give a list, a dataset or stacked arrays.")
        with code.running("Reading the batches"):
            items = list(itertools.islice(value, _MOST_BATCHES))
        if not items:
            raise DivergenceError(f"{self._name} are empty. Give a list of at least one.")
        return [self.fit(item) for item in items]


def describe(batch: Batch, origin: str) -> str:
    parts = [
        f"{list(array.shape[:-1])} text"
        if slot.path.endswith(values.TEXT)
        else f"{list(array.shape)} {array.dtype}"
        for slot, array in batch.items()
        if slot.role == "batch"
    ]
    return f"{listed(parts, 4)}, {origin}"


def seeded_inputs(structure: KerasStructure, shape: tuple[int, ...] | None) -> Any:
    """For the inputs that the model declares, or for the shape that it was built with."""
    built = structure.api.built_shape(structure.model)
    declared = [(given, tuple(given.shape), values.dtype_name(given)) for given in declared_inputs(structure)]
    if not declared and (shape or (built and not isinstance(built[-1], list | tuple))):
        declared = [(None, shape or tuple(built), "float32")]
    if not declared:
        raise DivergenceError(
            "The model declares no inputs, so its batch cannot be inferred. Add --shape or --input."
        )
    inputs = []
    for position, (given, sizes, dtype) in enumerate(declared):
        rows = shape[0] if shape else sizes[0] or 4
        free = shape[1] if shape and len(shape) > 1 else 64 if len(sizes) == 4 else 16
        sizes = shape if shape and not position else (rows, *(size or free for size in sizes[1:]))
        key, readers = f"batch/{position}", _readers(structure, given)
        table = next((layer.input_dim for layer in readers if type(layer).__name__ == "Embedding"), None)
        if dtype == "string":
            inputs.append(_sentences(key, sizes, readers))
        elif table or not format_of(dtype):
            inputs.append(
                seeded.integers(key, sizes, 0, table or 2).astype(bool if dtype == "bool" else "int32")
            )
        else:
            inputs.append(seeded.normal(key, sizes))
    return inputs if len(inputs) > 1 else inputs[0]


def _readers(structure: KerasStructure, given: Any) -> list[Any]:
    """The layers that an input goes to, with their parts."""
    first = list(structure.layers.values())[1:2] if given is None else structure.api.readers(given)
    layers = [layer for layer in first if isinstance(layer, structure.api.keras.layers.Layer)]
    return [member for layer in layers for member in structure.api.family(layer)]


def _sentences(key: str, shape: tuple[int, ...], readers: list[Any]) -> np.ndarray:
    reader = next((layer for layer in readers if hasattr(layer, "get_vocabulary")), None)
    words = np.array([word for word in reader.get_vocabulary() if word] if reader else ["word"], dtype=object)
    length = 8 if type(reader).__name__ == "TextVectorization" else 1
    chosen = words[seeded.integers(key, (*shape, length), 0, len(words))].reshape(-1, length)
    return np.array([" ".join(row) for row in chosen], dtype=object).reshape(shape)
