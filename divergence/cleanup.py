"""Ends a process's children and deletes its unfinished files once it is gone, however it went.

A process that is killed cannot do that, and a busy one cannot be asked to. So a small cleaner process reads
a list of them from a pipe, and acts when the pipe closes. The cleaner is this file, run as a script.
"""

from __future__ import annotations

import atexit
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_lock = threading.Lock()
_pipe: IO[bytes] | None = None
_cleaner: subprocess.Popen[bytes] | None = None


def remove_at_end(path: Path) -> None:
    """Name a file or folder that must not outlive this process. No other may ever get that name."""
    _tell("path", os.path.abspath(path))


@contextmanager
def temporary_folder() -> Iterator[Path]:
    # Windows refuses to delete a file that is still mapped. The cleaner then does it later.
    with tempfile.TemporaryDirectory(prefix="divergence-", ignore_cleanup_errors=True) as name:
        remove_at_end(Path(name))
        yield Path(name)


@contextmanager
def child_process(command: list[str], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """A `Popen` that outlives neither the block nor this process."""
    process = subprocess.Popen(command, **options)
    try:
        _tell("started", process.pid)
        yield process
    finally:
        with suppress(OSError), process:  # closes its pipes, and waits
            process.kill()
        _tell("ended", process.pid)


def send(line: bytes) -> None:
    """Add a line to the cleaner's list. The work goes on even if there can be no cleaner."""
    global _cleaner, _pipe
    with _lock, suppress(OSError):
        if _pipe is None:
            # In a session or console of its own, so that a signal to our whole group spares it.
            _cleaner = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__],
                stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, cwd=os.path.abspath(os.sep),
                start_new_session=True, creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )  # fmt: skip
            _pipe = _cleaner.stdin
        assert _pipe
        _pipe.write(line)


def share_cleaner(pipe: IO[bytes]) -> None:
    """Write this process's list to a parent, which hands each line to its own `send`."""
    global _pipe
    _pipe = pipe


@atexit.register
def finish() -> None:
    """Have this process's own cleaner act now, and wait for it."""
    global _cleaner, _pipe
    if _cleaner:
        _cleaner.communicate()
        _cleaner = _pipe = None


def _tell(kind: str, value: str | int) -> None:
    send(json.dumps([kind, value]).encode() + b"\n")


def _after_fork() -> None:
    """A forked process, such as a data loader's worker, must not hold the pipe open."""
    global _cleaner, _lock, _pipe
    if _pipe:
        _pipe.close()
    if _cleaner:
        _cleaner.poll()  # finds that it is no child of ours, so that dropping it gives no warning
    _lock, _pipe, _cleaner = threading.Lock(), None, None


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def _remove(path: str) -> bool:
    with suppress(OSError):
        shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)
    return not os.path.lexists(path)


def _clean() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a job scheduler sends it to every process
    children, paths = set(), []
    for kind, value in map(json.loads, sys.stdin.buffer):
        if kind == "path":
            paths.append(value)
        elif kind == "started":
            children.add(value)
        else:
            children.discard(value)
    for child in children:
        with suppress(OSError):
            os.kill(child, getattr(signal, "SIGKILL", signal.SIGTERM))
    for _ in range(40):  # on Windows, a file stays in use for a moment after its process is killed
        if not (paths := [path for path in paths if not _remove(path)]):
            break
        time.sleep(0.05)


if __name__ == "__main__":
    _clean()
