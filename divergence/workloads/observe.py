"""`run`, and the API's `record`: turns what an observer sees into a trace."""

from __future__ import annotations

from collections.abc import Mapping

from divergence.diagnosis.checks.float64 import Float64Check
from divergence.diagnosis.single_trace import TraceSummary
from divergence.errors import summary
from divergence.sides.base import Pass, Runner
from divergence.sides.launch import job_digest, rank_and_size
from divergence.sides.live import add_control
from divergence.spec import Watchlist
from divergence.terms import SCRIPT_END
from divergence.trace.generation import Generation
from divergence.trace.result import Result
from divergence.trace.schema import Header, Key, Recording, SideInfo, Unchecked
from divergence.trace.summaries import StepSummary
from divergence.workloads.context import Context
from divergence.workloads.record import store_step


class Collector:
    """A `Receiver`. After `finish`, `result` says what the trace holds; it stays None if that is nothing."""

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
            job=job_digest() if size > 1 else None,
            follows=wanted.steps is None,
        )
        self._summary = TraceSummary(self._header)
        self._waiting: dict[Key, Recording] = {}  # calls in full, for their checks
        self._stored: list[Key] = []
        self._has_ended = False
        self.result: Result | None = None
        self.obstacle: str | None = None  # why nothing was recorded, if a model was called

    def describe(self, side: SideInfo) -> None:
        self._header.sides = [side]

    def take(self, key: Key, recording: Recording, in_full: bool) -> None:
        self._header.model = self._header.model or recording.model
        if in_full:
            self._waiting[key] = recording
        else:
            self._store(key, recording, in_full=False)

    def configured(self, configuration: dict[str, dict[str, str]]) -> None:
        for side in self._header.sides:
            side.configuration.update(configuration)

    def generated(self, generation: Generation) -> None:
        self._header.generations.append(generation)

    def summarised(self, step: StepSummary) -> None:
        self._header.summaries += 1
        if step.trains and self._header.training_from is None:
            self._header.training_from = step.step
        self._context.writer.add_summary(step)

    def renumber(self, keys: dict[Key, Key]) -> None:
        rank = self._header.rank
        self._context.writer.rename(
            {key._replace(rank=rank): keys[key]._replace(rank=rank) for key in self._stored}
        )
        self._stored = [keys[key] for key in self._stored]
        for generation in self._header.generations:
            moved = (keys[Key(step=step, part=part)] for step, part in generation.calls)
            generation.calls = [(key.step, key.part) for key in moved]
        self._waiting = {keys[key]: recording for key, recording in self._waiting.items()}

    def end(self, models: list[str], calls_left: int, gaps: list[Unchecked], resumed: bool) -> None:
        self._has_ended, self._header.model = True, ", ".join(models)
        self._header.gaps, self._header.resumed = gaps, resumed
        if calls_left:
            calls = f"{calls_left:,} call{'s' if calls_left > 1 else ''} of the script"
            reason = "they ran beside another thread's, under torch.func, or as a CUDA graph was captured"
            self._header.gaps.append(Unchecked(calls, reason, essential=True))

    def _store(self, key: Key, recording: Recording, in_full: bool) -> None:
        self._header.backward |= recording.backward
        place, writer = key._replace(rank=self._header.rank), self._context.writer
        store_step(writer, place, recording, in_full and not self._light, keep_batch=in_full)
        self._summary.add(key.step, recording, writer)
        self._stored.append(key)

    def finish(self, runners: Mapping[Key, Runner]) -> None:
        for key, recording in sorted(self._waiting.items()):
            if key in runners:
                self._check(key, Pass(recording, self._header.sides[0], runners[key]))
            self._store(key, recording, in_full=True)
        if not self._stored:
            reasons = (f"{gap.what}: {gap.reason.rstrip('.')}" for gap in self._header.gaps)
            self.obstacle = next(reasons, None)
            return
        steps = len({key.step for key in self._stored})
        if steps < (self._wanted.steps or 0):
            self._header.notes.append(f"The code stopped after {steps} of {self._wanted.steps} steps.")
        if not self._has_ended:
            self._header.gaps.append(Unchecked(SCRIPT_END, "its process died", essential=True))
        self._summary.result.unchecked += self._header.gaps
        self.result = self._summary.finish(self._context.writer.publish(self._header))

    def _check(self, key: Key, done: Pass) -> None:
        self._context.progress("Checking each layer against float64")
        try:
            Float64Check(done, self._context.writer).run(skip_root=bool(self._wanted.layers))
            add_control(done, key.step, everywhere=True)
        except Exception as error:  # what the script took hours to make must not be lost with it
            reason = f"it failed ({summary(error)}); please report this"
            done.recording.unchecked.append(
                Unchecked(f"the float64 check of step {key.step}", reason, essential=True)
            )
