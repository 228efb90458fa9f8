"""`diff`: two traces, or two sets of them rank by rank, with neither the model nor torch."""

from __future__ import annotations

import shlex
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from divergence.diagnosis.index import listed
from divergence.diagnosis.verdict import Summary
from divergence.errors import DivergenceError
from divergence.sides.stored import open_ranks
from divergence.trace.reader import Trace
from divergence.trace.result import Result
from divergence.trace.schema import Header, Unchecked
from divergence.workloads.context import Context
from divergence.workloads.steps import compare_steps


def diff(context: Context, paths: tuple[Path, Path]) -> Result:
    with ExitStack() as stack:
        ranks = list(zip_longest(*(open_ranks(stack, path, context.writer) for path in paths)))
        traces = [side.trace for side in ranks[0] if side]
        summary = Summary(
            _joint_header(context, traces[0].header, traces[1].header), context.allow, context.tolerance
        )
        scripts = any(trace.header.command == "run" for trace in traces)
        for rank, (a, b) in enumerate(ranks):
            if a is None or b is None:
                summary.skip(Unchecked(f"rank {rank}", "a side has no trace of it", essential=True))
                continue
            compare_steps(context, summary, [a, b], sorted(a.steps.keys() & b.steps.keys()), 0, scripts, rank)
            if lone := sorted(a.steps.keys() ^ b.steps.keys()):
                summary.skip(
                    Unchecked(f"step {listed(list(map(str, lone)))}", "only one trace has it", essential=True)
                )
        result = summary.finish()
        suggest_next(summary, traces[0], has_model=False)
        return context.publish(result)


def _joint_header(context: Context, a: Header, b: Header) -> Header:
    if (a.layers, a.depth) != (b.layers, b.depth):
        raise DivergenceError(
            "The traces were recorded with different --layers or --depth. Record both alike."
        )
    return replace(
        b,
        command="diff",
        command_line=context.command_line,
        sides=[*a.sides, *b.sides],
        model=a.model if a.model == b.model else f"{a.model} and {b.model}",
        batch=a.batch if a.batch == b.batch else f"{a.batch} and {b.batch}",
        backward=a.backward or b.backward,
        notes=list(dict.fromkeys(a.notes + b.notes)),
    )


def suggest_next(summary: Summary, trace: Trace, has_model: bool) -> None:
    """Name the command that would settle what a trace left open."""
    result = summary.result
    step = next(
        (finding.step for finding in result.findings if not finding.confirmed), summary.unsettled_step
    )
    if step is None and not result.findings and result.first_bits and result.first_bits.step:
        step = result.first_bits.step
    if step and step in summary.curves.steps[1:]:
        words = shlex.split(trace.header.command_line) or ["divergence", trace.header.command]
        words = [w for i, w in enumerate(words) if "--full-step" not in (w.partition("=")[0], words[i - 1])]
        # Under a new name, so that the trace at hand survives.
        if named := next((i + 1 for i, word in enumerate(words[:-1]) if word in ("-o", "--output")), None):
            words[named] = f"{Path(words[named]).stem}-step{step}.h5"
        result.next_command = shlex.join([*words[:2], "--full-step", str(step), *words[2:]])
        summary.note(f"To settle step {step}, record both sides again with --full-step {step}.")
    elif step is not None and not has_model:
        result.next_command = f"divergence compare MODEL --against {shlex.quote(str(trace.path))}"
