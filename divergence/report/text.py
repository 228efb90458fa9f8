"""Numbers and names as text of a known width."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

_FLAG_AT_THE_END = re.compile(r" +--[a-z][a-z-]*$")


def number(value: float | None) -> str:
    """An error, to two digits."""
    if value is None:
        return "-"
    return "0" if value == 0 else "NaN" if math.isnan(value) else f"{value:.1e}"


def severity(value: float | None) -> float:
    """A key by which NaN is the worst of all, and a missing value the least."""
    return -1.0 if value is None else math.inf if math.isnan(value) else value


def whole(value: int) -> str:
    """A distance in ULP: exact below a million, since more digits would say nothing."""
    return f"{value:,}" if value < 10**6 else f"{min(value, 10**300):.1e}"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def ordinal(n: int) -> str:
    if 11 <= n % 100 <= 13:
        return f"{n:,}th"
    return f"{n:,}" + {1: "st", 2: "nd", 3: "rd"}.get(n % 10, "th")


def percent(share: float) -> str:
    """Never rounds a part up to 100%, nor down to 0%."""
    return "over 99%" if 0.99 < share < 1 else "under 1%" if 0 < share < 0.01 else f"{share:.0%}"


def listed(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def printable(text: str, encoding: str = "utf-8") -> str:
    """Spell out newlines, terminal escapes, direction marks and whatever `encoding` lacks."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def labelled(name: str) -> str:
    """A layer whose name is a number would read as a count."""
    return f"layer {name}" if name.replace(".", "").isdigit() else name


def unlabelled(label: str) -> str:
    """The name again, for code."""
    name = label.removeprefix("layer ")
    return name if labelled(name) == label else label


def _head(text: str, cells: int) -> str:
    return set_cell_size(text[:cells], cells).rstrip()


def cut(text: str, cells: int) -> str:
    return text if cell_len(text) <= cells else _head(text, cells - 3).rstrip(" ,;:.") + "..."


def elide(text: str, cells: int) -> str:
    """Shorten in the middle, and keep more of the end."""
    if max(len(text), cell_len(text)) <= cells:  # combining marks take no cells, but must be bounded too
        return text
    start = _head(text, (cells - 3) // 3)
    end = _head(text[::-1], cells - 3 - cell_len(start))[::-1]
    return f"{start.rstrip('.')}...{end.lstrip('.')}"


def tail(name: str, cells: int) -> str:
    """Shorten a layer's name from its start, by whole parts if it can. The end tells layers apart."""
    if max(len(name), cell_len(name)) <= cells:
        return name
    end = _head(name[::-1], cells - 3)[::-1]
    return "..." + (end.partition(".")[2] or end)


def pad(text: str, cells: int) -> str:
    return set_cell_size(text, max(cells, cell_len(text)))


def wrap(text: str, cells: int) -> list[str]:
    lines = []
    while cell_len(text) > cells:
        head = _head(text, cells)
        space = text.rfind(" ", 0, len(head) + 1)
        head = text[:space] if space > len(head) // 3 else head
        head = _FLAG_AT_THE_END.sub("", head) or head  # a flag stays with its value
        lines.append(head.rstrip())
        text = text[len(head) :].lstrip()
    return [*lines, text] if text or not lines else lines
