"""`diff`: two traces, or two sets of them rank by rank, with neither the model nor torch."""

from __future__ import annotations

import shlex
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from divergence.diagnosis import align, setup
from divergence.diagnosis import training as loops
from divergence.diagnosis import unguided as offline
from divergence.diagnosis.pair import Pair, same
from divergence.diagnosis.verdict import Summary, listed, selected
from divergence.errors import DivergenceError
from divergence.trace.files import rank_name
from divergence.trace.reader import Trace
from divergence.trace.result import Curves, Result
from divergence.trace.schema import Header, Key, Recording, Unchecked
from divergence.workloads.context import Context, keep_evidence


def recorded(trace: Trace) -> dict[int, Key]:
    """A one-sided trace's recordings, by step."""
    if trace.header.command not in ("record", "run") or len(trace.header.sides) != 1:
        raise DivergenceError(
            f"{trace.path} is the result of a comparison, not one side's trace. "
            f"See it with: divergence report {trace.path}"
        )
    if not trace.keys:
        raise DivergenceError(f"{trace.path} holds no step. Record it again.")
    return {key.step: key for key in trace.keys if not key.guided}


def load(context: Context, trace: Trace, key: Key) -> Recording:
    recording = trace.verified(key)
    if not recording.calls:
        raise DivergenceError(f"{trace.path} is corrupt: a step has no layer call. Record it again.")
    return context.writer.borrow(recording, trace)


def aligned(summary: Summary, a: Recording, b: Recording) -> Recording:
    """`a` under `b`'s names."""
    names = align.renames(a, b)
    if moved := [f"{old} as {new}" for old, new in names.items() if not new.endswith("(other)")]:
        summary.note(f"Side 1 knows {listed(moved)}; findings use side 1's names.")
    return align.renamed(a, names)


class Differ:
    """Compares the steps of one rank, in order."""

    def __init__(self, context: Context, summary: Summary, scripts: bool, rank: int = 0) -> None:
        self._context, self._summary, self._scripts, self._rank = context, summary, scripts, rank
        self._blocked = False
        self._first, self._loops = True, loops.Scripts()
        self.curves = Curves()
        self.unsettled: int | None = None

    def step(self, step: int, a: Recording, b: Recording) -> None:
        summary, sides = self._summary, self._summary.result.header.sides
        pair = Pair(aligned(summary, a, b), b, self._context.writer, step, self._context.tolerance)
        # Weights that part after the first step are the effect of something, never a cause.
        found = setup.check(pair, weights=self._first and step == 0, asked_for=setup.casts(sides))
        drifted = step > 0 and not all(same(x.tensor, y.tensor) for x, y in pair.matched("state"))
        if self._first and drifted:
            summary.skip(
                Unchecked(f"the steps before {step}", "the weights already differ; record from step 0", True)
            )
        found.findings += setup.inputs(pair) + setup.draws(pair, found.excused, not self._scripts)
        excused = found.excused | (
            {call.key for call in pair.shared} - {c.key for c in selected(pair, summary.result.header)}
        )
        weight_gap = loops.weight_gap(pair)
        judgement = offline.judge(pair, excused, sides, max(weight_gap, 1e-12) if drifted else 0.0)
        judgement.findings += found.findings + loops.updates(pair)
        if self._scripts and not judgement.findings and not summary.result.findings:
            judgement.findings += self._loops.losses(pair, drifted)
            if summary.result.header.world_size == 1:  # otherwise other ranks move the weights too
                judgement.findings += self._loops.moves(pair)
        if self.unsettled is not None and drifted:
            judgement.unchecked = [
                item for item in judgement.unchecked if item.essential and not self._blocked
            ]
        self._blocked |= any(
            item.essential for item in judgement.unchecked
        )  # one such step is enough to name
        tolerance = self._context.tolerance
        if (
            tolerance
            and not tolerance.exact
            and pair.first_difference
            and not all(r.outputs()[0].tensor.ref for r in (a, b) if r.outputs())
        ):
            summary.skip(
                Unchecked(str(tolerance), "light steps cannot be held to a tolerance", essential=True)
            )
        keep_evidence(
            self._context.writer, summary.add(pair, judgement, self._rank), Key(rank=self._rank, step=step)
        )
        if judgement.unsettled and self.unsettled is None:
            self.unsettled = step
        if not any(call.checked for call in pair.shared) and pair.first_difference:
            summary.skip(Unchecked("kernels at the light steps", "only a full step has a float64 check"))
        self._first = False
        self.curves.steps.append(step)
        self.curves.losses[0].append(a.loss)
        self.curves.losses[1].append(b.loss)
        self.curves.loss_gap.append(loops.gap(a.loss, b.loss))
        self.curves.weight_gap.append(weight_gap)

    def conclude(self, trace: Trace) -> None:
        """Add the curves, and the command that would settle what is open."""
        result = self._summary.result
        if len(self.curves.steps) > 1 and result.curves is None:
            result.curves = self.curves
        open_findings = [f.step for f in result.findings if not f.confirmed]
        step = open_findings[0] if open_findings else self.unsettled
        if step is None and not result.findings and result.first_bits and result.first_bits.step:
            step = result.first_bits.step
        if step is None or result.next_command:
            return
        if step and step in self.curves.steps[1:]:
            words = shlex.split(trace.header.command_line) or ["divergence", trace.header.command]
            words = [
                w for i, w in enumerate(words) if "--full-step" not in (w.partition("=")[0], words[i - 1])
            ]
            # Under a new name, so that the trace at hand survives.
            named = next((i + 1 for i, word in enumerate(words[:-1]) if word in ("-o", "--output")), None)
            if named:
                words[named] = f"{Path(words[named]).stem}-step{step}.h5"
            result.next_command = shlex.join([*words[:2], "--full-step", str(step), *words[2:]])
            self._summary.note(f"To settle step {step}, record both sides again with --full-step {step}.")
        else:
            result.next_command = f"divergence compare MODEL --against {shlex.quote(str(trace.path))}"


