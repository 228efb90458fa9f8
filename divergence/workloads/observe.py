"""`run`, and the API's `record`: turns what an observer sees into a trace."""

from __future__ import annotations

import os
from typing import Any

from divergence.diagnosis.self_check import SelfCheck
from divergence.diagnosis.single_trace import TraceSummary
from divergence.sides.base import Pass, Runner
from divergence.sides.live import add_control
from divergence.spec import Watchlist
from divergence.trace.result import Result
from divergence.trace.schema import Header, Key, Recording
from divergence.workloads.context import Context
from divergence.workloads.record import store_step


def rank_and_size() -> tuple[int, int]:
    """This process's place under torchrun."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdigit() and size.isdigit() else (0, 1)


class Collector:
    """After `finish`, `result` says what the trace holds; it stays None if no step was recorded."""

    def __init__(self, context: Context, wanted: Watchlist, light: bool) -> None:
        self._context, self._wanted, self._light = context, wanted, light
        rank, size = rank_and_size()
        self._header = Header(
            "run",
            batch="the script's own",
            command_line=context.command_line,
            train=None,
            backward=False,
            layers=wanted.layers,
            depth=wanted.depth,
            rank=rank,
            world_size=size,
        )
        self._summary = TraceSummary(self._header)
        self._full: Recording | None = None
        self._steps: set[int] = set()
        self.result: Result | None = None

    def receive(self, kind: str, *content: Any) -> None:
        if kind == "side":
            self._header.sides, self._header.model = [content[0]], content[1]
            return
        step, recording = content
        self._steps.add(step)
        if step == self._wanted.full:
            self._full = recording
        else:
            self._store(step, recording, full=False)

    def _store(self, step: int, recording: Recording, full: bool) -> None:
        self._header.backward |= recording.backward
        store_step(
            self._context.writer,
            Key(rank=self._header.rank, step=step),
            recording,
            full,
            step == self._wanted.full,
        )
        self._summary.add(step, recording, self._context.writer)

    def finish(self, runner: Runner | None) -> None:
        if not self._steps:
            return
        if self._full is not None:
            if runner is not None:
                self._context.progress("Checking each layer against float64")
                done = Pass(self._full, self._header.sides[0], runner)
                SelfCheck(done, self._context.writer).run(skip_root=bool(self._wanted.layers))
                add_control(done, self._wanted.full, everywhere=True)
            self._store(self._wanted.full, self._full, not self._light)
        if len(self._steps) < self._wanted.steps:
            self._header.notes.append(
                f"The code stopped after {len(self._steps)} of {self._wanted.steps} steps."
            )
        self.result = self._summary.finish(self._context.writer.publish(self._header))
