"""Reads the tensors that another runtime saved. No code from these files runs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from divergence.errors import DivergenceError
from divergence.numerics.formats import Array
from divergence.sides.loading.formats import FileFormat, identify
from divergence.sides.loading.numpy_files import read_numpy
from divergence.trace.schema import Store, Stored

_FORMATS = (
    FileFormat.NPY,
    FileFormat.NPZ,
    FileFormat.SAFETENSORS,
    FileFormat.TORCH,
    FileFormat.LEGACY,
    FileFormat.PICKLE,
)
_SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".pkl")
_HOW = "Save the tensors as a folder of .npy files, an .npz or safetensors file, or a dict with torch.save."


def is_dump(path: Path) -> bool:
    """Anything else is for the reader of traces to take or refuse."""
    try:
        return path.is_dir() or identify(path) in _FORMATS
    except DivergenceError:
        return False


def files_of(path: Path) -> list[Path]:
    """Hidden files are left out: macOS puts one beside each file that it copies."""
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file())
    return [file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)]


def read(path: Path, store: Store) -> dict[str, Stored]:
    """By name, with `layer2` before `layer10`."""
    found = {}
    for file in files_of(path):
        name = file.relative_to(path).with_suffix("").as_posix() if path.is_dir() else ""
        for key, array in _tensors(_content(file), name):
            found[file.name if key in found else key or file.stem] = store.put(array, "output")
    if not found:
        raise DivergenceError(f"{path} holds no tensor. {_HOW}")
    return {
        name: found[name] for name in sorted(found, key=lambda n: re.sub(r"\d+", lambda m: m[0].zfill(12), n))
    }


def _content(file: Path) -> Any:
    if (kind := identify(file)) not in _FORMATS:
        raise DivergenceError(f"{file} is {kind.value}, not a dump of tensors. {_HOW}")
    if kind in (FileFormat.NPY, FileFormat.NPZ):
        content = read_numpy(file)
        return (
            {f"arr_{n}": array for n, array in enumerate(content)} if isinstance(content, tuple) else content
        )
    from divergence.sides.torch.loaders import models

    try:
        return models.read_data(file, kind, False)
    except DivergenceError as error:
        if "--trust" not in str(error):
            raise
        raise DivergenceError(f"{str(error).splitlines()[0]}\n{_HOW}") from None


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Array]]:
    """Whatever else it holds, such as a version or a list of tokens, is left out."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, np.ndarray) and value.dtype == "V2":  # as NumPy saves JAX's bfloat16
        yield name, Array("bfloat16", np.asarray(value, order="C").view(np.uint16))
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.dtype.char not in "gG":
        yield name, Array.of(value.astype(value.dtype.newbyteorder("=")))
    elif hasattr(value, "detach"):
        from divergence.sides.torch import tensors

        yield from [(name, tensors.to_array(value))] if tensors.is_readable(value) else []
