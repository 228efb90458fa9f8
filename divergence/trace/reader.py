"""Opens traces and results, which may come from strangers."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import h5py
import numpy as np

from divergence.errors import DivergenceError
from divergence.numerics import sketch
from divergence.numerics.formats import DTYPES, Array, storage_of
from divergence.terms import Role
from divergence.trace import codec, summaries
from divergence.trace.migrate import migrated
from divergence.trace.result import Result
from divergence.trace.schema import FORMAT, VERSION, Header, Key, Recording, Stored, state_name
from divergence.trace.summaries import StepSummary

T = TypeVar("T")
MAX_INDEX_BYTES = 1 << 29
_KEY = re.compile(r"side(\d+)/rank(\d+)/run(\d+)/step(\d+)/(?:part(\d+)/)?(free|guided)/index")
_SIGNS_OF_CORRUPTION = (
    OSError,
    KeyError,
    ValueError,
    TypeError,
    AttributeError,
    RuntimeError,
    OverflowError,
    zlib.error,
)
_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_FLETCHER32}


class Trace:
    """A trace or result file. Use it as a context manager, or call `close()`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise DivergenceError(f"There is no file {self.path}. Check the path.")
        if not h5py.is_hdf5(self.path):
            raise DivergenceError(
                f"{self.path} is not an HDF5 file. Give a file that divergence record, run or compare wrote."
            )
        with self._reading():
            self._file = h5py.File(self.path, "r", locking=False)
        try:
            with self._reading():
                self._check_identity()
                self._names = self._hard_links()
            self.header = self._text("header", Header)
        except BaseException:
            self.close()
            raise
        matches = filter(None, map(_KEY.fullmatch, self._names))
        self.keys = sorted(
            Key(int(m[1]), int(m[2]), int(m[3]), int(m[4]), m[6] == "guided", int(m[5] or 0)) for m in matches
        )
        self._verified: set[str] = set()
        self._last: tuple[Key, Recording] | None = None

    def __enter__(self) -> Trace:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _SIGNS_OF_CORRUPTION as error:
            reason = str(error).partition("\n")[0][:160]
            raise DivergenceError(
                f"{self.path} is truncated or corrupt ({reason}). Copy or record it again."
            ) from None

    def _refuse(self, what: str) -> DivergenceError:
        return DivergenceError(
            f"{self.path} {what}, which divergence never writes. Ask for the original trace."
        )

    def _check_identity(self) -> None:
        name = self._file.attrs.get("format")
        if not isinstance(name, bytes) or name != FORMAT.encode():
            raise DivergenceError(
                f"{self.path} is an HDF5 file, but not a divergence trace. Make one with divergence record."
            )
        self._version = int(self._file.attrs["version"])
        if self._version > VERSION:
            raise DivergenceError(
                f"{self.path} has format version {self._version}, and this release reads up to {VERSION}. "
                "Upgrade divergence-cli."
            )

    def _hard_links(self) -> set[str]:
        links: list[tuple[bytes, int]] = []
        self._file.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
        if any(kind != h5py.h5l.TYPE_HARD for _, kind in links):
            raise self._refuse("has a soft or external link")
        names = {name.decode() for name, _ in links}
        for name in names:
            if isinstance(item := h5py.h5o.open(self._file.id, name.encode()), h5py.h5d.DatasetID):
                self._check_storage(item)
        return names

    def _check_storage(self, dataset: h5py.h5d.DatasetID) -> None:
        plist = dataset.get_create_plist()
        if plist.get_layout() == h5py.h5d.VIRTUAL or plist.get_external_count():
            raise self._refuse("has a dataset that is stored in another file")
        filters = {plist.get_filter(i)[0] for i in range(plist.get_nfilters())}
        if filters - _FILTERS:
            raise self._refuse("needs a filter plug-in")
        declared = dataset.get_space().get_simple_extent_npoints() * dataset.get_type().get_size()
        held = min(dataset.get_storage_size(), self.path.stat().st_size)
        if declared > (min(MAX_INDEX_BYTES, 1100 * held) if filters else held):
            raise self._refuse(f"declares a dataset of {declared:,} bytes that it does not hold")

    def _text(self, name: str, cls: type[T]) -> T:
        with self._reading():
            dataset = self._file[name]
            if not isinstance(dataset, h5py.Dataset) or dataset.dtype.kind != "S" or dataset.shape != (1,):
                raise ValueError(f"{name} is not text")
            return codec.loads(cls, bytes(dataset[0]), lambda value: migrated(name, value, self._version))

    def result(self) -> Result:
        """The stored verdict."""
        if "result" not in self._names:
            raise DivergenceError(
                f"{self.path} records one side and holds no verdict. "
                f"Compare it first: divergence diff {self.path} OTHER.h5 -o result.h5"
            )
        result = self._text("result", Result)
        result.path = str(self.path)
        return result

    def recording(self, key: Key) -> Recording:
        if key not in self.keys:
            raise DivergenceError(f"{self.path} holds no recording {key}. `Trace.keys` lists what it has.")
        recording = self._text(f"{key}/index", Recording)
        with self._reading():
            _validate(recording)
        return recording

    def summaries(self) -> Iterator[StepSummary]:
        """Those of every step of a script, in order. A trace from before format 3 has none."""
        return summaries.as_numbered(self._stored_summaries(), self.header.training_from)

    def _stored_summaries(self) -> Iterator[StepSummary]:
        repeats = summaries.Repeats()
        for chunk in range(math.ceil(self.header.summaries / summaries.STEPS_IN_A_CHUNK)):
            for step in self._text(f"summaries/{chunk}", list[StepSummary]):
                repeats.put_back(step)
                with self._reading():
                    summaries.validate(step)
                yield step

    def get(self, stored: Stored) -> Array:
        if stored.ref is None:
            raise DivergenceError(
                f"{self.path} holds only a sketch or checksum of that tensor. Record it in full."
            )
        with self._reading():
            dataset = self._file[stored.ref]
            if not isinstance(dataset, h5py.Dataset) or dataset.shape != stored.shape:
                raise ValueError(f"{stored.ref} is not the tensor that the index describes")
            if dataset.dtype.newbyteorder("=") != storage_of(stored.dtype):
                raise ValueError(f"{stored.ref} has the wrong type")
            array = Array(stored.dtype, np.asarray(dataset[()], storage_of(stored.dtype)))
            if stored.ref not in self._verified and sketch.checksum(array) != stored.checksum:
                raise ValueError(f"{stored.ref} fails its checksum")
        self._verified.add(stored.ref)
        return array

    def verified(self, key: Key) -> Recording:
        """A recording, once every tensor that it holds in full has passed its checksum."""
        recording = self.recording(key)
        for entry in recording.entries:
            if entry.tensor.ref is not None and entry.tensor.ref not in self._verified:
                self.get(entry.tensor)
        return recording

    def put(self, array: Array, role: Role) -> Stored:
        raise DivergenceError(f"{self.path} is open for reading only.")

    def _free(self, side: int, step: int | None) -> Recording:
        keys = [k for k in self.keys if k.side == side and not k.guided and step in (None, k.step)]
        key = keys[0] if keys else Key(side, step=step or 0)
        if self._last is None or self._last[0] != key:
            self._last = key, self.recording(key)
        return self._last[1]

    def layers(self, side: int = 0, step: int | None = None) -> list[str]:
        """The names of the recorded layers, in the order of their first calls."""
        return list(dict.fromkeys(call.layer for call in self._free(side, step).calls))

    def tensor(
        self,
        layer: str,
        role: Role = "output",
        path: str | None = None,
        *,
        call: int = 0,
        side: int = 0,
        step: int | None = None,
    ) -> np.ndarray:
        """One tensor as a NumPy array; bfloat16 and float8 come as float32.

        `path` picks among a layer's tensors of one role, such as "weight" for the role "param_grad".
        It defaults to the first.
        """
        entries = [e for e in self._free(side, step).entries if (e.layer, e.call) == (layer, call)]
        for entry in entries:
            if entry.role == role and path in (None, entry.path):
                return self.get(entry.tensor).values()
        held = ", ".join(f"{e.role} {e.path}".strip() for e in entries[:12]) or "nothing; see layers()"
        raise DivergenceError(
            f"{self.path} has no {role} for {state_name(layer, path or '')!r}. It has: {held}."
        )


