"""Splits a batch into a few rows at a time, without the padding that those rows do not need."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from divergence.errors import DivergenceError
from divergence.numerics.formats import Array
from divergence.numerics.padding import Padding
from divergence.sides.windows import Window
from divergence.trace.schema import Entry, Recording, SideInfo, Store

_PAD_KEYS = ("pad_token_id", "generation_config.pad_token_id")


def windows_of(batch: Recording, side: SideInfo, store: Store) -> list[Window]:
    """Those that lose no padding come first: what differs there cannot be the padding's doing."""
    size = int(side.settings["batch"])
    shapes = [entry.tensor.shape for entry in batch.role("batch") if entry.tensor.shape]
    if not shapes or shapes[0][0] <= size:
        least = "1 row" if size == 1 else f"{size} rows"
        raise DivergenceError(
            f"batch={size} needs a batch of more than {least}, along its first axis. "
            "Give more with --input, --shape or --text."
        )
    count, windows = shapes[0][0], []
    padding = _padding(batch, store) or _pad_tokens(batch, side, store)
    for rows in (range(start, min(start + size, count)) for start in range(0, count, size)):
        if padding is None:
            windows.append(Window(rows, count))
        else:
            starts, stops = zip(*(padding.spans[row] for row in rows))
            windows.append(Window(rows, count, range(min(starts), max(stops)), padding.length))
    return sorted(windows, key=lambda window: window.is_trimmed)


def _padding(batch: Recording, store: Store) -> Padding | None:
    """By lengths or by a mask that fit the first input."""
    first, *others = batch.role("batch")
    shape = first.tensor.shape
    for entry in others if len(shape) > 1 else ():
        values, name = store.get(entry.tensor).values(), entry.path.lower()
        is_by_row = values.shape == shape[:1] and "int" in entry.tensor.dtype
        if is_by_row and ("len" in name or (name.isdigit() and values.max() in (shape[1], shape[-1]))):
            is_last = values.max() > shape[1] or values.max() == shape[-1] != shape[1]
            return Padding.of_mask(np.arange(shape[-1 if is_last else 1]) < values[:, None])
        is_named = ("mask" in name or name.isdigit()) and not name.startswith("decoder")
        if is_named and values.shape == shape[:2] and np.isin(values, (0, 1)).all():
            real = _real_positions(values == 1, name, store.get(first.tensor).values())
            if real is not None:
                return Padding.of_mask(real)
    return None


def _pad_tokens(batch: Recording, side: SideInfo, store: Store) -> Padding | None:
    """With no mask, the model's own pad token at either end of a row is padding."""
    named = (own.get(key, "") for own in side.configuration.values() for key in _PAD_KEYS)
    token = next((int(text) for text in named if text.isdecimal()), None)
    first, *others = batch.role("batch")
    is_ids = len(first.tensor.shape) == 2 and "int" in first.tensor.dtype
    if token is None or not is_ids or any("mask" in entry.path for entry in others):
        return None
    is_token = store.get(first.tensor).values() != token
    real = _from_the_first_token(is_token) & _from_the_first_token(is_token[:, ::-1])[:, ::-1]
    return Padding.of_mask(real) if real.any(1).all() else None


def _from_the_first_token(is_token: np.ndarray) -> np.ndarray:
    """A pad token that every row starts with is the start token too, so one of them is real."""
    real = np.logical_or.accumulate(is_token, 1)
    if not is_token[:, 0].any():
        real[:, :-1] = real[:, 1:].copy()
    return real


def _real_positions(marked: np.ndarray, name: str, data: np.ndarray) -> np.ndarray | None:
    """A mask marks either the tokens or the padding. None if nothing says which, or it is neither."""
    if "attention_mask" in name:
        return marked

    def is_padded_at_one_end(real: np.ndarray) -> bool:
        steps = np.diff(real.astype(int))
        return bool(real.any(1).all() and ((steps <= 0).all() or (steps >= 0).all()))

    for real in filter(is_padded_at_one_end, [~marked] if "pad" in name else [marked, ~marked]):
        # Some row is usually full, and the padding is usually all one value.
        if "pad" in name or real.all(1).any() or (data[~real] == data[~real][0]).all():
            return real
    return None


def part_of(batch: Recording, window: Window, store: Store) -> Recording:
    entries = [
        replace(entry, tensor=store.put(_cut(entry, store.get(entry.tensor), window), "batch"))
        for entry in batch.role("batch")
    ]
    return Recording(entries=entries, structure=batch.structure)


def _cut(entry: Entry, whole: Array, window: Window) -> Array:
    data = whole.data
    has_rows = bool(data.shape) and data.shape[0] == window.all_rows
    data = data.take(window.rows, 0) if has_rows else data
    # Only a mask has positions along several axes, and a decoder's are not the encoder's.
    fitting = [axis for axis in range(1, data.ndim) if data.shape[axis] == window.length]
    axes = range(has_rows, data.ndim) if "mask" in entry.path else fitting[:1]
    for axis in axes if window.is_trimmed and not entry.path.startswith("decoder") else ():
        data = data.take(window.positions, axis) if data.shape[axis] == window.length else data
    return Array(whole.dtype, np.ascontiguousarray(data).reshape(data.shape))
