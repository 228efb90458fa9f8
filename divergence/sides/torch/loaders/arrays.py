"""Files of plain arrays: .npy, .npz and safetensors. None of them can hold code."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from divergence.errors import DivergenceError
from divergence.sides.torch.loaders.formats import Format, reading

_SAFETENSORS = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
}  # fmt: skip


def read_numpy(path: Path) -> Any:
    """An array; from an archive, a tuple of its unnamed arrays or a dict of its named ones."""
    with reading(path, "a NumPy file"), path.open("rb") as file:
        try:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            named = dict(content)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise DivergenceError(
                f"{path} holds pickled Python objects, not numbers. "
                "Save arrays of one shape each: np.savez('batch.npz', ids=ids, mask=mask)."
            ) from None
    return tuple(named.values()) if list(named) == [f"arr_{i}" for i in range(len(named))] else named


def read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    tensors = {}
    with reading(path, Format.SAFETENSORS.value), path.open("rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
        header = json.loads(file.read(min(length, size)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            dtype = getattr(torch, _SAFETENSORS[entry["dtype"]])
            start, stop = (8 + length + offset for offset in entry["data_offsets"])
            if stop > size or stop - start != math.prod(entry["shape"]) * dtype.itemsize:
                raise ValueError(f"the data of {name} is not all there")
            data = torch.empty(stop - start, dtype=torch.uint8)
            file.seek(start)
            file.readinto(data.numpy().data)
            tensors[name] = data.view(dtype).reshape(entry["shape"])
    return tensors


def to_tensor(array: np.ndarray | np.generic, notes: list[str]) -> torch.Tensor:
    """A copy in this machine's byte order and in C order, whichever way it was saved."""
    array = np.asarray(array)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        raise DivergenceError(
            f"An array holds {array.dtype}, which torch cannot compute on. Save it as numbers."
        )
    if not array.dtype.isnative:
        notes.append("A big-endian array was converted to this machine's byte order.")
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        notes.append("A Fortran-order array was converted to C order.")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
