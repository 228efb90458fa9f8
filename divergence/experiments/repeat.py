"""`repeat`: the same side again and again, here and in fresh processes. Any bit counts."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from divergence.analysis import causes, offline
from divergence.analysis.pair import Pair, label, same
from divergence.analysis.summary import Judgement, Summary
from divergence.errors import ReplayError
from divergence.experiments import remedies
from divergence.experiments.compare import open_like
from divergence.experiments.context import Context, keep_evidence
from divergence.numerics.measure import Difference
from divergence.runners.sides import Session, Sides
from divergence.spec import Side, Tolerance
from divergence.trace.result import Curves, Finding, Repeats, Result
from divergence.trace.schema import TOTALS, Call, CallKey, Entry, Key, Op, Recording, Unchecked

_GUIDED_TRIES = 3


def _digest(recording: Recording) -> str:
    words = sorted(f"{entry.slot}{entry.tensor.checksum}" for entry in recording.entries)
    return hashlib.sha256("".join(words).encode()).hexdigest()


@dataclass
class _Runner:
    context: Context
    sides: Sides
    main: Session

    def steps(self, session: Session, count: int, last_update: bool = True) -> Iterator[Recording]:
        """Run from the start. Only the latest step's tensors can be read."""
        session.reset()
        for step in range(count):
            self.context.writer.clear_scratch()
            recording = session.record(step, self.main.given(step))
            if self.sides.job.training and (last_update or step < count - 1):
                recording.entries += session.fingerprints()
                recording.optimizer, updates = session.update(check=False)
                recording.entries += updates
            yield recording

    def kept(self, session: Session, key: Key) -> Recording:
        """Run to the key's step, stop before its update, and keep its tensors."""
        (recording,) = deque(self.steps(session, key.step + 1, last_update=False), maxlen=1)
        self.context.writer.add(key, recording)
        return self.context.writer.recording(key)

    def identical(self, side: Side, here: int, fresh: int, count: int) -> bool:
        """Whether `here` runs in one process and `fresh` in their own all give the same bits."""
        outcomes: set[tuple[str, ...]] = set()
        for is_fresh, runs in [(False, here), *[(True, 1)] * fresh]:
            session = open_like(self.sides, self.main, side, is_fresh)
            try:
                for _ in range(runs):
                    outcomes.add(tuple(map(_digest, self.steps(session, count))))
                    if len(outcomes) > 1:
                        return False
            finally:
                self.sides.release(session)
        return True


@dataclass
class _Origins:
    """The calls whose own code changed on identical inputs."""

    found: dict[tuple[CallKey, str], Finding] = field(default_factory=dict)
    spread: Difference | None = None

    def add(
        self, pair: Pair, call: Call, entry: Entry, difference: Difference | None, op: Op | None = None
    ) -> None:
        index = pair.sides[1]
        base = pair.finding(
            call, entry.phase, "nondeterministic", tensor=label(entry.slot, call.key), difference=difference,
            order=index.order(call, entry.phase, None, entry.slot),
        )  # fmt: skip
        if entry.role == "draw":
            finding = replace(
                base,
                cause="random",
                confirmed=True,
                detail="it draws from a generator that no global seed reaches",
            )
        else:
            finding = causes.varying(base, call, op)
            finding.source = op.source if op and op.source else finding.source
        known = self.found.get((call.key, entry.phase))
        if known is None or (
            (known.op, known.cause) == (None, "nondeterministic") and (op or not known.difference)
        ):
            self.found[call.key, entry.phase] = finding

    def from_checksums(self, pair: Pair) -> None:
        """Two free runs: a call that got the same bits and gave other ones."""
        index, other = pair.sides[1], pair.sides[0]

        def differs(entry: Entry) -> bool:
            return entry.slot in other.entries and not same(entry.tensor, other.entries[entry.slot].tensor)

        for (key, phase), entries in index.made.items():
            operands = index.operands(key, phase)
            drew = next((e for e in operands if e.role == "draw" and differs(e)), None)
            inherited = any(differs(e) for e in operands if e.role != "draw")
            if phase == "backward" and any(map(differs, index.made.get((key, "forward"), []))):
                continue
            if not inherited and (entry := drew or next(filter(differs, entries), None)):
                self.add(pair, index.calls[key], entry, None)
        first = pair.first_difference
        if first and not self.found:
            call = index.calls.get(CallKey(first.layer, first.call), index.recording.calls[0])
            self.add(pair, call, first, None)

    def from_guided(self, pair: Pair, session: Session) -> None:
        index = pair.sides[1]
        changed = [e for e in index.recording.entries if e.own and not e.own.identical]
        moved = {e.point for e in changed if e.role == "grad"} | {e.point for e in index.recording.outputs()}
        for entry in changed:
            summed = entry.role in TOTALS and entry.point not in moved
            if not (entry.made or entry.role == "draw" or summed):
                continue
            call = (
                index.recording.calls[entry.owner]
                if entry.owner >= 0 and not summed
                else index.recording.calls[0]
            )
            known = self.found.get((call.key, entry.phase))
            if known and (known.op or known.cause == "random") and known.difference:
                continue
            op = _varying_op(session, call, entry.phase) if entry.made else None
            if entry.phase == "backward" and op is None and (call.key, "forward") in self.found:
                continue  # its own forward pass feeds it
            if known and not known.difference:
                del self.found[call.key, entry.phase]
            self.add(pair, call, entry, pair.difference(entry.slot, ulp=True), op)

    def widen(self, pair: Pair) -> None:
        results = [*pair.sides[1].recording.outputs(), *pair.sides[1].recording.role("param_grad")]
        measured = [
            d for entry in results if (d := pair.difference(entry.slot, ulp=True)) and not d.identical
        ]
        self.spread = max([*measured, *filter(None, [self.spread])], key=lambda d: d.rel, default=None)


