"""The one loop over the steps of two sides, for `compare`, `--against` and `diff`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from divergence.diagnosis.comparison import Comparison
from divergence.diagnosis.verdict import Summary
from divergence.sides.base import Pass, Side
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
) -> None:
    """`calls` are steps, each with a part: a script may call its models several times in one."""
    writer, result = context.writer, summary.result
    comparison = Comparison(summary, sides, writer, context.progress, lead, scripts, rank)
    training = result.header.training is not None
    for step, part in calls:
        waits = training or bool(result.header.generate and step)
        passes = _run(context, comparison, sides, step, part, lead, waits)
        ledger = comparison.judge_layers(step, part, passes)
        for side, done in zip(sides, passes):
            side.end_step(step, done)
        context.progress("Measuring how the error builds up")
        before = bool(result.findings), result.first_bits is not None
        context.keep_evidence(comparison.close_step(step, passes, ledger), Key(lead, rank, step=step))
        # Of many steps, the tensors are kept of the first that differs, and of the first with a finding.
        matters = not waits or (bool(result.findings), result.first_bits is not None) != before
        for number, done in enumerate(passes if any(done.runner for done in passes) else ()):
            writer.add(Key(number, step=step), done.recording, "full" if matters else "checksum")
        if comparison.guided and matters:
            writer.add(Key(1 - lead, step=step, guided=True), _with_suspects_only(comparison.guided))
        writer.clear_scratch()


def _with_suspects_only(guided: Recording) -> Recording:
    """What only the guided side has was stored for its replays, and its free pass shows the like."""

    def is_suspect(entry: Entry) -> bool:
        return guided.first_of(entry).own_error is not None

    entries = [e if is_suspect(e) else replace(e, tensor=replace(e.tensor, ref=None)) for e in guided.entries]
    return replace(guided, entries=entries)


def _run(
    context: Context,
    comparison: Comparison,
    sides: Sequence[Side],
    step: int,
    part: int,
    lead: int,
    waits: bool,
) -> list[Pass]:
    """Each side's free pass on side 0's batch. If it `waits`, that is in the scratch file."""
    writer, passes = context.writer, {}
    with writer.keeping(None if waits else Key(step=step)):
        source = None if part else sides[0].batch(step)
    for number in (lead, 1 - lead):
        context.progress(f"Side {number}, {sides[number].info.spec}" + (f", step {step}" if waits else ""))
        with writer.keeping(None if waits else Key(number, step=step)):
            passes[number] = sides[number].run(step, source, part)
    renamed = comparison.aligned(passes[0].recording, passes[1].recording)
    if renamed is not passes[0].recording and source and passes[1].runner and renamed.role("draw"):
        passes[1] = sides[1].run(step, renamed)  # a trace's draws are found only under this side's names
    return [replace(passes[0], recording=renamed), passes[1]]
