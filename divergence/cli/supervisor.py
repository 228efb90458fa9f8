"""Outlives a model that kills its own process, so that even then the answer is a message and exit 2.

The command runs in a second interpreter and not in a fork: Windows has none, and Metal fails in one.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable

from divergence import cleanup
from divergence.cli.streams import fail, say
from divergence.errors import ending

if sys.platform == "win32":
    import msvcrt

_VARIABLE = "DIVERGENCE_SUPERVISOR"
_STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def supervised(command: Callable[[], int]) -> int:
    """Start this program again, and run `command` there."""
    if inherited := os.environ.pop(_VARIABLE, None):
        return _work(command, int(inherited))
    return _supervise()


def _work(command: Callable[[], int], inherited: int) -> int:
    """The pipe to the supervisor carries the cleaner's list, then the exit status."""
    if sys.platform == "win32":
        inherited = msvcrt.open_osfhandle(inherited, os.O_WRONLY)
    os.set_inheritable(inherited, False)
    cleanup.share_cleaner(os.fdopen(inherited, "wb", buffering=0))
    status = command()
    cleanup.send(b"%d\n" % status)
    return status


def _supervise() -> int:
    reading, writing = os.pipe()
    os.set_inheritable(writing, True)
    inherited = writing
    if sys.platform == "win32":
        inherited = msvcrt.get_osfhandle(writing)
    command, environment = [sys.executable, *sys.orig_argv[1:]], {**os.environ, _VARIABLE: str(inherited)}
    stopped: list[int] = []
    reported = None
    with cleanup.child_process(command, env=environment, close_fds=False) as worker:
        os.close(writing)

        def stop(number: int, _: object) -> None:
            stopped.append(number)
            worker.kill()

        for number in _STOPS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, stop)
        with open(reading, "rb") as lines:
            for line in lines:
                if line.strip().isdigit():
                    reported = int(line)
                else:
                    cleanup.send(line)
        status = worker.wait()
    cleanup.finish()
    if reported is not None:
        return reported
    if stopped:
        say("\nInterrupted. Earlier results are untouched.")
        return 128 + stopped[0]
    remedy = "Run the model alone on each side to see which one fails."
    if "SIGKILL" in ending(status):
        remedy = "It probably ran out of memory: use a smaller batch or --no-backward."
    say("")
    fail(f"The process that ran the model {ending(status)}. {remedy}")
    return 2
