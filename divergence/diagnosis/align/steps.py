"""Lines up the summaries of two scripts' steps, and makes one summary of those of a launch's ranks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import TypeVar

import numpy as np

from divergence.numerics import sketch, summary
from divergence.numerics.sketch import SIZE, Sketch
from divergence.trace.schema import Stored
from divergence.trace.summaries import CallSummary, LossSummary, StepSummary, UpdateSummary

T = TypeVar("T")
Kind = TypeVar("Kind", bound=Hashable)


def by_step(
    a: Iterator[StepSummary], b: Iterator[StepSummary]
) -> Iterator[tuple[StepSummary | None, StepSummary | None]]:
    """Each step that either side has, in order."""
    mine, theirs = next(a, None), next(b, None)
    while mine or theirs:
        step = min(each.step for each in (mine, theirs) if each)
        has_mine, has_theirs = (each is not None and each.step == step for each in (mine, theirs))
        yield mine if has_mine else None, theirs if has_theirs else None
        mine, theirs = next(a, None) if has_mine else mine, next(b, None) if has_theirs else theirs


def grouped(items: Iterable[T], kind: Callable[[T], Kind]) -> dict[Kind, list[T]]:
    groups: dict[Kind, list[T]] = {}
    for item in items:
        groups.setdefault(kind(item), []).append(item)
    return groups


def by_kind(a: Sequence[T], b: Sequence[T], kind: Callable[[T], Hashable]) -> list[tuple[T | None, T | None]]:
    """The nth of a kind with the other side's nth of that kind, in side 1's order."""
    waiting = grouped(reversed(a), kind)
    pairs: list[tuple[T | None, T | None]] = []
    for item in b:
        alike = waiting.get(kind(item))
        pairs.append((alike.pop() if alike else None, item))
    return pairs + [(item, None) for alike in waiting.values() for item in alike]


def joined(ranks: Sequence[Iterator[StepSummary]]) -> Iterator[StepSummary]:
    """Each step as one process would have made it in one call, with only norms for the inputs and outputs.

    A norm does not depend on which rank has which rows, or on how many calls a step takes.
    """
    for steps in zip_longest(*ranks):
        present = [step for step in steps if step]
        with_own_rows = [step for step in present if not (step.grid and step.grid.model_place)]
        calls = grouped(
            (c for step in with_own_rows for c in step.calls), lambda c: (c.model, c.prefix, c.with_gradients)
        )
        losses = grouped(
            (x for step in with_own_rows for x in step.losses), lambda x: (x.name, x.with_gradients)
        )
        yield StepSummary(
            present[0].step,
            present[0].trains,
            calls=[_one_call(group) for group in calls.values()],
            losses=[_one_loss(group) for group in losses.values()],
            updates=[_one_update(group) for group in zip(*(step.updates for step in present))],
        )


def _rarest(values: Sequence[T]) -> T:
    """Where ranks should be alike, the odd one is the one to compare."""
    counts = Counter(map(repr, values))
    return min(values, key=lambda value: counts[repr(value)])


def _norms(tensors: Sequence[dict[str, Stored]]) -> dict[str, Stored]:
    """Each tensor as its norm alone, over all the pieces."""
    found = {}
    for path, first in tensors[0].items():
        pieces = [each[path] for each in tensors if path in each]
        norm = math.hypot(*(sketch.unpack(piece.dtype, piece.sketch or "").norm for piece in pieces))
        numbers = Sketch(np.pad([norm], (0, SIZE - 1)), norm, 0)
        found[path] = Stored(
            first.dtype,
            (sum(piece.size for piece in pieces),),
            "norm",
            sketch=sketch.pack(first.dtype, numbers),
        )
    return found


def _one_call(calls: Sequence[CallSummary]) -> CallSummary:
    training, modes = _rarest([(call.training, call.modes) for call in calls])
    inputs, outputs = _norms([call.inputs for call in calls]), _norms([call.outputs for call in calls])
    by_layer = any(call.by_layer for call in calls)
    return replace(
        calls[0],
        training=training,
        modes=modes,
        inputs=inputs,
        outputs=outputs,
        by_layer=by_layer,
        continues=False,
        gradients={},
        weights_moved=max(call.weights_moved for call in calls),
    )


def _one_loss(losses: Sequence[LossSummary]) -> LossSummary:
    values = [loss.value for loss in losses if loss.value is not None]
    mean = sum(values) / len(values) if values else None
    options, targets = _rarest([loss.options for loss in losses]), _norms([loss.targets for loss in losses])
    return replace(
        losses[0], options=options, targets=targets, value=mean, by_layer=any(x.by_layer for x in losses)
    )


def _mean(tensors: Sequence[Stored | None]) -> Stored | None:
    sketches = [sketch.unpack(tensor.dtype, tensor.sketch or "") for tensor in tensors if tensor]
    if tensors[0] is None or len(sketches) < len(tensors):
        return None
    projections = np.mean([each.projections for each in sketches], axis=0)
    norm = math.hypot(*(each.norm for each in sketches)) / math.sqrt(len(sketches))
    numbers = Sketch(projections, norm, max(each.skipped for each in sketches))
    return replace(tensors[0], checksum="", sketch=sketch.pack(tensors[0].dtype, numbers))


def _one_update(updates: Sequence[UpdateSummary]) -> UpdateSummary:
    """Replicas whose gradients were not reduced have larger norms than their mean has."""
    options, stale, changed = _rarest([(u.options, u.stale_gradients, u.state_changed) for u in updates])
    alike = [summary.unpack_norms(update.norms) for update in updates if update.names == updates[0].names]
    return replace(
        updates[0],
        options=options,
        stale_gradients=stale,
        state_changed=changed,
        norms=summary.pack_norms(np.sqrt(np.mean(np.square(alike), axis=0)).tolist()),
        gradients=_mean([update.gradients for update in updates]),
        weights_before=_mean([update.weights_before for update in updates]),
        weights=_mean([update.weights for update in updates]),
        buffers=_mean([update.buffers for update in updates]),
    )