def _validate(recording: Recording) -> None:
    """Check every position and size that later code relies on."""
    calls, entries = len(recording.calls), len(recording.entries)
    for position, call in enumerate(recording.calls):
        if not (-1 <= call.parent < position and 0 <= call.start <= call.stop <= entries):
            raise ValueError("a call points outside the index")
    if any(not 0 <= position < entries for position in recording.used_indices):
        raise ValueError("an index entry is missing")
    for position, entry in enumerate([*recording.entries, *recording.step_gradients]):
        tensor = entry.tensor
        if tensor.dtype not in DTYPES:
            raise ValueError("an entry has an unknown type")
        if not -1 <= entry.owner < calls or not (entry.alias_of is None or 0 <= entry.alias_of < position):
            raise ValueError("an entry points outside the index")
        strides = tensor.shape if tensor.strides is None else tensor.strides
        if len(strides) != len(tensor.shape) or min((*tensor.shape, *strides, tensor.offset)) < 0:
            raise ValueError("an entry has an impossible shape")
        if tensor.shard and not tensor.shard.is_possible:
            raise ValueError("an entry has an impossible shard")
        for text in (tensor.sketch, tensor.bulk, *(text for _, text in tensor.placed)):
            if text is not None:
                sketch.unpack(tensor.dtype, text)
