"""Shares the rows of one screen among blocks of text, the most important first."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from divergence.report.text import cut, pad, width, wrap

COLUMNS = 80
ROWS = 23  # the shell's prompt takes the 24th
MARGIN = 10  # for labels
BODY = COLUMNS - MARGIN


class Line(NamedTuple):
    label: str
    text: str
    style: str = ""
    label_style: str = "bold"

    @property
    def head(self) -> str:
        return pad(f"{self.label} ", MARGIN)

    @property
    def rows(self) -> int:
        """A command is never broken, so that it can be copied; the terminal folds it."""
        return -(-width(str(self)) // COLUMNS) or 1

    def __str__(self) -> str:
        return (self.head + self.text).rstrip()


@dataclass
class Block:
    """Something to say, in ever longer forms. Each form has a rank; low ranks get their rows first."""

    forms: list[tuple[int, list[Line]]]
    kind: str = "detail"  # what to call it when it is hidden
    chosen: int = -1

    @property
    def lines(self) -> list[Line]:
        return self.forms[self.chosen][1] if self.chosen >= 0 else []

    @property
    def rows(self) -> int:
        return sum(line.rows for line in self.lines)


def paragraph(label: str, text: str, most: int | None = None) -> list[Line]:
    parts = wrap(text, BODY)
    if most is not None and len(parts) > most:
        parts = [*parts[: most - 1], cut(f"{parts[most - 1]} {parts[most]}...", BODY)]
    return [Line("" if n else label, part) for n, part in enumerate(parts)]


def prose(label: str, text: str, *ranks: int, kind: str = "detail") -> Block:
    """A paragraph with a rank for each row that it may take."""
    rows = len(wrap(text, BODY))
    return Block([(rank, paragraph(label, text, n + 1)) for n, rank in enumerate(ranks[:rows])], kind)


def fit(blocks: list[Block], rows: int) -> None:
    """Choose each block's form."""
    wishes = [(rank, at, n) for at, block in enumerate(blocks) for n, (rank, _) in enumerate(block.forms)]
    for _, at, n in sorted(wishes):
        block = blocks[at]
        more = sum(line.rows for line in block.forms[n][1]) - block.rows
        if block.chosen == n - 1 and more <= rows:
            block.chosen, rows = n, rows - more
