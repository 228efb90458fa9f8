"""`repeat`: the same side again and again, here and in fresh processes. Any bit counts."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterator

from divergence.diagnosis import training as loops
from divergence.diagnosis.pair import Pair
from divergence.diagnosis.reruns import Origins
from divergence.diagnosis.verdict import Summary
from divergence.sides.opening import Session, Sides
from divergence.spec import SideSpec, Tolerance
from divergence.trace.result import Curves, Place, Repeats, Result
from divergence.trace.schema import Key, Recording, Unchecked
from divergence.workloads import remedies
from divergence.workloads.compare import open_like
from divergence.workloads.context import Context, keep_evidence

_GUIDED_TRIES = 3  # an op that varies need not vary every time


def _digest(recording: Recording) -> str:
    words = sorted(f"{entry.slot}{entry.tensor.checksum}" for entry in recording.entries)
    return hashlib.sha256("".join(words).encode()).hexdigest()


class _Repeater:
    def __init__(self, context: Context, sides: Sides, side: SideSpec, runs: int) -> None:
        self._context, self._writer, self._sides, self._side = context, context.writer, sides, side
        self._runs, self._count = runs, sides.job.steps
        self._fresh = runs // 2 if sides.can_start_processes else 0
        self._main = sides.open(side)
        self._origins, self._curves = Origins(), Curves()
        self._outcomes: list[list[str]] = []
        self._leaders: dict[int, Recording] = {}
        self._shown: Pair | None = None  # the earliest step at which two runs part, in full
        self._varies_here = False

    def _steps(self, session: Session, count: int, last_update: bool = True) -> Iterator[Recording]:
        """Run from the start. Only the latest step's tensors can be read."""
        session.reset()
        for step in range(count):
            self._writer.clear_scratch()
            recording = session.record(step, self._main.given(step))
            if self._sides.job.training and (last_update or step < count - 1):
                recording.entries += session.fingerprints()
                recording.optimizer, updates = session.update(check=False)
                recording.entries += updates
            yield recording

    def _run(self, run: int, session: Session) -> int | None:
        """One run. Gives the step at which it parts from the first."""
        digests: list[str] = []
        self._outcomes.append(digests)
        parted = None
        for step, recording in enumerate(self._steps(session, self._count)):
            digests.append(_digest(recording))
            if parted is None and digests[step] != self._outcomes[0][step]:
                parted = step
            if run == 0 or parted == step:
                self._writer.add(Key(run=run, step=step), recording, "checksum")
            if run == 0 or parted is not None:
                pair = Pair(self._writer.recording(Key(step=step)), recording, self._writer, step)
                self._extend_curves(pair)
                if parted == step:
                    self._origins.from_checksums(pair)
        return parted

    def _extend_curves(self, pair: Pair) -> None:
        """The curves show, at each step, the run that is furthest from the first."""
        curves, step = self._curves, pair.step
        first, other = (side.recording.loss for side in pair.sides)
        if step == len(curves.steps):
            curves.steps.append(step)
            for series, value in zip(
                (*curves.losses, curves.loss_gap, curves.weight_gap), (first, first, 0.0, 0.0)
            ):
                series.append(value)
            return
        if (gap := loops.gap(first, other)) and gap > (curves.loss_gap[step] or 0):
            curves.loss_gap[step], curves.losses[1][step] = gap, other
        curves.weight_gap[step] = max(curves.weight_gap[step] or 0.0, loops.weight_gap(pair))

    def _up_to(self, session: Session, step: int, key: Key | None) -> Recording:
        """Run to a step again and stop before its update. With a key, its tensors are kept."""
        (recording,) = deque(self._steps(session, step + 1, last_update=False), maxlen=1)
        if key is None:
            return recording
        self._writer.add(key, recording)
        return self._writer.recording(key)

    def _locate(self, session: Session, step: int) -> None:
        """Guide the session through the step that parted: every origin shows, none is inherited."""
        key = Key(run=self._runs, step=step)
        if step not in self._leaders:
            self._leaders[step] = self._up_to(self._main, step, key)
        leader, earliest = self._leaders[step], self._shown is None or step < self._shown.step
        free = Pair(
            leader, self._up_to(session, step, key._replace(side=1) if earliest else None), self._writer, step
        )
        self._shown = free if earliest else self._shown
        self._origins.widen(free)
        for _ in range(_GUIDED_TRIES):
            guided = session.follow(step, leader, Tolerance(exact=True))
            self._origins.from_guided(Pair(leader, guided, self._writer, step), session)
        keep_evidence(self._writer, self._origins.judgement().findings, key)

    def _is_steady(self, side: SideSpec, thorough: bool) -> bool:
        """Whether the side repeats. Fresh processes are slow, so they are spared where they add nothing."""
        fresh = self._fresh if thorough or not self._varies_here else 0
        count = min(self._count, (self._shown.step if self._shown else 0) + 2)
        outcomes: set[tuple[str, ...]] = set()
        for is_fresh, runs in [(False, max(self._runs - fresh, 2)), *[(True, 1)] * fresh]:
            session = open_like(self._sides, self._main, side, is_fresh)
            try:
                for _ in range(runs):
                    outcomes.add(tuple(map(_digest, self._steps(session, count))))
                    if len(outcomes) > 1:
                        return False
            finally:
                self._sides.release(session)
        return True

    def repeat(self) -> Result:
        context, sides, main, info = self._context, self._sides, self._main, self._main.info()
        summary = Summary(context.header("repeat", sides.job, main, [info, info]), context.allow)
        context.require_space(main, main.given(0), 3)
        if not self._fresh:
            summary.skip(
                Unchecked("fresh processes", "a live model cannot be loaded again; pass a reference")
            )
        for run in range(self._runs):
            context.progress(f"Run {run + 1} of {self._runs}")
            is_fresh = run >= self._runs - self._fresh
            session = open_like(sides, main, self._side, fresh=True) if is_fresh else main
            if (step := self._run(run, session)) is not None:
                self._varies_here |= not is_fresh
                self._locate(session, step)
            if is_fresh:
                sides.release(session)
        first = self._writer.recording(Key())
        summary.add(self._shown or Pair(first, first, self._writer), self._origins.judgement())
        result = summary.finish()
        result.first_bits = next((Place(f.step, f.phase, f.layer) for f in result.findings), None)
        result.curves = self._curves if sides.job.training else None
        outcomes = len(set(map(tuple, self._outcomes)))
        result.repeats = Repeats(self._runs, self._fresh, outcomes, self._origins.spread)
        if any(finding.cause == "nondeterministic" for finding in result.findings):
            result.repeats = remedies.find(
                context, sides, main, self._side, result.repeats, self._is_steady, self._varies_here
            )
        return context.publish(result)


def repeat(context: Context, sides: Sides, side: SideSpec, runs: int) -> Result:
    context.progress("Loading the model")
    return _Repeater(context, sides, side, runs).repeat()
