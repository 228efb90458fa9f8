"""Changes someone else's attribute for the length of a block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def patched(holder: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(holder).get(name, _ABSENT)
    setattr(holder, name, value)
    try:
        yield
    finally:
        delattr(holder, name) if before is _ABSENT else setattr(holder, name, before)
