"""Builds markup in which a plain string is always text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape


class Markup(str):
    """A string that is already escaped."""


def join(parts: Iterable[str]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else escape(part, quote=False) for part in parts))


def _attribute(key: str, value: str | float) -> str:
    name = key.rstrip("_").replace("_", "-")
    return f' {name}="{escape(value) if isinstance(value, str) else round(value, 1)}"'


def tag(name: str, /, *children: str, **attributes: str | float | None) -> Markup:
    """`class_` stands for `class`, and `aria_label` for `aria-label`. An attribute of None is left out."""
    written = "".join(_attribute(key, value) for key, value in attributes.items() if value is not None)
    end = "" if name in ("meta", "input") else f"{join(children)}</{name}>"
    return Markup(f"<{name}{written}>{end}")


def row(*cells: str, **attributes: str | None) -> Markup:
    return tag("tr", *(tag("td", cell) for cell in cells), **attributes)


def table(heading: Sequence[str], rows: Iterable[Markup], **attributes: str) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", cell, scope="col") for cell in heading)))
    return tag("div", tag("table", head, tag("tbody", *rows), **attributes), class_="scroll")


def fold(summary: str, *content: str) -> Markup:
    return tag("details", tag("summary", summary), *content, class_="fold")


def left_out(hidden: int, what: str) -> Markup:
    text = f"{hidden:,} more {what} left out of this page. The JSON report has all."
    return tag("p", text, class_="muted") if hidden > 0 else Markup()
