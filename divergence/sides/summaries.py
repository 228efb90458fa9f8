"""Gathers the summaries of a script's steps, whatever its framework, and sends each step as it ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from divergence.numerics import sketch, summary
from divergence.numerics.formats import Array, coarsest, format_of
from divergence.numerics.sketch import Sketch
from divergence.sides.numbering import Numbering
from divergence.terms import Slot
from divergence.trace.schema import Grid, Stored
from divergence.trace.summaries import CallSummary, Repeats, StepSummary

T = TypeVar("T")
MOST_NAMED = 6  # tensors of one call's inputs, or of its outputs. The others are summarised together


class Steps:
    def __init__(self, numbering: Numbering, send: Callable[[StepSummary], None]) -> None:
        self._numbering, self._send, self._repeats = numbering, send, Repeats()
        self._current: StepSummary | None = None
        self._rows: Counter[tuple[str, str, bool]] = Counter()
        self._rows_step: int | None = None
        self.grid: Grid | None = None

    @property
    def current(self) -> StepSummary:
        numbering = self._numbering
        if self._current and (self._current.step, self._current.trains) != (numbering.step, numbering.trains):
            self.flush()
        self._current = self._current or StepSummary(numbering.step, numbering.trains, self.grid)
        return self._current

    def next_rows(self, call: CallSummary, real: np.ndarray | None = None) -> summary.Rows:
        """Rows count from the latest optimizer step, for each kind of call."""
        if (step := self._numbering.step if self._numbering.trains else None) != self._rows_step:
            self._rows_step, self._rows = step, Counter()
        shapes = [tensor.shape for tensor in call.inputs.values() if tensor.shape]
        call.rows, kind = shapes[0][0] if shapes else 0, (call.model, call.prefix, call.with_gradients)
        self._rows[kind] += call.rows
        return summary.Rows(self._rows[kind] - call.rows, call.rows, real)

    def flush(self) -> None:
        step, self._current = self._current, None
        if step:
            self._repeats.leave_out(step)
            self._send(step)


def stored(dtype: str, shape: tuple[int, ...], word_sum: int | None, numbers: Sketch) -> Stored:
    return Stored(
        dtype, shape, "" if word_sum is None else f"{word_sum % 2**32:x}", sketch=sketch.pack(dtype, numbers)
    )


def by_name(
    leaves: Sequence[tuple[str, T]], is_float: Callable[[T], bool], summarise: Callable[[Sequence[T]], Stored]
) -> dict[str, Stored]:
    """A model's cache is left out: it shows in the next call's outputs."""
    kept = [(path, value) for path, value in leaves if not Slot("", 0, "input", path).is_carried]
    found = {path: summarise([value]) for path, value in kept[:MOST_NAMED]}
    rest = [value for _, value in kept[MOST_NAMED:]]
    for name, wanted in (("other numbers", True), ("other whole numbers", False)):
        if values := [value for value in rest if is_float(value) == wanted]:
            found[name] = summarise(values)
    return found


def of_arrays(arrays: Sequence[Array]) -> Stored:
    """Several arrays as one."""
    parts = [summary.of_array(array) for array in arrays]
    projections = np.sum([part.projections for part in parts], axis=0)
    numbers = Sketch(
        projections, float(np.linalg.norm([part.norm for part in parts])), sum(p.skipped for p in parts)
    )
    shape = arrays[0].shape if len(arrays) == 1 else (sum(array.data.size for array in arrays),)
    dtype = coarsest(array.dtype for array in arrays) or arrays[0].dtype
    return stored(dtype, shape, sum(map(summary.word_sum, arrays)), numbers)


def of_named_arrays(arrays: dict[str, Array]) -> dict[str, Stored]:
    return by_name(list(arrays.items()), lambda array: format_of(array.dtype) is not None, of_arrays)


def of_arrays_by_row(arrays: dict[str, Array], rows: summary.Rows) -> dict[str, Stored]:
    found = {}
    for path, array in list(arrays.items())[:MOST_NAMED]:
        if "complex" not in array.dtype and (signs := summary.row_signs(array.shape, rows, False)):
            numbers = summary.of_array(array, signs)
            found[path] = stored(array.dtype, (array.data.size,), summary.word_sum(array), numbers)
    return found