def _ranks(stack: ExitStack, path: Path) -> dict[int, Trace]:
    if path.exists() or not rank_name(path, 0).exists():
        return {0: stack.enter_context(Trace(path))}
    first = stack.enter_context(Trace(rank_name(path, 0)))
    others = [
        rank for rank in range(1, min(first.header.world_size, 1 << 16)) if rank_name(path, rank).exists()
    ]
    return {0: first, **{rank: stack.enter_context(Trace(rank_name(path, rank))) for rank in others}}


def joint_header(context: Context, a: Header, b: Header) -> Header:
    if (a.layers, a.depth) != (b.layers, b.depth):
        raise DivergenceError(
            "The traces were recorded with different --layers or --depth. Record both alike."
        )
    return replace(
        b,
        command="diff",
        command_line=context.command_line,
        sides=[*a.sides[:1], *b.sides[:1]],
        model=a.model if a.model == b.model else f"{a.model} and {b.model}",
        batch=a.batch if a.batch == b.batch else f"{a.batch} and {b.batch}",
        backward=a.backward or b.backward,
        notes=list(dict.fromkeys(a.notes + b.notes)),
    )


def diff(context: Context, paths: tuple[Path, Path]) -> Result:
    with ExitStack() as stack:
        sets = [_ranks(stack, path) for path in paths]
        for traces in sets:
            recorded(traces[0])
        summary = Summary(
            joint_header(context, sets[0][0].header, sets[1][0].header), context.allow, context.tolerance
        )
        whole_sets = [traces[0].header.world_size for traces, path in zip(sets, paths) if not path.exists()]
        for rank in range(min(max(whole_sets, default=1), 1 << 16)):
            if not all(rank in traces for traces in sets):
                summary.skip(Unchecked(f"rank {rank}", "a side has no trace of it", essential=True))
                continue
            a, b = (traces[rank] for traces in sets)
            steps = recorded(a), recorded(b)
            differ = Differ(context, summary, "run" in (a.header.command, b.header.command), rank)
            for step in sorted(steps[0].keys() & steps[1].keys()):
                context.progress(f"Comparing step {step}")
                differ.step(step, load(context, a, steps[0][step]), load(context, b, steps[1][step]))
            if lone := sorted(steps[0].keys() ^ steps[1].keys()):
                summary.skip(Unchecked(f"step {listed(list(map(str, lone)))}", "only one trace has it", True))
            differ.conclude(a)
        return context.publish(summary.finish())
