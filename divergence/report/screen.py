"""Shares the rows of one screen among blocks of text, the most important first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.cells import cell_len

from divergence.report.text import cut, pad, wrap

COLUMNS = 80
ROWS = 23  # the shell's prompt takes the 24th
MARGIN = 10  # for labels
BODY = COLUMNS - MARGIN
_LONGEST = 4  # rows of one paragraph


class Line(NamedTuple):
    label: str
    text: str
    style: str = ""
    label_style: str = "bold"

    @property
    def head(self) -> str:
        return pad(f"{self.label} ", MARGIN)

    def __str__(self) -> str:
        return (self.head + self.text).rstrip()


@dataclass
class Block:
    """Something to say, in ever longer forms. It shows nothing until `fit` picks one."""

    name: str
    forms: list[list[Line]]
    lines: list[Line] = field(default_factory=list)


def height(lines: Iterable[Line]) -> int:
    """A command is never broken, so that it can be copied; the terminal folds it."""
    return sum(-(-cell_len(str(line)) // COLUMNS) or 1 for line in lines)


def paragraph(label: str, text: str, most: int | None = None) -> list[Line]:
    parts = wrap(text, BODY)
    if most is not None and len(parts) > most:
        parts = [*parts[: most - 1], cut(f"{parts[most - 1]} {parts[most]}...", BODY)]
    return [Line("" if n else label, part) for n, part in enumerate(parts)]


def prose(name: str, label: str, text: str, then: Sequence[Line] = (), may_be_cut: bool = False) -> Block:
    """A paragraph that shows whole or not at all. One that `may_be_cut` grows a row at a time.

    The lines of `then` follow it whole.
    """
    rows = min(len(wrap(text, BODY)), _LONGEST)
    return Block(
        name, [[*paragraph(label, text, n), *then] for n in range(1 if may_be_cut else rows, rows + 1)]
    )


def fit(blocks: list[Block], claims: Iterable[str], rows: int) -> None:
    """Each claim gives the blocks of that name their next form. Spare rows then go round, from the top."""
    claimed = [block for name in claims for block in blocks if block.name == name]
    for block in claimed + blocks * _LONGEST:
        if block.forms and (more := height(block.forms[0]) - height(block.lines)) <= rows:
            block.lines, rows = block.forms.pop(0), rows - more
