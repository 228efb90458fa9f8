"""The child process of a side: it runs one `Runner` and answers calls to its methods."""

from __future__ import annotations

import signal
from contextlib import ExitStack
from typing import Any

from divergence.sides import subjects
from divergence.sides.channel import Parent
from divergence.spec import Job, SideSpec, Source


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when this process ends
    parent = Parent()
    runners: list[Any] = []

    def start(source: Source, need_batch: bool, side: SideSpec, job: Job) -> None:
        model = stack.enter_context(subjects.loaded(source, need_batch, side))
        runners.append(model.runner(side, job, parent))

    with ExitStack() as stack:
        parent.serve(lambda method: getattr(runners[0], method) if runners else start)
