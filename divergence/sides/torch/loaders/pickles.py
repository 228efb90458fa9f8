"""Reads what torch.save wrote: with torch's restricted loader, unless the user trusts the file."""

from __future__ import annotations

import enum
import io
import pickle
import re
import types
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from divergence.errors import DivergenceError
from divergence.sides.loading.code import make_importable
from divergence.sides.loading.formats import FileFormat, listed, needs_trust, reading
from divergence.sides.torch import internals
from divergence.sides.torch.loaders import allowed

_LEGACY_PICKLES = 4  # a magic number, a version, facts about the machine, then the object


def read(path: Path, kind: FileFormat, trust: bool, code: types.ModuleType | None = None) -> Any:
    """The file's object, on the CPU. `code` is the user's own, which may define its classes."""
    with reading(path, kind.value), path.open("rb") as file:
        return _read_trusted(path, file, kind, code) if trust else _read_restricted(path, file, kind, code)


def _unlisted_names(path: Path, kind: FileFormat) -> list[str]:
    """The globals in the file that are on neither torch's allow-list nor ours. Nothing is evaluated."""
    with path.open("rb") as file:
        stream: IO[bytes] = file
        if kind is FileFormat.TORCH:
            archive = zipfile.ZipFile(file)
            stream = archive.open(next(n for n in archive.namelist() if n.partition("/")[2] == "data.pkl"))
        if (protocol := stream.read(2)) in (b"\x80\x04", b"\x80\x05"):
            raise needs_trust(
                path, f"uses pickle protocol {protocol[1]}, which torch's restricted loader cannot read"
            )
        stream.seek(0)
        count = _LEGACY_PICKLES if kind is FileFormat.LEGACY else 1
        names = {name for _ in range(count) for name in internals.pickled_globals(stream)}
    return sorted(names - internals.always_allowed_globals().keys() - allowed.standard_names().keys())


def _read_restricted(path: Path, file: IO[bytes], kind: FileFormat, code: types.ModuleType | None) -> Any:
    if kind is FileFormat.PICKLE:
        raise needs_trust(path, "was written by pickle, not by torch.save")
    try:
        classes = {name: allowed.user_class(name, code) for name in _unlisted_names(path, kind)}
        if refused := [name for name, found in classes.items() if found is None]:
            raise _refusal(path, refused, code)
        with _allowing(classes):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        reason = re.search(r"WeightsUnpickler error:\s*(.{1,120})", str(error))
        detail = f" ({reason[1]})" if reason else ""
        raise needs_trust(path, f"needs more than torch's restricted loader allows{detail}") from None


def _refusal(path: Path, names: list[str], code: types.ModuleType | None) -> DivergenceError:
    classes = [
        n
        for n in names
        if n.rpartition(".")[2][:1].isupper() and not n.startswith(("torch.", "torchao.", "subprocess."))
    ]
    if len(classes) < len(names):
        return needs_trust(path, f"asks for {listed([n for n in names if n not in classes] + classes)}")
    home = classes[0].rpartition(".")[0]
    example = "train.py" if home == "__main__" else home if "." in home else f"{home}.py"
    lacking = "which the --model code does not define as a layer" if code else "and does not hold the code"
    return DivergenceError(
        f"{path} asks for {listed(names)}, {lacking}. Nothing was run.\n"
        f"Name the code that defines it, as in --model {example}. "
        "Or, if you trust the file's author, add --trust to import what it names."
    )


@contextmanager
def _allowing(own: dict[str, Any]) -> Iterator[None]:
    """Make torch's allow-list ours for a moment. A file fills in the user's classes; no __init__ runs."""
    loading = True

    def stand_in(kind: Any) -> type:
        def new(_: type, *args: Any, **kwargs: Any) -> Any:
            return kind.__new__(kind, *args) if loading else kind(*args, **kwargs)

        return kind if issubclass(kind, enum.Enum) else type(kind.__name__, (), {"__new__": new})

    named = {**allowed.standard_names(), **{name: stand_in(kind) for name, kind in own.items()}}
    # A pickle cannot spell a name with a newline in it.
    named.update({f"\n{i}": kind for i, kind in enumerate([*allowed.hidden_types(), *own.values()])})
    before = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals([(value, name) for name, value in named.items()])
    try:
        yield
    finally:
        loading = False
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


def _read_trusted(path: Path, file: IO[bytes], kind: FileFormat, code: types.ModuleType | None) -> Any:
    make_importable(path.resolve().parent, first=False)
    make_importable(Path.cwd(), first=False)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("torch.storage", "_load_from_bytes"):  # a tensor in a plain pickle
                return lambda data: torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
            if (found := allowed.in_user_code(f"{module}.{name}", code)) is not None:
                return found
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                raise DivergenceError(
                    f"{path} needs {module}.{name}, which is not here. "
                    "Name the file that defines it, as in --model train.py, or install its package."
                ) from None

    if kind is FileFormat.PICKLE:
        return Unpickler(file).load()
    pickler = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
    return torch.load(file, map_location="cpu", weights_only=False, pickle_module=pickler)
