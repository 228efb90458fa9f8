"""Standard output carries the answer and nothing else. Trouble with standard error changes no exit status."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

from divergence.trace.files import write_failure


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    with suppress(OSError):  # a terminal that has closed
        print(printable(message), file=sys.stderr, flush=True)


def fail(message: str) -> None:
    say(f"error: {message}")


class _Remarks(io.FileIO):
    """Drops what cannot be written."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


class _Answer(io.FileIO):
    """Makes a clear error of the first write that fails, and drops the rest."""

    has_failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self.has_failed else super().write(data)
        except OSError as error:
            self.has_failed = True
            raise write_failure("standard output", error) from None


def _text(descriptor: int, kind: type[io.FileIO], like: TextIO | None) -> TextIO:
    options: dict[str, Any] = {"encoding": like.encoding if like else "utf-8", "errors": "backslashreplace"}
    if os.isatty(descriptor):  # it cannot fill up, and a Windows console needs Python's own class
        return open(descriptor, "w", buffering=1, closefd=False, **options)
    raw = kind(descriptor, "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(raw), line_buffering=True, **options)


def prepare() -> None:
    """Call it first: the next file to be opened would take the place of a closed stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stderr = _text(2, _Remarks, sys.stderr)


@contextmanager
def answering(alone: bool) -> Iterator[None]:
    """`sys.stdout` is the answer's in this block. If `alone`, descriptor 1 leads to standard error for good.

    For good, because a native library may hold its output back until the process exits.
    """
    answer = _text(os.dup(1) if alone else 1, _Answer, sys.stdout)
    if alone:
        os.dup2(2, 1)
    with redirect_stdout(answer):
        yield
