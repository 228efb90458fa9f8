"""Tensors from plain arrays: safetensors files, and NumPy's."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import torch

from divergence.errors import DivergenceError
from divergence.sides.loading.formats import FileFormat, reading


def read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        from safetensors.torch import load_file
    except ImportError:  # in the environment of a side with python=
        raise DivergenceError(f"{path} needs safetensors. Install it for {sys.executable}.") from None
    with reading(path, FileFormat.SAFETENSORS.value):
        return load_file(path)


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
