"""Padded positions and attention masks, which two sound implementations may fill or spell differently."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from divergence.numerics.formats import MASK, Array, format_of


@dataclass(frozen=True)
class Padding:
    """Each row of a batch has `length` positions, and its real ones lie in its span.

    With no spans, the batch has padding that cannot be found in its tensors.
    """

    length: int
    spans: tuple[tuple[int, int], ...]

    @classmethod
    def of_mask(cls, real: np.ndarray) -> Padding | None:
        """None if nothing is padded. A row with no real position is taken whole."""
        length = real.shape[1]
        spans = tuple((int(row.argmax()), length - int(row[::-1].argmax())) for row in real.astype(bool))
        return cls(length, spans) if set(spans) - {(0, length)} else None

    def real(self) -> np.ndarray:
        positions, (start, stop) = np.arange(self.length), np.array(self.spans).T[..., None]
        return (start <= positions) & (positions < stop)

    def padded(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """Where a tensor of this shape is padding, if it has one entry for each position.

        A cache holds one position fewer until the new token is added.
        """
        if not self.spans:
            return None
        rows, padded = len(self.spans), ~self.real()
        if len(shape) == 2 and shape[0] == padded.size:
            return padded.reshape(-1, 1)
        for axis in ((2, 1) if len(shape) == 4 else (1,)) if len(shape) > 2 and shape[0] == rows else ():
            if shape[axis] == self.length or (axis == 2 and shape[axis] == self.length - 1):
                sizes = [shape[n] if n in (0, axis) else 1 for n in range(len(shape))]
                return padded[:, : shape[axis]].reshape(sizes)
        return None

    def filled(self, array: Array, other: Array | None = None) -> Array:
        """With the other's values, or zeros, at the padded positions."""
        padded = self.padded(array.shape) if format_of(array.dtype) else None
        if padded is None or (other is not None and other.shape != array.shape):
            return array
        filling = np.zeros((), array.data.dtype) if other is None else other.cast(array.dtype).data
        return Array(array.dtype, np.where(padded, filling, array.data))


def is_other_spelling(a: str, b: str) -> bool:
    """Whether two dtypes could be those of one mask: True and False, or zero and a very low number."""
    return (a == "bool" and bool(format_of(b))) or (b == "bool" and bool(format_of(a)))


def is_same_mask(a: Array, b: Array) -> bool:
    if not is_other_spelling(a.dtype, b.dtype):
        return False
    flags, numbers = (a.data, b.values()) if a.dtype == "bool" else (b.data, a.values())
    return bool(np.where(flags, numbers == 0, numbers <= -MASK).all())
