"""`diff` of two scripts that batch the same rows differently. Their first rows are compared by layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from divergence.diagnosis.align.batches import Batches, Group
from divergence.diagnosis.comparison import Comparison, Step
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.verdict import Summary
from divergence.sides.base import Pass
from divergence.sides.stored import StoredSide
from divergence.sides.windows import Window, as_leader
from divergence.terms import CallKey
from divergence.trace import traits
from divergence.trace.result import Finding
from divergence.trace.schema import Key, Recording
from divergence.trace.summaries import CallSummary, StepSummary
from divergence.workloads.context import Context
from divergence.workloads.windowed import calls_with_values

Place = tuple[int, int]  # a step, and a part of it


class _Places:
    """Which recording belongs to the summary of each call."""

    def __init__(self, side: StoredSide) -> None:
        self._side, self._known = side, dict[int, tuple[CallSummary, Place]]()

    def summaries(self) -> Iterator[StepSummary]:
        for step in self._side.summaries():
            places = sorted(place for place in self._side.calls if place[0] == step.step)
            recorded = (call for call in step.calls if call.by_layer)
            self._known |= {id(call): (call, place) for call, place in zip(recorded, places)}
            yield step

    def of(self, call: CallSummary) -> Place | None:
        return self._known[id(call)][1] if id(call) in self._known else None


def without_joined_calls(
    context: Context, summary: Summary, a: StoredSide, b: StoredSide, rank: int
) -> tuple[StoredSide, StoredSide]:
    """Judges the first rows that the sides batch differently. Gives the sides with their other calls."""
    places, kinds = (_Places(a), _Places(b)), set[tuple[str, str, bool]]()
    joined: tuple[set[Place | None], set[Place | None]] = set(), set()
    for aligned in Batches().aligned(places[0].summaries(), places[1].summaries()):
        for group in aligned.groups:
            firsts = [own.of(calls[0]) for own, calls in zip(places, group)]
            if (kind := (group[1][0].model, group[1][0].prefix, group[1][0].with_gradients)) not in kinds:
                kinds.add(kind)
                summary.note(_note(group))
                has_loaded_weights = aligned.b and (not aligned.b.trains or aligned.b.step == b.steps[0])
                if firsts[0] and firsts[1] and has_loaded_weights and not summary.findings:
                    _judge_first_rows(context, summary, (a, b), (firsts[0], firsts[1]), group, rank)
            for own, known, calls in zip(joined, places, group):
                own.update(map(known.of, calls))
    if kinds:
        summary.skip("the layers' backward passes and later rows", Gap.OTHER_BATCH_SIZE)
    return a.without(joined[0]), b.without(joined[1])


def _note(group: Group) -> str:
    mine, theirs = (calls[0].rows for calls in group)
    return f"Side 0 runs {mine} rows at a time and side 1 runs {theirs}, so the rows were joined."


def _forward_only(recording: Recording) -> Recording:
    """What follows the call is of other rows on the two sides."""
    forward = recording.entries[: recording.calls[0].stop]  # calls and aliases count on their positions
    entries = forward + [e for e in recording.entries[len(forward) :] if e.role in ("state", "batch")]
    return replace(
        recording, entries=entries, backward=False, loss=None, computed={}, optimizer={}, clipping=None
    )


def _window(whole: Recording, part: Recording, rows: int, all_rows: int) -> Window:
    """A script pads each batch to its own longest row, on either side."""
    length, own = (
        next((e.tensor.shape[1] for e in side.role("batch") if e.tensor.shape[1:]), 1)
        for side in (whole, part)
    )
    is_on_the_left = bool(whole.padding and any(start for start, _ in whole.padding.spans))
    start = length - own if is_on_the_left else 0
    return Window(range(rows), all_rows, range(start, start + own), length)


def _judge_first_rows(
    context: Context,
    summary: Summary,
    sides: tuple[StoredSide, StoredSide],
    places: tuple[Place, Place],
    group: Group,
    rank: int,
) -> None:
    rows = [calls[0].rows for calls in group]
    small = rows.index(min(rows))
    passes = [Pass(_forward_only(side.recording(*place)), side.info) for side, place in zip(sides, places)]
    whole, part = passes[1 - small].recording, passes[small].recording
    window = _window(whole, part, min(rows), max(rows))
    passes[1 - small] = as_leader(passes[1 - small], part, window, context.writer)
    calls = {call.key: call for call in part.calls}

    def reword(found: Finding) -> Finding:
        call = calls.get(CallKey(found.layer, found.call))
        if call and found.phase == "forward" and traits.uses_batch_statistics(call):
            detail = "it uses the statistics of its batch, and the sides have batches of other sizes"
            return replace(found, reason="batch_statistics", detail=detail, confirmed=True)
        if found.phase == "forward" and found.cause in ("code", "kernel") and not found.op:
            what = "its padding" if window.is_trimmed else "the other rows of its batch"
            detail = f"a row's result seems to depend on {what}, unless the sides' code differs here"
            return replace(
                found, reason="padding" if window.is_trimmed else "rows", detail=detail, confirmed=False
            )
        return found

    ledger = Ledger(reword)
    only = calls_with_values(passes[1 - small].recording, whole, ledger)
    step = Step(*places[1], passes, ledger, only=only)
    comparison = Comparison(summary, sides, context.writer, context.progress, scripts=True, rank=rank)
    comparison.judge_layers(step)
    context.keep_evidence(comparison.judge_results(step), Key(0, rank, step=step.number))
