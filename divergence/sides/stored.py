"""A trace as a side."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from divergence.errors import DivergenceError
from divergence.sides.base import Pass
from divergence.trace.files import rank_name
from divergence.trace.reader import Trace
from divergence.trace.schema import Recording
from divergence.trace.writer import Writer

MOST_RANKS = 1 << 16


class StoredSide:
    """Its tensors can be read through `writer`, like those of a running side."""

    def __init__(self, trace: Trace, writer: Writer) -> None:
        if trace.header.command not in ("record", "run") or len(trace.header.sides) != 1:
            raise DivergenceError(
                f"{trace.path} is the result of a comparison, not one side's trace. "
                f"See it with: divergence report {trace.path}"
            )
        self.trace, self.info, self._writer = trace, trace.header.sides[0], writer
        self.steps = {key.step: key for key in trace.keys if not key.guided}
        self._latest: tuple[int, Recording] | None = None
        if not self.steps:
            raise DivergenceError(f"{trace.path} holds no step. Record it again.")

    def recording(self, step: int) -> Recording:
        if step not in self.steps:
            raise DivergenceError(f"{self.trace.path} lacks step {step}. Record it again.")
        if self._latest and self._latest[0] == step:
            return self._latest[1]
        recording = self.trace.verified(self.steps[step])
        if not recording.calls:
            raise DivergenceError(f"{self.trace.path} is corrupt: a step has no layer call. Record it again.")
        self._latest = step, self._writer.borrow(recording, self.trace)
        return recording

    def batch(self, step: int) -> Recording | None:
        recording = self.recording(step)
        return recording if all(entry.tensor.ref for entry in recording.role("batch", "target")) else None

    def run(self, step: int, source: Recording | None) -> Pass:
        return Pass(self.recording(step), self.info)

    def add_control(self, step: int, done: Pass, everywhere: bool) -> None:
        """A trace holds the control that was run when it was recorded."""

    def end_step(self, step: int, done: Pass) -> None:
        """A trace holds its optimizer's steps."""


def open_ranks(stack: ExitStack, path: Path, writer: Writer) -> list[StoredSide | None]:
    """The trace at `path`, or those of the ranks that were told to write there, with None for any missing."""

    def side(file: Path) -> StoredSide:
        return StoredSide(stack.enter_context(Trace(file)), writer)

    if not rank_name(path, 0).exists():
        return [side(path)]
    if path.exists():
        raise DivergenceError(
            f"Both {path} and {rank_name(path, 0)} exist, and they are from different runs. "
            "Move the older one away."
        )
    first = side(rank_name(path, 0))
    others = (rank_name(path, rank) for rank in range(1, min(first.trace.header.world_size, MOST_RANKS)))
    return [first, *(side(file) if file.exists() else None for file in others)]
