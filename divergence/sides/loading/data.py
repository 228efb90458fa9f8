"""Batches and targets as NumPy arrays, for the frameworks that are not torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from divergence.sides.loading import code
from divergence.sides.loading.formats import FileFormat, identify
from divergence.sides.loading.numpy_files import read_numpy


def read_data(text: str, trust: bool = False) -> tuple[Any, str]:
    """What a file or a code reference gives, and its name without folders."""
    if reference := code.CodeReference.parse(text):
        return code.evaluate(reference), reference.short
    path = Path(text).expanduser()
    if identify(path) in (FileFormat.NPY, FileFormat.NPZ):
        return read_numpy(path), path.name
    from divergence.sides.torch.loaders import read_value

    return read_value(text, trust)[0], path.name


def as_numpy(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # torch's, which may be on any device
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    array = np.array(value)
    return array.astype(array.dtype.newbyteorder("="), order="C") if array.dtype.kind in "biufc" else array
