"""Keeps Python's garbage collector from going over a growing recording again and again."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_PER_FULL = 200  # collections; Python's own figure is 10


@contextmanager
def few_full_collections() -> Iterator[None]:
    """Short-lived cycles go as soon as ever. A pass's own objects form none, so they need no collector."""
    young, middle, full = before = gc.get_threshold()
    gc.set_threshold(young, middle, max(full, _YOUNG_PER_FULL))
    try:
        yield
    finally:
        gc.set_threshold(*before)
