"""Outlives a model that kills its own process, so that even then the answer is a message and exit 2."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from divergence.trace.files import remove_partials

_folders: list[Path] = []
_pipes: list[int] = []  # in a supervised process, its line to the supervisor


def writes_in(folder: Path) -> None:
    """Name a folder where a sudden death would leave an unfinished file."""
    _folders.append(folder.resolve())
    for pipe in _pipes:
        os.write(pipe, os.fsencode(_folders[-1]) + b"\0")


def _end_with(lifeline: int) -> None:
    os.read(lifeline, 1)  # returns only when the supervisor is gone
    for folder in _folders:
        remove_partials(folder, os.getpid())
    os._exit(2)


def supervised(command: Callable[[], int]) -> int:
    """Run `command` in a forked process, before torch is loaded. Off Linux, just run it."""
    if sys.platform != "linux":  # Windows cannot fork, and Metal does not work in a forked process
        return command()
    (news, announce), (lifeline, held) = os.pipe(), os.pipe()
    child = os.fork()
    if child == 0:
        os.close(held)
        _pipes.append(announce)
        threading.Thread(target=_end_with, args=(lifeline,), daemon=True).start()
        status = command()
        os.write(announce, str(status).encode())
        return status
    stopped: list[int] = []

    def forward(number: int, _: object) -> None:
        stopped.append(number)
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)
    ending = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.write(announce, b" ")
    *folders, reported = os.read(news, 1 << 16).split(b"\0")
    if reported.strip():
        return int(reported)
    for folder in folders:
        remove_partials(Path(os.fsdecode(folder)), child)
    if stopped:
        print("\nInterrupted. Earlier results are untouched.", file=sys.stderr)
        return 128 + stopped[0]
    how = f"was killed by {signal.Signals(-ending).name}" if ending < 0 else f"exited with status {ending}"
    remedy = (
        "It probably ran out of memory: use a smaller batch or --no-backward."
        if ending == -signal.SIGKILL
        else ("Run the model alone on each side to see which one fails.")
    )
    print(f"\nerror: The process that ran the model {how}. {remedy}", file=sys.stderr)
    return 2
