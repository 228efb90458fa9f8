"""`diff`: two traces, or those of two launches' ranks, with neither the model nor torch."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.diagnosis.verdict import Summary
from divergence.errors import DivergenceError
from divergence.reasons import OF_A_SCRIPT, OF_RANKS
from divergence.sides.added_losses import differentiates_added_losses, records_added_losses
from divergence.sides.stored import StoredSide
from divergence.sides.stored_ranks import Launch, open_launch
from divergence.spec import KERAS_BACKENDS
from divergence.trace.files import launch_name
from divergence.trace.reader import Trace
from divergence.trace.result import Finding, Result
from divergence.trace.schema import Header
from divergence.workloads import batchings, generate, joined_ranks, to_the_end, two_models
from divergence.workloads.context import Context
from divergence.workloads.steps import compare_steps


def diff(context: Context, paths: tuple[Path, Path]) -> Result:
    with ExitStack() as stack:
        a, b = (open_launch(stack, path, context.writer) for path in paths)
        _require_whole_runs(a, b)
        _require_the_same_losses(a.first, b.first)
        _require_the_same_upstream(a.first, b.first)
        header = _joint_header(context, a.first.trace.header, b.first.trace.header)
        header.sides = [replace(side, trace=path.name) for side, path in zip(header.sides, paths)]
        summary = Summary(replace(header, world_size=max(a.size, b.size)), context.allow, context.tolerance)
        if joined_ranks.are_needed(context, a, b):
            _joined(context, summary, a, b)
        else:
            for rank in sorted(a.ranks.keys() & b.ranks.keys()):
                _one_rank(context, summary, a.ranks[rank], b.ranks[rank], rank)
        summary.carry(*a.gaps(0), *b.gaps(1))
        result = summary.finish()
        if not result.exit_status and "run" in (launch.first.trace.header.command for launch in (a, b)):
            summary.note(
                "The code after the last call of a model was not seen, so what it makes of that may differ."
            )
        suggest_next(summary, a.first.trace, has_model=False)
        return context.publish(result)


def _require_whole_runs(a: Launch, b: Launch) -> None:
    """One rank's file can be compared only with that of a rank of as many."""
    for own, other in ((a, b), (b, a)):
        header = own.first.trace.header
        if own.size < header.world_size and (
            other.size > 1 or other.first.trace.header.world_size != header.world_size
        ):
            raise DivergenceError(
                f"{own.path} holds only rank {header.rank} of {header.world_size}. "
                f"Name the whole launch: {launch_name(own.path, header.rank)}"
            )


def _require_the_same_losses(a: StoredSide, b: StoredSide) -> None:
    """`record` sends gradients back from a model's added losses. Beside a trace without those, all differ."""
    for old, new in ((a, b), (b, a)):
        if new.trace.header.command != "record" or not {old.info.backend, new.info.backend} <= set(
            KERAS_BACKENDS
        ):
            continue
        if differentiates_added_losses(new.recording(*min(new.calls))) and not records_added_losses(
            old.recording(*min(old.calls))
        ):
            path = old.trace.path
            raise DivergenceError(
                f"{path} is from a release that did not record added losses, and {new.trace.path} has "
                f"their gradients. Record it again, or use: divergence compare MODEL --against {path}"
            )


def _require_the_same_upstream(a: StoredSide, b: StoredSide) -> None:
    """Some traces' gradients began at the model's cache too. Beside a trace without those, all differ."""
    if any(side.trace.header.command != "record" for side in (a, b)):
        return
    starts = [side.recording(*min(side.calls)).role("upstream") for side in (a, b)]
    has_cache = [any(entry.slot.is_carried for entry in entries) for entries in starts]
    if all(starts) and has_cache[0] != has_cache[1]:
        path = (a, b)[has_cache.index(True)].trace.path
        raise DivergenceError(
            f"{path} is from a release that also started gradients at the model's cache. "
            f"Record it again, or use: divergence compare MODEL --against {path}"
        )


def _one_rank(context: Context, summary: Summary, a: StoredSide, b: StoredSide, rank: int) -> None:
    if two_models.are_meant(context, a, b.trace.header.model, b.recording(*min(b.calls))):
        two_models.compare_passes(context, summary, [a, b])
        if to_the_end.have_summaries(a, b):
            to_the_end.follow(summary, ([a], [b]), forms_differ=True)
        elif len(a.calls) + len(b.calls) > 2:
            _lone_calls(summary, a, b, (a.calls.keys() | b.calls.keys()) - {(0, 0)})
        return
    scripts = any(side.trace.header.command == "run" for side in (a, b))
    if scripts and not _line_up(summary, a, b):
        return
    texts = generate.OfTraces(summary, a, b)
    sides = (
        batchings.without_joined_calls(context, summary, a, b, rank)
        if to_the_end.have_summaries(a, b)
        else (a, b)
    )
    calls = [
        call for call in sorted(sides[0].calls.keys() & sides[1].calls.keys()) if texts.is_alike_at(call)
    ]
    compare_steps(context, summary, sides, calls, 0, scripts, rank)
    texts.settle(calls)
    if to_the_end.have_summaries(a, b):
        to_the_end.follow(summary, ([a], [b]), rank=rank, until=texts.last_step)
    elif not (texts.have_parted or summary.result.header.generate):
        _lone_calls(summary, a, b, a.calls.keys() ^ b.calls.keys())


