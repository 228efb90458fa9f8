"""Results and state that are not tensors, as tensors that can be compared like any other."""

from __future__ import annotations

import enum
import hashlib
from typing import Any

import numpy as np
import torch

from divergence.numerics.formats import DTYPES
from divergence.sides.layers import names_a_side

# What describes a side, and so may differ between two sides that compute the same.
_SIDE_OBJECTS = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator, np.dtype)


def carries_no_result(value: Any) -> bool:
    is_side = isinstance(value, _SIDE_OBJECTS) or (isinstance(value, str) and names_a_side(value))
    return value is None or is_side or callable(value)


def as_tensor(value: Any) -> torch.Tensor | None:
    """Numbers as they are, and text as a digest, since it may be private. None for anything else.

    The tensor shares a NumPy array's memory where it can, so that guiding reaches the array.
    """
    if isinstance(value, set | frozenset):
        return _digest(sorted(map(repr, value)))
    if isinstance(value, str | bytes | bytearray | enum.Enum | range | slice):
        return _digest(value)
    array = np.asarray(value)
    if array.dtype.kind in "US" or (
        array.dtype.kind == "O" and all(type(v) in (str, int) for v in array.flat)
    ):
        return _digest(array.tolist())
    if array.dtype.name not in DTYPES or array.dtype.kind not in "biufc":
        return None
    shareable = array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if shareable else array.astype(array.dtype.name, order="C"))


def _digest(value: object) -> torch.Tensor:
    return torch.tensor(
        list(hashlib.sha256(ascii(value).encode()).digest()[:8]), dtype=torch.uint8, device="cpu"
    )
