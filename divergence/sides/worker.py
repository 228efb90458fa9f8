"""The child process of a side: it runs one `Runner` and answers calls to its methods."""

from __future__ import annotations

import signal
import sys
from typing import Any

from divergence.errors import DivergenceError
from divergence.sides.channel import Parent
from divergence.spec import Job, SideSpec, Source


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when this process ends
    parent = Parent()
    runners: list[Any] = []

    def start(source: Source, need_batch: bool, side: SideSpec, job: Job) -> None:
        try:
            from divergence.sides.torch import loaders, runner
        except (ImportError, AttributeError) as error:
            raise DivergenceError(
                f"{sys.executable} cannot run a side ({error}). It needs torch 2.9 or newer, and NumPy."
            ) from None
        runners.append(runner.TorchRunner(loaders.load(source, need_batch), side, job, parent))

    parent.serve(lambda method: getattr(runners[0], method) if runners else start)
