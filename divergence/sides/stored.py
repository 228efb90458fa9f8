"""A trace as a side."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import groupby

from divergence.errors import DivergenceError
from divergence.sides.base import Pass
from divergence.sides.layers import public_arguments
from divergence.trace.generation import Generation
from divergence.trace.reader import Trace
from divergence.trace.schema import Key, Recording
from divergence.trace.summaries import StepSummary
from divergence.trace.writer import Writer


class StoredSide:
    """Its tensors can be read through `writer`, like those of a running side."""

    def __init__(self, trace: Trace, writer: Writer) -> None:
        if trace.header.command not in ("record", "run") or len(trace.header.sides) != 1:
            raise DivergenceError(
                f"{trace.path} is the result of a comparison, not one side's trace. "
                f"See it with: divergence report {trace.path}"
            )
        self.trace, self._writer = trace, writer
        self.info = replace(trace.header.sides[0], trace=trace.path.name)
        self.calls = {(key.step, key.part): key for key in trace.keys if not key.guided}
        self._shift = 0
        self._latest: tuple[Key, Recording] | None = None
        if not self.calls:
            raise DivergenceError(f"{trace.path} holds no step. Record it again.")

    @property
    def steps(self) -> list[int]:
        return sorted({step for step, _ in self.calls})

    def generation(self) -> Generation:
        if not self.trace.header.generations:
            raise DivergenceError(f"{self.trace.path} is corrupt: it lacks its tokens. Record it again.")
        return self.trace.header.generations[0]

    def shift(self, steps: int) -> None:
        """Number the steps from a later start."""
        self._shift += steps
        self.calls = {(step + steps, part): key for (step, part), key in self.calls.items()}

    def without(self, places: Collection[tuple[int, int] | None]) -> StoredSide:
        """The other calls of a step move up."""
        side, kept = copy.copy(self), sorted(self.calls.keys() - set(places))
        if places:
            steps = groupby(kept, key=lambda place: place[0])
            side.calls = {
                (step, part): self.calls[place] for step, own in steps for part, place in enumerate(own)
            }
        return side

    def saved_weights(self, step: int) -> list[str]:
        """The checksums of what a checkpoint would hold as a step begins."""
        state = self.trace.recording(self.calls[min(call for call in self.calls if call[0] == step)]).role(
            "state"
        )
        return [entry.tensor.checksum for entry in state if not entry.unsaved]

    def recording(self, step: int, part: int = 0) -> Recording:
        if (key := self.calls.get((step, part))) is None:
            raise DivergenceError(f"{self.trace.path} lacks step {step}. Record it again.")
        if self._latest is None or self._latest[0] != key:
            recording = self.trace.verified(key)
            if not recording.calls:
                raise DivergenceError(
                    f"{self.trace.path} is corrupt: a step has no layer call. Record it again."
                )
            for call in recording.calls:  # earlier releases wrote more of them down
                call.arguments = public_arguments(call.arguments)
            self._latest = key, self._writer.borrow(recording, self.trace)
        return self._latest[1]

    def batch(self, step: int) -> Recording | None:
        recording = self.recording(step)
        return recording if all(entry.tensor.ref for entry in recording.role("batch", "target")) else None

    def run(self, step: int, source: Recording | None, part: int = 0) -> Pass:
        return Pass(self.recording(step, part), self.info)

    @property
    def is_shifted(self) -> bool:
        return self._shift != 0

    def summaries(self) -> Iterator[StepSummary]:
        for step in self.trace.summaries():
            yield replace(step, step=step.step + self._shift)

    def add_real_results(self, done: Pass, side: str) -> None:
        """A trace holds those that it was recorded with."""

    def add_control(self, step: int, done: Pass, everywhere: bool) -> None:
        """A trace holds the control that was run when it was recorded."""

    def end_step(self, step: int, done: Pass) -> None:
        """A trace holds its optimizer's steps."""
