"""Tells what a file is from its content. The suffix is never consulted."""

from __future__ import annotations

import enum
import os
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from divergence.errors import DivergenceError, summary
from divergence.sides.loading.frameworks import Framework
from divergence.trace.schema import FORMAT

_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_COPY_AGAIN = "Copy or download it again."
USE_A_DUMP = (
    "Save some of its tensors, and compare the original model with those: "
    "divergence compare MODEL --against DUMP (see docs/reference/dumps.md)."
)
_FILE = r".*\.(pt2?|pth|bin|ckpt|safetensors|h5|hdf5|keras|np[yz]|pkl|onnx|tar|gz|zip|jit|ts|json|gguf|xml)"


class FileFormat(enum.Enum):
    TORCH = "a torch.save file"
    LEGACY = "a legacy torch.save file"
    PICKLE = "a plain pickle"
    TORCHSCRIPT = "TorchScript"
    EXPORTED = "a torch.export program"
    SAFETENSORS = "a safetensors file"
    NPY = "a NumPy array"
    NPZ = "a NumPy archive"
    KERAS = "a Keras model"
    KERAS_H5 = "a legacy Keras model"
    KERAS_WEIGHTS = "Keras weights"
    ONNX = "an ONNX model"
    SAVED_MODEL = "a SavedModel"


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Turn whatever a library raises on a bad file into one message, and keep its warnings quiet."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (DivergenceError, MemoryError):
        raise
    except Exception as error:
        raise DivergenceError(
            f"{path} could not be read as {what} ({summary(error)}).\n"
            "It is damaged, cut short or from a newer library. Copy it again, or save it again."
        ) from error


def identify(path: Path) -> FileFormat:
    if path.is_dir():
        raise DivergenceError(f"{path} is a folder. Name a file in it.")
    if not path.exists():
        raise DivergenceError(f"There is no file {path}. Check the name; the current folder is {Path.cwd()}.")
    if not path.is_file() or not os.access(path, os.R_OK):
        raise DivergenceError(
            f"{path} is not a readable, regular file. Copy it to one, or check its permissions."
        )
    with path.open("rb") as file:
        head = file.read(512)
    if head.startswith(b"PK\x03\x04"):
        return _archive(path)
    if head.startswith(b"\x89HDF\r\n\x1a\n"):
        return _hdf5(path)
    if head.startswith(b"\x93NUMPY"):
        return FileFormat.NPY
    if head[4:9] == b"\0\0\0\0{":  # before pickles: a header's length can start as they do
        return FileFormat.SAFETENSORS
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return FileFormat.LEGACY if _LEGACY_MAGIC in head[:32] else FileFormat.PICKLE
    # Its first field is the version of its format, and the next one of a few others. A SavedModel's is 1.
    if re.match(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", head):
        return FileFormat.ONNX
    raise DivergenceError(f"{path} {_stranger(head)}")


def framework_of_file(path: Path) -> Framework:
    if path.is_dir():
        return (
            "keras"
            if any((path / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt"))
            else "torch"
        )
    kind = identify(path) if path.exists() else None
    if kind in (FileFormat.KERAS, FileFormat.KERAS_H5, FileFormat.KERAS_WEIGHTS):
        return "keras"
    return "onnx" if kind is FileFormat.ONNX else "torch"


def _stranger(head: bytes) -> str:
    if not head:
        return f"is empty. {_COPY_AGAIN}"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`."
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "is a web page, probably saved in place of a download. Download the file itself."
    if head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")) or head[257:262] == b"ustar":
        return "is a compressed file or a tar archive. Unpack it, and name the file inside."
    if head.startswith((b"\x89PNG", b"\xff\xd8\xff")):
        return "is a picture. Pass it to a Hugging Face model with --image, or save its tensor."
    if head.startswith(b"\x08\x01\x12"):
        return "is the graph of a SavedModel. Name the folder that holds it."
    if head.startswith(b"GGUF") or head[4:8] == b"TFL3":
        return f"is a GGUF or TFLite model, which cannot be run here. {USE_A_DUMP}"
    if re.match(rb"\s*(<\?xml[^>]*>\s*)?<net\b", head):
        return f"is an OpenVINO model, which cannot be run here. {USE_A_DUMP}"
    return (
        "is in no known format. Name a file from torch.save, TorchScript, torch.export, safetensors, "
        "NumPy, Keras or ONNX, or code as file.py:name."
    )


def _archive(path: Path) -> FileFormat:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        raise DivergenceError(
            f"{path} is truncated or damaged: its zip index is missing. {_COPY_AGAIN}"
        ) from None
    inside = {name.partition("/")[2] for name in names}  # torch puts everything in one folder
    if "archive_format" in inside or "serialized_exported_program.json" in names:
        return FileFormat.EXPORTED
    if "data.pkl" in inside:
        return FileFormat.TORCHSCRIPT if "constants.pkl" in inside else FileFormat.TORCH
    if {"config.json", "metadata.json"} <= set(names):
        return FileFormat.KERAS
    if all(name.endswith(".npy") for name in names):
        return FileFormat.NPZ
    raise DivergenceError(
        f"{path} is a zip archive of other files ({', '.join(names[:3])}). Unpack it, and name one."
    )


def _hdf5(path: Path) -> FileFormat:
    import h5py

    with reading(path, "HDF5"), h5py.File(path, "r", locking=False) as file:
        if file.attrs.get("format") == FORMAT.encode():
            raise DivergenceError(
                f"{path} is a trace or result. Use `divergence report {path}`, or pass it with --against."
            )
        if "model_config" in file.attrs:
            return FileFormat.KERAS_H5
        if "layer_names" in file.attrs or "vars" in file:
            return FileFormat.KERAS_WEIGHTS
    raise DivergenceError(f"{path} is an HDF5 file with no Keras model in it. Save a batch as .npy or .pt.")


def needs_trust(path: Path | str, asks: str) -> DivergenceError:
    return DivergenceError(
        f"{path} {asks}, so loading it can run code. Nothing was run.\nIf you trust its author, add --trust."
    )


def needs_extra(what: str, extra: str, error: ImportError) -> DivergenceError:
    return DivergenceError(
        f"{what} needs the {extra} extra ({summary(error)}).\n"
        f"In the divergence-cli checkout, run: pip install '.[{extra}]'"
    )


def listed(names: list[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def is_model_id(name: str) -> bool:
    """A Hugging Face `owner/name`, unless it is more likely a mistyped path."""
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII))
        and not re.fullmatch(_FILE, name)
        and not os.path.exists(name.partition("/")[0])
    )
