"""The loop over steps that are compared by layer, and the passes that most commands feed it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from divergence.diagnosis.comparison import Comparison, Step
from divergence.diagnosis.verdict import Summary
from divergence.sides.base import Pass, Side
from divergence.sides.live import LiveSide
from divergence.trace.schema import Entry, Key, Recording
from divergence.workloads.context import Context


def compare_steps(
    context: Context,
    summary: Summary,
    sides: Sequence[Side],
    calls: Iterable[tuple[int, int]],
    lead: int = 0,
    scripts: bool = False,
    rank: int = 0,
    light: bool = False,
) -> None:
    """`calls` are steps, each with a part: a script may call its models several times in one.

    With `light`, the side that follows stores only its results, unless the diagnosis needs more.
    """
    writer, result = context.writer, summary.result
    comparison = Comparison(summary, sides, writer, context.progress, lead, scripts, rank)
    for step, waits in _steps(context, summary, comparison, sides, calls, lead, light):
        comparison.judge_layers(step)
        for side, done in zip(sides, step.passes):
            side.end_step(step.number, done)
        context.progress("Comparing the results")
        before = bool(result.findings), result.first_bits is not None
        context.keep_evidence(comparison.judge_results(step), Key(lead, rank, step=step.number))
        # Of many steps, the tensors are kept of the first that differs, and of the first with a finding.
        matters = not waits or (bool(result.findings), result.first_bits is not None) != before
        for number, done in enumerate(step.passes if any(done.runner for done in step.passes) else ()):
            writer.add(
                Key(number, step=step.number, part=step.part),
                done.recording,
                "full" if matters else "checksum",
            )
        if step.guided and matters:
            writer.add(
                Key(1 - lead, step=step.number, guided=True, part=step.part), _with_suspects_only(step.guided)
            )
        writer.clear_scratch()


def _with_suspects_only(guided: Recording) -> Recording:
    """What only the guided side has was stored for its replays, and its free pass shows the like."""

    def is_suspect(entry: Entry) -> bool:
        return guided.first_of(entry).own_error is not None

    entries = [e if is_suspect(e) else replace(e, tensor=replace(e.tensor, ref=None)) for e in guided.entries]
    return replace(guided, entries=entries)


def _steps(
    context: Context,
    summary: Summary,
    comparison: Comparison,
    sides: Sequence[Side],
    calls: Iterable[tuple[int, int]],
    lead: int,
    light: bool,
) -> Iterator[tuple[Step, bool]]:
    """Each side's free pass on side 0's batch, and whether that waits in the scratch file."""
    writer, header = context.writer, summary.result.header
    for count, (step, part) in enumerate(calls):
        waits, passes = header.training is not None or bool(header.generate and step), dict[int, Pass]()
        with writer.keeping(None if waits else Key(step=step, part=part)):
            source = None if part and count else sides[0].batch(step)
        for number in (lead, 1 - lead):
            context.progress(
                f"Side {number}, {sides[number].info.spec}" + (f", step {step}" if waits else "")
            )
            with writer.keeping(None if waits else Key(number, step=step, part=part)):
                side, leader = sides[number], passes.get(lead)
                if light and leader and not waits and isinstance(side, LiveSide):
                    passes[number] = side.run_beside(step, source, leader.recording)
                else:
                    passes[number] = side.run(step, source, part)
        renamed = comparison.aligned(passes[0].recording, passes[1].recording)
        if renamed is not passes[0].recording and source and passes[1].runner and renamed.role("draw"):
            passes[1] = sides[1].run(step, renamed)  # a trace's draws are found only under this side's names
        for number, side in enumerate(sides if not count else ()):
            with writer.keeping(None if waits else Key(number, step=step, part=part)):
                side.add_real_results(passes[number], f"side {number}")
        passes[0] = replace(passes[0], recording=comparison.aligned(passes[0].recording, passes[1].recording))
        yield Step(step, part, [passes[0], passes[1]]), waits
