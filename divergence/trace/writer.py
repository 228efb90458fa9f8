"""Streams tensors into one HDF5 file, which gets its name only once it is complete."""

from __future__ import annotations

import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, Any, Literal

import h5py
import numpy as np

from divergence import __version__
from divergence.errors import DivergenceError
from divergence.numerics import sketch
from divergence.numerics.formats import RAW, Array, storage_of
from divergence.numerics.padding import Padding
from divergence.terms import PHASE_OF, Role
from divergence.trace import codec
from divergence.trace.files import partial_name, unused_name, write_failure
from divergence.trace.result import Result
from divergence.trace.schema import FORMAT, VERSION, Header, Key, Recording, Store, Stored
from divergence.trace.summaries import STEPS_IN_A_CHUNK, StepSummary

Form = Literal["full", "sketch", "checksum"]
_SCRATCH = "scratch:"
_HELD = "held:"  # like the scratch file, but never cleared
_BORROWED = "borrowed:"


def _read(file: IO[bytes], offset: int, stored: Stored) -> Array:
    """Map a tensor rather than copy it: fresh memory costs more than the comparison does."""
    size = stored.size * storage_of(stored.dtype).itemsize
    if size < 1 << 16 or sys.platform == "win32":  # there, a file that is mapped cannot be renamed
        file.seek(offset)
        return Array.from_buffer(stored.dtype, stored.shape, bytearray(file.read(size)))
    skip = offset % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(file.fileno(), size + skip, access=mmap.ACCESS_COPY, offset=offset - skip)
    return Array.from_buffer(stored.dtype, stored.shape, memoryview(pages)[skip:])


@cache
def _hdf5_type(dtype: np.dtype) -> Any:
    return h5py.h5t.py_create(dtype, logical=True)


@lru_cache(256)
def _hdf5_space(shape: tuple[int, ...]) -> Any:
    return h5py.h5s.create_simple(shape)


