"""Takes apart what Keras layers pass to each other, into tensors by path, and puts it together again."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from divergence.numerics.formats import Array
from divergence.sides.keras.backends import Backend, Tensor
from divergence.sides.keras.keras3 import Keras3
from divergence.terms import MASK_OF

TEXT = ":text"  # ends the path of strings, which are held as rows of UTF-8 bytes
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class KerasTensorPlaceholder:
    """Stands where a tensor was."""

    path: str


def dtype_name(tensor: Any) -> str:
    return str(getattr(tensor.dtype, "name", tensor.dtype)).removeprefix("torch.")


def mapped(value: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    """The same lists, tuples and dicts, with `change(path, part)` in place of everything else."""

    def child(key: object, item: Any) -> Any:
        return mapped(item, change, f"{path}.{key}" if path else str(key))

    if isinstance(value, Mapping):
        return {key: child(key, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(child(*item) for item in enumerate(value))
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(child(*item) for item in enumerate(value))
    return change(path, value)


def split(api: Keras3, value: Any) -> tuple[Any, Tensors, list[tuple[str, Any]]]:
    """A skeleton with holes, the tensors that fill them with their masks, and whatever else is in it."""
    tensors: Tensors = {}
    others: list[tuple[str, Any]] = []

    def cut(path: str, part: Any) -> Any:
        if not api.backend.is_tensor(part):
            others.append((path, part))
            return part
        path += TEXT if dtype_name(part) == "string" else ""
        tensors[path] = part
        if api.backend.is_tensor(mask := api.mask_of(part)):
            tensors[MASK_OF + path] = mask
        return KerasTensorPlaceholder(path)

    return mapped(value, cut), tensors, others


def join(api: Keras3, skeleton: Any, tensors: Tensors) -> Any:
    def fill(_: str, part: Any) -> Any:
        if not isinstance(part, KerasTensorPlaceholder):
            return part
        if (mask := tensors.get(MASK_OF + part.path)) is not None:
            api.set_mask(tensors[part.path], mask)
        return tensors[part.path]

    return mapped(skeleton, fill)


def text_as_array(text: Any) -> Array:
    strings = np.asarray(text, dtype=object)
    encoded = np.array([s.encode() if isinstance(s, str) else s for s in strings.flat], dtype=bytes)
    return Array.of(encoded.view(np.uint8).reshape(*strings.shape, encoded.itemsize))


def read(backend: Backend, path: str, tensor: Tensor) -> Array:
    return text_as_array(tensor.numpy()) if path.endswith(TEXT) else backend.to_array(tensor)


def make(backend: Backend, path: str, array: Array) -> Tensor:
    if not path.endswith(TEXT):
        return backend.from_array(array)
    strings = array.data.view(f"S{array.shape[-1]}").reshape(array.shape[:-1])
    tensorflow = sys.modules["tensorflow"]  # the only back end with strings
    return tensorflow.constant(strings.astype(object), tensorflow.string)
