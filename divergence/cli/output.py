"""Where a command's words go: the answer to stdout, progress and errors to stderr, reports to files."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from divergence.cli.streams import printable, say
from divergence.errors import DivergenceError
from divergence.trace.files import check_writable, replacing

if TYPE_CHECKING:
    from divergence.trace.result import Result

_RENDERERS = {"json": "json_report", "markdown": "markdown", "html": "html"}


def command_line(arguments: list[str], models: Collection[str] = ()) -> str:
    """The command as it is stored and shown. `models` are the words that name a model."""
    from divergence.report.privacy.command_lines import public_command
    from divergence.sides.loading.formats import is_model_id

    folders = [model for model in models if os.path.isdir(os.path.expanduser(model))]
    return public_command(["divergence", *arguments], list(filter(is_model_id, models)), folders)


@contextmanager
def working() -> Iterator[Callable[[str], None]]:
    """Gives a function that reports progress. What the model prints goes to stderr meanwhile."""
    live, said = sys.stderr.isatty(), set()

    def progress(message: str) -> None:
        stage = message.partition(", step")[0].rstrip("0123456789")
        if live:
            print(f"\r\x1b[K{printable(message)[:78]}", end="", file=sys.stderr, flush=True)
        elif stage not in said:
            say(message)
        said.add(stage)

    try:
        with redirect_stdout(sys.stderr):
            yield progress
    except SystemExit as stop:
        raise DivergenceError(
            f"The model's code called exit({stop.code!r}). "
            "Put its command line under `if __name__ == '__main__':`."
        ) from None
    finally:
        if live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Reports:
    """File names, or "-" for standard output."""

    json: str | None = None
    markdown: str | None = None
    html: str | None = None
    all_layers: bool = False

    def _wanted(self) -> dict[str, str]:
        return {kind: target for kind in _RENDERERS if (target := getattr(self, kind))}

    def check(self, *taken: str | Path | None) -> None:
        targets = list(self._wanted().values())
        if targets.count("-") > 1:
            raise DivergenceError("Only one report can go to standard output. Give the others file names.")
        files = [target for target in targets if target != "-"]
        for position, target in enumerate(files):
            check_writable(Path(target), [*taken, *files[:position]])

    def deliver(self, result: Result) -> None:
        from rich.console import Console

        from divergence.report import terminal

        for kind, target in self._wanted().items():
            text = import_module(f"divergence.report.{_RENDERERS[kind]}").render(result)
            data = (text.rstrip("\n") + "\n").encode(errors="backslashreplace")
            if target == "-":
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
            else:
                with replacing(Path(target)) as partial:
                    partial.write_bytes(data)
        targets = self._wanted()
        for_people = [target for kind, target in targets.items() if kind != "json" and target != "-"]
        terminal.show(Console(stderr="-" in targets.values()), result, self.all_layers, for_people)