def _joined(context: Context, summary: Summary, a: Launch, b: Launch) -> None:
    starts = [launch.first.steps[0] for launch in (a, b)]
    if not (a.is_complete and b.is_complete and _line_up(summary, a.first, b.first)):
        return
    for launch, start in zip((a, b), starts):
        for rank in range(1, launch.size):
            launch.ranks[rank].shift(launch.first.steps[0] - start)
    lone, last_step = joined_ranks.compare(context, summary, (a, b))
    ranks = [list(launch.ranks.values()) for launch in (a, b)]
    if to_the_end.have_summaries(*ranks[0], *ranks[1]):
        to_the_end.follow(summary, ranks, forms_differ=True, until=last_step)
    else:
        _lone_calls(summary, a.first, b.first, lone)


def _line_up(summary: Summary, a: StoredSide, b: StoredSide) -> bool:
    """A resumed run may count from 0 again, and its first weights say where it stands. False if none can."""
    first = max(a.steps[0], b.steps[0])
    overlap = first in a.steps and first in b.steps
    if overlap and a.saved_weights(first) == b.saved_weights(first):
        return True
    for side, (resumed, other) in enumerate(((a, b), (b, a))):
        start = resumed.saved_weights(resumed.steps[0])
        later = (step for step in other.steps if step > resumed.steps[0])
        if step := next((step for step in later if other.saved_weights(step) == start), None):
            resumed.shift(step - resumed.steps[0])
            summary.note(f"Side {side} starts with the weights that the other has at step {step}.")
            return True
    if a.trace.header.resumed == b.trace.header.resumed or (overlap and first):
        return True
    side = int(b.trace.header.resumed)
    straight, option = (b, a)[side], f"--step {first}" if first else "--step N, the step of the checkpoint"
    summary.skip("the training", Gap.OTHER_START, side=side, other=1 - side, option=option)
    summary.result.next_command = _again(straight.trace, "--step", first) if first else None
    return False


def _again(trace: Trace, option: str, step: int) -> str:
    """The command that made a trace, with this option, and a new name so that the trace at hand survives."""
    words = shlex.split(trace.header.command_line) or ["divergence", trace.header.command]
    words = [word for i, word in enumerate(words) if option not in (word.partition("=")[0], words[i - 1])]
    if named := next((i + 1 for i, word in enumerate(words[:-1]) if word in ("-o", "--output")), None):
        words[named] = f"{Path(words[named]).stem}-step{step}.h5"
    return shlex.join([*words[:2], option, str(step), *words[2:]])


def _lone_calls(summary: Summary, a: StoredSide, b: StoredSide, lone: Iterable[tuple[int, int]]) -> None:
    """What only one trace has, where there are no summaries. That is expected before a resumed run starts."""
    first, last = max(a.steps[0], b.steps[0]), min(a.steps[-1], b.steps[-1])
    open_ended = a.steps[0] != b.steps[0] or a.trace.header.follows or b.trace.header.follows
    groups: dict[Gap, list[str]] = {}
    for step, part in sorted(lone):
        expected = open_ended and (step < first or step >= last) and a.trace.header.command == "run"
        names = groups.setdefault(Gap.BEYOND_ONE_TRACE if expected else Gap.ONE_TRACE, [])
        names.append(f"call {part} of step {step}" if part else f"step {step}")
    for gap, names in groups.items():
        summary.skip(listed(names), gap)


def _joint_header(context: Context, a: Header, b: Header) -> Header:
    if (a.layers, a.depth) != (b.layers, b.depth):
        raise DivergenceError(
            "The traces were recorded with different --layers or --depth. Record both alike."
        )
    if a.generate and b.generate and a.sides[0].settings.get("cache") != b.sides[0].settings.get("cache"):
        raise DivergenceError("Only one of the traces has a cache. Use `compare --against` the one without.")
    if bool(a.generate) != bool(b.generate):
        raise DivergenceError("Only one of the traces was recorded with --generate. Record both with it.")
    return replace(
        b,
        command="diff",
        command_line=context.command_line,
        sides=[*a.sides, *b.sides],
        model=a.model if a.model == b.model else f"{a.model} and {b.model}",
        batch=a.batch if a.batch == b.batch else f"{a.batch} and {b.batch}",
        backward=a.backward or b.backward,
        gaps=[],
        generations=[],
        notes=list(dict.fromkeys(a.notes + b.notes)),
    )


def _is_in_doubt(finding: Finding) -> bool:
    """Whether a closer look at the layers could say more. It cannot of a script's own code."""
    return not finding.confirmed and finding.reason not in OF_A_SCRIPT | OF_RANKS


def suggest_next(summary: Summary, trace: Trace, has_model: bool) -> None:
    """Name the command that would settle what a trace left open."""
    result = summary.result
    if result.next_command:
        return
    doubts = ((finding.step, finding.part) for finding in result.findings if _is_in_doubt(finding))
    place = next(doubts, None) if result.findings else summary.unsettled
    if (
        place is None
        and not result.findings
        and result.first_bits
        and result.first_bits.step
        and result.curves
    ):
        place = result.first_bits.step, 0
    step = place[0] if place else 0
    # Advice that has been followed already would only lead back here.
    words, first = trace.header.command_line.replace("=", " ") + " ", trace.keys[0]
    was_full = f"--full-step {step} " in words if "--full-step " in words else place == (first.step, 0)
    if place in summary.light and not was_full:
        result.next_command = _again(trace, "--full-step", step)
        summary.note(f"To settle step {step}, record both sides again with --full-step {step}.")
    elif place == (first.step, 0) and not has_model and result.header.world_size == 1:
        if trace.recording(first).prefix:  # the script called the model's parts, so it cannot guide the whole
            return
        result.next_command = f"divergence compare MODEL --against {shlex.quote(str(trace.path))}"
