"""Lines up two scripts that give a model the same rows in batches of other sizes, and joins those rows."""

from __future__ import annotations

import math
from collections.abc import Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from divergence.diagnosis.align.steps import by_step, grouped
from divergence.numerics import sketch, thresholds
from divergence.trace.schema import Stored
from divergence.trace.summaries import CallSummary, StepSummary

Group = tuple[list[CallSummary], list[CallSummary]]  # each side's calls for one stretch of rows


@dataclass
class Aligned:
    """One step of both sides. Without an optimizer, it is as many of each side's as hold the same rows."""

    a: StepSummary | None
    b: StepSummary | None
    groups: list[Group] = field(default_factory=list)  # the calls that were made into one on each side
    joined: list[CallSummary] = field(default_factory=list)  # side 1's call for each of those groups


def _kind(call: CallSummary) -> Hashable:
    return call.model, call.prefix, call.with_gradients


def _rows(calls: Sequence[CallSummary]) -> int:
    return sum(call.rows for call in calls)


def _added(tensors: Sequence[dict[str, Stored]]) -> dict[str, Stored]:
    found = {}
    for path in (path for path in tensors[0] if all(path in each for each in tensors)):
        pieces = [each[path] for each in tensors]
        parts = [sketch.unpack(piece.dtype, piece.sketch or "") for piece in pieces]
        total = sketch.Sketch(
            np.sum([part.projections for part in parts], axis=0),
            math.hypot(*(part.norm for part in parts)),
            sum(part.skipped for part in parts),
        )
        word_sum, dtype = sum(int(piece.checksum or "0", 16) for piece in pieces), pieces[0].dtype
        shape = (sum(piece.size for piece in pieces),)
        found[path] = Stored(dtype, shape, f"{word_sum % 2**32:x}", sketch=sketch.pack(dtype, total))
    return found


def has_the_same_data(group: Group) -> bool:
    """By the first input, and for the most part. What differs of it is found once the rows are joined."""
    a, b = (next(iter(_added([call.inputs_by_row for call in calls]).values()), None) for calls in group)
    if a is None or b is None or a.size != b.size:
        return False

    difference = sketch.estimate(*(sketch.unpack(tensor.dtype, tensor.sketch or "") for tensor in (a, b)))
    return difference.gap <= thresholds.GROSS


def _joined(group: Group) -> tuple[CallSummary, CallSummary]:
    """A tensor with padding that no mask shows has other sizes on the two sides, and is left out."""
    inputs = [_added([call.inputs_by_row for call in calls]) for calls in group]
    outputs = [_added([call.outputs_by_row for call in calls]) for calls in group]
    first_input = next(iter(inputs[1]), None)
    for mine, theirs in (inputs, outputs):
        for path in [path for path in mine.keys() & theirs.keys() if mine[path].size != theirs[path].size]:
            if mine is outputs[0] or path != first_input:
                del mine[path], theirs[path]
    a, b = (
        replace(
            calls[0],
            rows=_rows(calls),
            inputs=inputs[side],
            outputs=outputs[side],
            by_layer=False,
            gradients={},
            weights_moved=max(call.weights_moved for call in calls),
        )
        for side, calls in enumerate(group)
    )
    return a, b


def _groups(a: list[CallSummary], b: list[CallSummary]) -> Iterator[Group]:
    """The calls of one kind, cut wherever both sides have had as many rows. What is left over is left out."""
    group: Group = [], []
    waiting, rows = (iter(a), iter(b)), [0, 0]
    while call := next(waiting[side := int(rows[1] < rows[0])], None):
        group[side].append(call)
        rows[side] += call.rows
        if rows[0] == rows[1] and all(group):
            yield group
            group = [], []


class Batches:
    """Rows are joined once they have been seen to be the same data. If they are not, all stays as it is."""

    def __init__(self) -> None:
        self._is_same_data: dict[Hashable, bool] = {}  # by kind of call

    def aligned(self, a: Iterator[StepSummary], b: Iterator[StepSummary]) -> Iterator[Aligned]:
        first = [next(steps, None) for steps in (a, b)]
        a, b = (chain(filter(None, [step]), steps) for step, steps in zip(first, (a, b)))
        if (
            all(step and not step.trains for step in first)
            and len({step.step for step in first if step}) == 1
        ):
            a, b = yield from self._without_an_optimizer(a, b)
        for mine, theirs in by_step(a, b):
            yield self._with_rows_joined(mine, theirs) if mine and theirs else Aligned(mine, theirs)

    def _without_an_optimizer(
        self, a: Iterator[StepSummary], b: Iterator[StepSummary]
    ) -> Generator[Aligned, None, tuple[Iterator[StepSummary], Iterator[StepSummary]]]:
        """There, each call of the first model is a step. Gives the steps that are left."""
        while True:
            taken: tuple[list[StepSummary], list[StepSummary]] = [], []
            rows = [0, 0]
            while rows[0] != rows[1] or not all(taken):
                side = int(rows[1] < rows[0] or (rows[1] == rows[0] and bool(taken[0])))
                if (step := next((a, b)[side], None)) is None:
                    break
                taken[side].append(step)
                rows[side] += step.calls[0].rows if step.calls else 0
            else:
                aligned = self._with_rows_joined(*map(_as_one, taken))
                if aligned.groups or len(taken[0]) == len(taken[1]) == 1:
                    yield aligned
                    continue
            left = chain(taken[0], a), chain(taken[1], b)
            if not any(self._is_same_data.values()):
                return left
            yield from (Aligned(step, None) for step in left[0])
            yield from (Aligned(None, step) for step in left[1])
            return iter(()), iter(())

    def _with_rows_joined(self, a: StepSummary, b: StepSummary) -> Aligned:
        theirs, aligned = grouped(b.calls, _kind), Aligned(a, b)
        replaced: dict[int, CallSummary | None] = {}  # by the id of a call
        for kind, calls in grouped(a.calls, _kind).items():
            if _rows(calls) != _rows(others := theirs.get(kind, [])) or not all(
                c.rows for c in calls + others
            ):
                continue
            for group in _groups(calls, others):
                if len(group[0]) + len(group[1]) > 2 and kind not in self._is_same_data:
                    self._is_same_data[kind] = has_the_same_data(group)
                if self._is_same_data.get(kind):
                    one = _joined(group)
                    aligned.groups.append(group)
                    aligned.joined.append(one[1])
                    replaced |= {id(call): None for own in group for call in own}
                    replaced |= {id(own[0]): call for own, call in zip(group, one)}
        aligned.a, aligned.b = (
            replace(step, calls=[call for each in step.calls if (call := replaced.get(id(each), each))])
            for step in (a, b)
        )
        return aligned


def _as_one(steps: list[StepSummary]) -> StepSummary:
    return replace(
        steps[0],
        calls=[call for step in steps for call in step.calls],
        losses=[loss for step in steps for loss in step.losses],
        generations=[generation for step in steps for generation in step.generations],
    )
