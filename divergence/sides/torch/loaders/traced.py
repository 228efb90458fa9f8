"""The shapes and dtypes that a TorchScript model was traced with. The archive keeps those, but no values."""

from __future__ import annotations

import collections
import io
import pickle
import zipfile
from typing import Any

import torch

from divergence.sides.torch import internals


class _Shapes(pickle.Unpickler):
    """Reads tensors as meta tensors, and imports nothing."""

    def persistent_load(self, saved: Any) -> torch.dtype:
        return saved[1]

    def find_class(self, module: str, name: str) -> Any:
        if name.endswith("Storage"):
            return internals.storage_dtype(name)
        if name.startswith("_rebuild_tensor"):
            return lambda dtype, _, shape, *__: torch.empty(shape, dtype=dtype, device="meta")
        if name == "OrderedDict":
            return collections.OrderedDict
        return lambda *items: items[0] if module == "torch.jit._pickle" else items


def inputs(data: bytes) -> tuple[Any, ...]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in archive.namelist():
            if name.endswith("/traced_inputs.pkl"):
                return tuple(_Shapes(archive.open(name)).load().get("forward", ()))
    return ()