class Writer:
    """A `Store` whose tensors go to the file inside `keeping()`, and to a scratch file otherwise.

    Equal tensors are stored once. `path` is where the file ends up; with `fresh`, a number is added
    if that name is taken by then. A `light` file gets only the tensors that `keep` is asked for.
    """

    def __init__(self, path: Path, fresh: bool = False, light: bool = False) -> None:
        self.path, self._fresh, self.is_light = path, fresh, light
        self._partial = partial_name(path)
        self._key: Key | None = None
        self._kept: dict[tuple[Any, ...], str] = {}
        self._scratched: dict[tuple[Any, ...], str] = {}
        self._holding: dict[tuple[Any, ...], str] = {}
        self._offsets: dict[str, int] = {}
        self._group: tuple[str, Any] = "", None  # the last one written to
        self._lenders: list[Store] = []
        self._summaries: list[StepSummary] = []  # not yet written
        self._chunks = 0
        self._untimed = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        self._untimed.set_obj_track_times(False)
        with self._writing():
            self._scratch = tempfile.TemporaryFile(dir=path.parent, buffering=0)  # noqa: SIM115
            self._held = tempfile.TemporaryFile(dir=path.parent, buffering=0)  # noqa: SIM115
            self._file = self._create()
            self._raw = self._partial.open("rb", buffering=0)

    def _create(self) -> h5py.File:
        access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
        access.set_sieve_buf_size(0)  # so that a tensor can be read back as soon as it is written
        access.set_alignment(1 << 12, 64)
        access.set_libver_bounds(h5py.h5f.LIBVER_V18, h5py.h5f.LIBVER_V18)  # checksummed metadata
        access.set_fclose_degree(h5py.h5f.CLOSE_STRONG)
        # On Windows its lock would bar our own second handle. Nobody else knows the file's name yet.
        access.set_file_locking(False, ignore_when_disabled=True)
        return h5py.File(h5py.h5f.create(os.fsencode(self._partial), h5py.h5f.ACC_EXCL, fapl=access))

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *_: object) -> None:
        for close in (
            self._file.close,
            self._raw.close,
            self._scratch.close,
            self._held.close,
            self._partial.unlink,
        ):
            with suppress(OSError, RuntimeError, ValueError):
                close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            raise write_failure(self.path, error) from None

    def free_space(self) -> int:
        return shutil.disk_usage(self.path.parent).free

    def require_space(self, needed: int) -> None:
        free = self.free_space()
        if needed > free:
            raise DivergenceError(
                f"This needs about {needed / 1e9:.1f} GB of disk, "
                f"and {self.path.parent} has {free / 1e9:.1f} GB free. "
                "Write elsewhere with -o, or record less: --layers, --depth, --no-backward, a smaller batch."
            )

    @contextmanager
    def keeping(self, key: Key | None) -> Iterator[None]:
        before, self._key = self._key, key
        try:
            yield
        finally:
            self._key = before

    def put(self, array: Array, role: Role) -> Stored:
        identity = array.dtype, array.shape, sketch.checksum(array)
        ref = self._kept.get(identity) or self._holding.get(identity)
        if ref is None and self._key is None:
            ref = self._scratched.get(identity) or _SCRATCH + self._append(self._scratch, array)
            self._scratched[identity] = ref
        elif ref is None and self.is_light:
            ref = self._holding[identity] = _HELD + self._append(self._held, array)
        elif ref is None and self._key is not None:
            ref = self._write(identity, array, role, self._key)
        return Stored(*identity, ref=ref)

    def _append(self, file: IO[bytes], array: Array) -> str:
        with self._writing():
            offset = file.seek(0, os.SEEK_END)
            offset = file.seek(offset + -offset % 64)
            data = array.bytes().data
            while data.nbytes:
                data = data[file.write(data) :]
        return str(offset)

    def _write(self, identity: tuple[Any, ...], array: Array, role: Role, key: Key) -> str:
        """By h5py's low-level calls: its usual ones take longer than writing a small tensor does."""
        if ref := self._kept.get(identity):
            return ref
        with self._writing():
            group, name = f"{key}/{PHASE_OF[role]}", str(len(self._kept))
            if self._group[0] != group:
                self._group = group, self._file.require_group(group)
            data = np.ascontiguousarray(array.data).reshape(array.shape)
            kind, space = _hdf5_type(data.dtype), _hdf5_space(data.shape)
            dataset = h5py.h5d.create(self._group[1].id, name.encode(), kind, space, self._untimed)
            dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, data, kind)
            if array.dtype in RAW:
                h5py.Dataset(dataset).attrs["dtype"] = array.dtype
            ref = self._kept[identity] = f"{group}/{name}"
            self._offsets[ref] = dataset.get_offset() or 0
            return ref

    def get(self, stored: Stored) -> Array:
        assert stored.ref is not None
        if stored.ref.startswith(_BORROWED):
            _, lender, ref = stored.ref.split(":", 2)
            return self._lenders[int(lender)].get(replace(stored, ref=ref))
        if stored.ref.startswith(_SCRATCH):
            return _read(self._scratch, int(stored.ref.removeprefix(_SCRATCH)), stored)
        if stored.ref.startswith(_HELD):
            return _read(self._held, int(stored.ref.removeprefix(_HELD)), stored)
        return _read(self._raw, self._offsets[stored.ref], stored)

    def borrow(self, recording: Recording, lender: Store) -> Recording:
        """Make another file's recording readable through this store, without copying it."""
        if lender not in self._lenders:
            self._lenders.append(lender)
        prefix = f"{_BORROWED}{self._lenders.index(lender)}:"

        def lent(stored: Stored) -> Stored:
            return replace(stored, ref=prefix + stored.ref) if stored.ref else stored

        for entry in recording.entries:
            entry.tensor = lent(entry.tensor)
        for call in recording.calls:
            call.diagnoses = [d.with_operands(lent) for d in call.diagnoses]
        return recording

    def clear_scratch(self) -> None:
        # A new file, because arrays that are still mapped must keep their pages.
        self._scratch.close()
        self._scratched.clear()
        with self._writing():
            self._scratch = tempfile.TemporaryFile(dir=self.path.parent, buffering=0)  # noqa: SIM115

    def keep(
        self, stored: Stored, role: Role, key: Key, how: Form = "full", padding: Padding | None = None
    ) -> Stored:
        """The tensor in a form that may be written down."""
        if stored.ref is None or stored.ref in self._offsets:
            return stored
        if how == "full":
            return replace(
                stored,
                ref=self._write((stored.dtype, stored.shape, stored.checksum), self.get(stored), role, key),
            )
        drawn, bulk = sketch.sketches(self.get(stored)) if how == "sketch" else (None, None)
        light = replace(stored, ref=None, sketch=drawn, bulk=bulk)
        if drawn and padding and padding.padded(stored.shape) is not None:
            return replace(light, unpadded=sketch.sketch(padding.filled(self.get(stored))))
        return light

    def add(self, key: Key, recording: Recording, how: Form = "full", whole: tuple[Role, ...] = ()) -> None:
        """Write a recording's index. Roles in `whole` stay in full however the rest is kept."""
        how, whole = ("checksum", ()) if self.is_light else (how, whole)
        done: dict[tuple[Stored, str], Stored] = {}
        entries = []
        for entry in recording.entries:
            if entry.tensor.measured:
                entry = replace(entry, tensor=replace(entry.tensor, measured=None))
            if entry.tensor.ref is None or entry.tensor.ref in self._offsets:
                entries.append(entry)
                continue
            # Weights are only ever kept for findings, and an update is as large as the weights.
            light = how == "full" and entry.role in ("state", "update")
            form: Form = "full" if entry.role in whole else "sketch" if light else how
            if (entry.tensor, form) not in done:
                done[entry.tensor, form] = self.keep(entry.tensor, entry.role, key, form, recording.padding)
            kept = done[entry.tensor, form]
            entries.append(entry if kept is entry.tensor else replace(entry, tensor=kept))

        def operand(stored: Stored) -> Stored:
            return self.keep(stored, "input", key, "full" if how == "full" else "checksum")

        calls = [
            replace(c, diagnoses=[d.with_operands(operand) for d in c.diagnoses]) if c.diagnoses else c
            for c in recording.calls
        ]
        self._text(f"{key}/index", replace(recording, entries=entries, calls=calls))

    def _text(self, name: str, value: object) -> None:
        data = codec.dumps(value)
        with self._writing():
            text = np.array([data], f"S{len(data)}")
            self._file.create_dataset(name, data=text, compression="gzip", fletcher32=True)

    def add_summary(self, step: StepSummary) -> None:
        self._summaries.append(step)
        if len(self._summaries) == STEPS_IN_A_CHUNK:
            self._write_summaries()

    def _write_summaries(self) -> None:
        if self._summaries:
            self._text(f"summaries/{self._chunks}", self._summaries)
            self._summaries, self._chunks = [], self._chunks + 1

    def rename(self, keys: dict[Key, Key]) -> None:
        """Give recordings other places. Their tensors stay where they are."""
        with self._writing():
            for old in keys:
                self._file.move(f"{old}/index", f"{old}/moving")
            for old, new in keys.items():
                self._file.move(f"{old}/moving", f"{new}/index")

    def has(self, key: Key) -> bool:
        return f"{key}/index" in self._file

    def recording(self, key: Key) -> Recording:
        """Read back what `add` wrote."""
        return codec.loads(Recording, bytes(self._file[f"{key}/index"][0]))

    def publish(self, header: Header, result: Result | None = None) -> Path:
        self._write_summaries()
        self._text("header", header)
        if result is not None:
            self._text("result", result)
        with self._writing():
            self._file.attrs["format"] = np.bytes_(FORMAT)
            self._file.attrs["version"] = VERSION
            self._file.attrs["written_by"] = np.bytes_(__version__)
            self._file.close()
            self._raw.close()
            if self._fresh:
                self.path = unused_name(str(self.path.with_suffix("")), self.path.suffix)
            os.replace(self._partial, self.path)
        return self.path
