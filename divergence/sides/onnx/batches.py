"""A batch for an ONNX model: by the names of its inputs where it has them, else in their order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import helper

from divergence.errors import DivergenceError
from divergence.numerics import seeded
from divergence.numerics.formats import Array
from divergence.sides.loading.data import as_numpy, read_data
from divergence.sides.loading.formats import listed
from divergence.sides.taped.program import Batch
from divergence.spec import Source
from divergence.terms import Slot


def _dtype(declared: Any) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)


def _sizes(declared: Any) -> list[int]:
    """A size that is free is 0."""
    return [max(size.dim_value, 0) for size in declared.type.tensor_type.shape.dim]


def of_source(source: Source, inputs: list[Any], is_needed: bool) -> tuple[Batch, str]:
    if source.text or source.image or source.audio:
        raise DivergenceError(
            "An ONNX file has no tokenizer. Name the Hugging Face model first, or use --input."
        )
    if source.input:
        value, origin = read_data(source.input, source.trust)
        parts = (
            value
            if isinstance(value, Mapping)
            else dict(enumerate(value if isinstance(value, tuple | list) else [value]))
        )
        given = {Slot("", 0, "batch", str(path)): Array.of(as_numpy(part)) for path, part in parts.items()}
        arrays, origin = [array for _, array in fitted(given, inputs).values()], f"from {origin}"
    elif is_needed or source.shape:
        arrays = [_seeded(position, declared, source.shape) for position, declared in enumerate(inputs)]
        origin = "seeded from --shape" if source.shape else "inferred and seeded"
    else:
        return {}, ""
    batch = {Slot("", 0, "batch", str(position)): Array.of(array) for position, array in enumerate(arrays)}
    return batch, f"{listed([f'{list(array.shape)} {array.dtype}' for array in arrays], 4)}, {origin}"


def _seeded(position: int, declared: Any, shape: tuple[int, ...] | None) -> np.ndarray:
    own, dtype, key = _sizes(declared), _dtype(declared), f"batch/{position}"
    free = (
        shape
        if shape and len(shape) == len(own)
        else [shape[0] if shape else 4, *[64 if len(own) == 4 else 16] * len(own)]
    )
    sizes = shape if shape and not position else [size or other for size, other in zip(own, free)]
    if "mask" in declared.name and dtype.kind != "f":
        return np.ones(sizes, dtype)
    return (seeded.normal(key, sizes) if dtype.kind == "f" else seeded.integers(key, sizes, 0, 2)).astype(
        dtype
    )


def fitted(batch: Batch, inputs: list[Any]) -> dict[str, tuple[str, np.ndarray]]:
    """For each input's name: the path that it has in the batch, and its values in its own dtype."""
    given, names = (
        {s.path: array for s, array in batch.items() if s.role == "batch"},
        [v.name for v in inputs],
    )
    if set(names) <= set(given):
        paths = names
    elif len(given) == len(names) and not set(names) & set(given):
        paths = list(given)
    else:
        raise DivergenceError(
            f"The ONNX model takes {listed(names, 8)}, "
            f"and the batch has {listed(list(given), 8) or 'nothing'}. "
            "Give one array for each, under those names or in that order."
        )
    found = {}
    for declared, path in zip(inputs, paths):
        array, sizes = given[path].values(), _sizes(declared)
        is_declared = declared.type.tensor_type.HasField("shape")
        if is_declared and (
            len(sizes) != array.ndim or any(size not in (0, n) for size, n in zip(sizes, array.shape))
        ):
            wanted = ",".join(str(size or "N") for size in sizes)
            raise DivergenceError(
                f"The ONNX model takes {declared.name} in the shape {wanted}, "
                f"and the batch has {list(array.shape)}. "
                "Give a batch of that shape with --shape or --input, or export it with dynamic sizes."
            )
        found[declared.name] = path, array.astype(_dtype(declared))
    return found
