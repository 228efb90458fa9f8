"""One version of a library scores every position of a prompt, and another only the last."""

from __future__ import annotations

from dataclasses import replace

from divergence.numerics.formats import Array
from divergence.trace.schema import Entry, Recording, Store


def _has_more_positions(own: Entry, other: Entry | None) -> bool:
    shape = own.tensor.shape
    is_sequence = len(shape) == 3 and shape[1] > 1 and own.tensor.ref is not None
    return is_sequence and other is not None and other.tensor.shape == (shape[0], 1, shape[2])


def cut_like(recording: Recording, other: Recording, store: Store) -> Recording:
    """With only the last position of the tensors of which the other side has only that."""
    theirs = other.slots()
    if recording.backward or not any(_has_more_positions(e, theirs.get(e.slot)) for e in recording.outputs()):
        return recording
    entries = list(recording.entries)
    for place, entry in enumerate(entries):
        if entry.role != "batch" and _has_more_positions(entry, theirs.get(entry.slot)):
            values = store.get(entry.tensor)
            last = store.put(Array(values.dtype, values.data[:, -1:].copy()), entry.role)
            is_cut_here = theirs[entry.slot].alias_of is None
            entries[place] = replace(entry, tensor=last, alias_of=None if is_cut_here else entry.alias_of)
    return replace(recording, entries=entries)
