"""Changes every string of a result or a header, knowing which field each one is in."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

TRAINING_FILES = ("loss", "targets", "batches")  # the keys of `Header.training` that may be paths
_VOCABULARIES = ("Phase", "Reason", "Role", "CheckStatus")  # the types of fields that hold only our own words
Change = Callable[[str, str], str]  # from a string and its field's name, to the string that takes its place


def mapped(value: Any, change: Change, field: str = "") -> Any:
    """A copy. A list's items count as the list's field, and a dict's keys as the names of fields."""
    if isinstance(value, str):
        return change(value, field)
    if isinstance(value, list | tuple):
        items = [mapped(item, change, field) for item in value]
        return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
    if isinstance(value, dict):
        return {change(key, ""): mapped(item, change, key) for key, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    copied: Any = value
    names = (each.name for each in dataclasses.fields(value) if each.init and each.type not in _VOCABULARIES)
    return dataclasses.replace(copied, **{name: mapped(getattr(value, name), change, name) for name in names})
