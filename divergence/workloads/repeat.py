"""`repeat`: the same side again and again, here and in fresh processes. Any bit counts."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext, suppress

from divergence.diagnosis.checks import coverage
from divergence.diagnosis.checks.reruns import RerunCheck, other_loads
from divergence.diagnosis.curves import gap as gap_between
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair, same
from divergence.diagnosis.verdict import Summary
from divergence.errors import DivergenceError
from divergence.sides.base import Pass, Runner
from divergence.sides.opening import Runners
from divergence.spec import SideSpec, Tolerance
from divergence.terms import Role
from divergence.trace.result import Place, Repeats, Result
from divergence.trace.schema import Entry, Key, Recording, is_result
from divergence.workloads import remedies
from divergence.workloads.context import Context
from divergence.workloads.repeated_generation import RepeatedGeneration

_GUIDED_TRIES = 3  # an op that varies need not vary every time


def _digest(recording: Recording) -> str:
    words = sorted(f"{entry.slot}{entry.tensor.checksum}" for entry in recording.entries)
    return hashlib.sha256("".join(words).encode()).hexdigest()


class _Repeater:
    def __init__(self, context: Context, runners: Runners, side: SideSpec, runs: int) -> None:
        self._context, self._writer, self._runners, self._side = context, context.writer, runners, side
        self._fresh = runs // 2 if runners.can_start_processes else 0
        (self._main,) = runners.open_together(side)
        self._runs, self._job = runs, runners.job
        self._info, self._judge = self._main.info(), RerunCheck()
        self._summary = Summary(
            context.header("repeat", runners, self._main, [self._info] * 2), context.allow
        )
        self._outcomes: list[list[str]] = []
        self._leaders: dict[int, Recording] = {}
        self._shown: Pair | None = None  # the earliest step at which two runs part, in full
        self._varies_here = False
        self._count = self._job.generate or self._job.steps
        self._generation = RepeatedGeneration(self._main, self._writer) if self._job.generate else None

    def _steps(self, runner: Runner, count: int, last_update: bool = True) -> Iterator[Recording]:
        """Run from the start. Only the latest step's tensors can be read."""
        runner.reset()
        if self._generation:
            yield from self._generation.steps(runner, count, watches_last=not last_update)
            return
        for step in range(count):
            self._writer.clear_scratch()
            number, recording = runner.record(step, self._main.batch(step))
            if not step:
                self._add_unwatched(runner, number, recording)
            if self._job.training and (last_update or step < count - 1):
                recording.entries += runner.fingerprints()
                recording.optimizer, updates = runner.update(number, check=False)
                recording.entries += updates
            yield recording

    def _add_unwatched(self, runner: Runner, number: int, recording: Recording) -> None:
        """What the user's own program would give must repeat too, and in eval mode also without gradients."""
        passes: dict[Role, bool] = {"plain_output": self._job.backward}
        if self._job.backward and self._job.train is False:
            passes["inference_output"] = False
        for role, backward in passes.items():
            with (
                suppress(DivergenceError) if role == "inference_output" else nullcontext()
            ):  # it may need gradients
                outputs = {s: a for s, a in runner.unwatched(number, backward).items() if s.role == "output"}
                recording.entries += [
                    Entry(*s.with_role(role), self._writer.put(a, role)) for s, a in outputs.items()
                ]

    def _first_run(self) -> None:
        """The run that the others must match. By itself, it shows what there is to compare."""
        self._outcomes.append([])
        for step, recording in enumerate(self._steps(self._main, self._count)):
            self._outcomes[0].append(_digest(recording))
            self._writer.add(Key(step=step), recording, "checksum")
            pair = Pair(recording, recording, self._writer, step)
            ledger = Ledger()
            ledger.open_calls(pair, skip_root=bool(self._job.layers))
            coverage.require_numbers(pair, ledger)
            if self._job.backward:
                coverage.require_backward(pair, ledger)
            self._summary.add(pair, ledger)

    def _another_run(self, run: int, runner: Runner) -> int | None:
        """Gives the step at which it parts from the first run."""
        self._outcomes.append([])
        parted, curves = None, self._summary.curves
        for step, recording in enumerate(self._steps(runner, self._count)):
            self._outcomes[run].append(_digest(recording))
            if parted is None and self._outcomes[run][step] == self._outcomes[0][step]:
                continue
            pair = Pair(self._writer.recording(Key(step=step)), recording, self._writer, step)
            if parted is None:
                parted = step
                self._writer.add(Key(run=run, step=step), recording, "checksum")
                if not self._generation or len(recording.calls) > 1:  # else `_locate` watches that step
                    self._judge.from_checksums(pair)
            # The curves show, at each step, the run that is furthest from the first.
            if (gap := gap_between(curves.losses[0][step], recording.loss)) and gap > (
                curves.loss_gap[step] or 0
            ):
                curves.loss_gap[step], curves.losses[1][step] = gap, recording.loss
            curves.weight_gap[step] = max(curves.weight_gap[step] or 0.0, pair.pooled("state"))
        return parted

    def _try_other_seeds(self) -> None:
        """Our seeding hides a draw in eval mode, though it makes two of the user's own calls differ."""
        batch = self._main.batch(0)
        pair = Pair(self._main.record(0, batch)[1], self._main.record(1, batch)[1], self._writer)
        if any(not same(a.tensor, b.tensor) for a, b in pair.matched() if is_result(b.slot)):
            self._judge.from_other_seeds(pair)
            self._judge.widen(pair)
            self._shown = pair

    def _up_to(self, runner: Runner, step: int, key: Key | None) -> Recording:
        """Run to a step again and stop before its update. With a key, its tensors are kept."""
        (recording,) = deque(self._steps(runner, step + 1, last_update=False), maxlen=1)
        if key is None:
            return recording
        self._writer.add(key, recording)
        return self._writer.recording(key)

    def _locate(self, runner: Runner, step: int) -> None:
        """Guide the runner through the step that parted: every origin shows, none is inherited."""
        key = Key(run=self._runs, step=step)
        if step not in self._leaders:
            self._leaders[step] = self._up_to(self._main, step, key)
        leader, earliest = self._leaders[step], self._shown is None or step < self._shown.step
        free = Pair(
            leader, self._up_to(runner, step, key._replace(side=1) if earliest else None), self._writer, step
        )
        self._shown = free if earliest else self._shown
        self._judge.widen(free)
        for _ in range(_GUIDED_TRIES):
            number, guided = runner.follow(step, leader, Tolerance(exact=True), None)
            self._judge.from_guided(
                Pair(leader, guided, self._writer, step), Pass(guided, self._info, runner, number)
            )
        if not self._judge.findings:
            self._judge.from_checksums(free)
        self._context.keep_evidence(self._judge.findings, key)

    def _is_steady(self, side: SideSpec, thorough: bool) -> bool:
        """Whether the side repeats. Fresh processes are slow, so they are spared where they add nothing."""
        fresh = self._fresh if thorough or not self._varies_here else 0
        count = min(self._count, (self._shown.step if self._shown else 0) + 2)
        outcomes: set[tuple[str, ...]] = set()
        for is_fresh, runs in [(False, max(self._runs - fresh, 2)), *[(True, 1)] * fresh]:
            runner = self._runners.open(side, like=self._main, fresh=is_fresh)
            try:
                for _ in range(runs):
                    outcomes.add(tuple(map(_digest, self._steps(runner, count))))
                    if len(outcomes) > 1:
                        return False
            finally:
                self._runners.release(runner)
        return True

    def _fresh_runner(self) -> Runner:
        """It loads the model by itself, and then takes the first run's weights, so other faults show too."""
        runner, ledger = self._runners.open(self._side, fresh=True), Ledger()
        self._main.reset()
        ledger.add(other_loads(self._main.fingerprints(), runner.fingerprints()))
        if ledger.findings:
            self._summary.enter(ledger)
            runner.adopt(self._main.weights(as_loaded=True))
        return runner

    def repeat(self) -> Result:
        context, runners, main, summary = self._context, self._runners, self._main, self._summary
        if not self._generation:
            context.require_space(main, main.batch(0), 3)
        if not self._fresh:
            summary.skip("fresh processes", Gap.NO_FRESH_PROCESS)
        context.progress(f"Run 1 of {self._runs}")
        self._first_run()
        for run in range(1, self._runs):
            context.progress(f"Run {run + 1} of {self._runs}")
            is_fresh = run >= self._runs - self._fresh
            runner = self._fresh_runner() if is_fresh else main
            if (step := self._another_run(run, runner)) is not None:
                self._varies_here |= not is_fresh
                self._locate(runner, step)
            if is_fresh:
                runners.release(runner)
        if self._shown is None and self._job.train is False and not (self._job.training or self._generation):
            self._try_other_seeds()
        if self._shown:
            summary.add(self._shown, self._judge.ledger(self._shown))
        if self._generation:
            self._generation.report(summary)
        result = summary.finish()
        result.first_bits = next((Place(f.step, f.phase, f.layer) for f in result.findings), None)
        result.repeats = Repeats(
            self._runs, self._fresh, len(set(map(tuple, self._outcomes))), self._judge.spread
        )
        if any(finding.cause == "nondeterministic" for finding in result.findings):
            result.repeats = remedies.find(
                context, runners, main, self._side, result.repeats, self._is_steady, self._varies_here
            )
        return context.publish(result)


def repeat(context: Context, runners: Runners, side: SideSpec, runs: int) -> Result:
    context.progress("Loading the model")
    return _Repeater(context, runners, side, runs).repeat()