def _varying_op(session: Session, call: Call, phase: str) -> Op | None:
    with suppress(ReplayError):
        return next(iter(session.inspect(call.key, phase == "backward", rerun=True)[-1].ops), None)
    return None


def repeat(context: Context, sides: Sides, side: Side, runs: int) -> Result:
    context.progress("Loading the model")
    writer, count = context.writer, sides.job.steps
    main = sides.open(side)
    runner, info = _Runner(context, sides, main), main.info()
    summary = Summary(context.header("repeat", sides.job, main, [info, info]), context.allow)
    context.require_space(main, main.given(0), 2)
    fresh = runs // 2 if sides.can_start_processes else 0
    if not fresh:
        summary.skip(
            Unchecked("fresh processes", "a live model cannot be loaded again; pass a code reference")
        )
    outcomes: list[list[str]] = []
    origins, parted, varies_here = _Origins(), count, False
    shown: Pair | None = None
    for run in range(runs):
        context.progress(f"Run {run + 1} of {runs}")
        is_fresh = run >= runs - fresh
        session = open_like(sides, main, side, fresh=True) if is_fresh else main
        outcomes.append([])
        for step, recording in enumerate(runner.steps(session, count)):
            outcomes[run].append(_digest(recording))
            if run == 0 or (
                outcomes[run][step] != outcomes[0][step] and outcomes[run][:step] == outcomes[0][:step]
            ):
                writer.add(Key(run=run, step=step), recording, "checksum")
            if (run and outcomes[run][step] != outcomes[0][step]) or run == 1:
                _extend(summary.result, writer.recording(Key(step=step)), recording, step, context)
        step = next((s for s in range(count) if outcomes[run][s] != outcomes[0][s]), None)
        if step is not None:
            varies_here |= not is_fresh
            origins.from_checksums(
                Pair(
                    writer.recording(Key(step=step)), writer.recording(Key(run=run, step=step)), writer, step
                )
            )
            pair = _locate(runner, origins, session, step, Key(run=runs + run, step=step))
            shown, parted = (pair, step) if shown is None or step < parted else (shown, parted)
        if is_fresh:
            sides.release(session)
    first = writer.recording(Key())
    own = Judgement(
        list(origins.found.values()),
        {key: (f.difference.rel, 0.0) for key, f in origins.found.items() if f.difference},
    )
    summary.add(shown or Pair(first, first, writer), own)
    result = summary.finish()
    result.repeats = Repeats(runs, fresh, len(set(map(tuple, outcomes))), origins.spread)
    if any(finding.cause == "nondeterministic" for finding in result.findings):

        def test(changed: Side, thorough: bool) -> bool:
            in_fresh = fresh if thorough or not varies_here else 0
            return runner.identical(changed, max(runs - in_fresh, 2), in_fresh, min(count, parted + 2))

        result.repeats = remedies.find(context, sides, main, side, result.repeats, test, varies_here)
    return context.publish(result)


def _extend(result: Result, first: Recording, recording: Recording, step: int, context: Context) -> None:
    """The curves show, at each step, the run that is furthest from the first."""
    if result.header.training is None:
        return
    curves = result.curves = result.curves or Curves()
    if step == len(curves.steps):
        for series in (curves.steps, *curves.losses, curves.loss_gap, curves.weight_gap):
            series.append(0)
        curves.steps[step], curves.losses[0][step], curves.losses[1][step] = step, first.loss, first.loss
    if (gap := offline.gap(first.loss, recording.loss)) and gap > (curves.loss_gap[step] or 0):
        curves.loss_gap[step], curves.losses[1][step] = gap, recording.loss
    apart = offline.weight_gap(Pair(first, recording, context.writer))
    curves.weight_gap[step] = max(curves.weight_gap[step] or 0.0, apart)


def _locate(runner: _Runner, origins: _Origins, session: Session, step: int, key: Key) -> Pair:
    """Run to the step that parted again, and guide `session` through it by the main session."""
    writer = runner.context.writer
    theirs = runner.kept(session, key._replace(side=1))
    leader = runner.kept(runner.main, key)
    free = Pair(leader, theirs, writer, step)
    origins.widen(free)
    for _ in range(_GUIDED_TRIES):
        guided = session.follow(step, leader, Tolerance(exact=True))
        origins.from_guided(Pair(leader, guided, writer, step), session)
    keep_evidence(writer, list(origins.found.values()), key)
    return free
