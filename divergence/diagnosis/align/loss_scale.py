"""Puts the gradients of two scripts on one scale, where they scale their losses differently."""

from __future__ import annotations

from dataclasses import replace

from divergence.numerics import shards, sketch
from divergence.numerics.formats import Array
from divergence.trace.schema import Recording, Store, Stored


def on_one_scale(a: Recording, b: Recording, store: Store) -> tuple[Recording, Recording]:
    """The side with the smaller scale is multiplied. The other's may be in float16, and would underflow."""
    larger = max(a.loss_scale or 1.0, b.loss_scale or 1.0)
    return _scaled_to(a, larger, store), _scaled_to(b, larger, store)


def _scaled_to(recording: Recording, scale: float, store: Store) -> Recording:
    factor, made = scale / (recording.loss_scale or 1.0), dict[Stored, Stored]()
    if factor == 1 or not recording.backward:
        return recording
    entries = list(recording.entries)
    for place, entry in enumerate(entries):
        if entry.phase == "backward":
            if entry.tensor not in made:
                made[entry.tensor] = _times(entry.tensor, factor, store)
            entries[place] = replace(entry, tensor=made[entry.tensor])
    return replace(recording, entries=entries, loss_scale=scale)


def _times(tensor: Stored, factor: float, store: Store) -> Stored:
    if tensor.ref:
        dtype = "float32" if tensor.dtype == "float16" else tensor.dtype
        return store.put(Array.rounded(store.get(tensor).wide() * factor, dtype), "grad")
    numbers = tensor.sketch and shards.scaled(sketch.unpack(tensor.dtype, tensor.sketch), factor)
    packed = sketch.pack(tensor.dtype, numbers) if numbers else None
    return Stored(tensor.dtype, tensor.shape, f"{tensor.checksum} times {factor}", sketch=packed)
