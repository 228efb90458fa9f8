"""A batch in the layouts that another model may take, and which of several a model is meant to get."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from divergence.errors import DivergenceError
from divergence.numerics import layouts
from divergence.numerics.formats import format_of
from divergence.numerics.layouts import Layout, Shape
from divergence.sides.base import Runner
from divergence.sides.matching import Pairing
from divergence.trace.schema import Entry, Recording, Store


def _usual(entry: Entry) -> dict[str, tuple[Shape, Layout | None]]:
    shape, axes = entry.tensor.shape, list(range(len(entry.tensor.shape)))
    orders = {"with its first two axes swapped": [1, 0, *axes[2:]]} if len(shape) > 1 else {}
    if len(shape) > 2 and format_of(entry.tensor.dtype):
        orders = {
            "with channels first": [0, axes[-1], *axes[1:-1]],
            "with channels last": [0, *axes[2:], 1],
            **orders,
        }
    found: dict[str, tuple[Shape, Layout | None]] = {
        how: (tuple(shape[n] for n in order), Layout(shape, tuple(order))) for how, order in orders.items()
    }
    if len(shape) > 2 and format_of(entry.tensor.dtype):
        found["with each row flattened"] = (shape[0], math.prod(shape[1:])), None
        found["with an axis for channels first"] = (shape[0], 1, *shape[1:]), None
        found["with an axis for channels last"] = (*shape, 1), None
    return found


def in_other_layouts(batch: Recording, own: Recording, store: Store) -> Iterator[tuple[Recording, str]]:
    """Each with how it differs. A model's `own` batch of that size says which shape it takes."""
    if not batch.entries:
        return
    first, wanted = batch.entries[0], [entry.tensor.shape for entry in own.role("batch")[:1]]

    def moved(entry: Entry, way: tuple[Shape, Layout | None] | None) -> Entry:
        return (
            replace(entry, tensor=store.put(layouts.arranged(store.get(entry.tensor), *way), "batch"))
            if way
            else entry
        )

    ways = _usual(first)
    if wanted and math.prod(wanted[0]) == first.tensor.size:
        ways = {how: way for how, way in ways.items() if way[0] == wanted[0]}
        for layout in (
            () if ways or wanted[0] == first.tensor.shape else layouts.between(first.tensor.shape, wanted[0])
        ):
            yield (
                replace(batch, entries=[moved(first, (wanted[0], layout)), *batch.entries[1:]]),
                f"as {list(wanted[0])}",
            )
    for how, way in ways.items():
        others = [moved(entry, _usual(entry).get(how)) for entry in batch.entries[1:]]
        for rest in (others, batch.entries[1:])[: 1 + (others != batch.entries[1:])]:
            yield replace(batch, entries=[moved(first, way), *rest]), how


def agreement(runner: Runner, batch: Recording, pairing: Pairing) -> int | None:
    """How many of the leader's tensors the model comes to on this batch. None if it does not run on it."""
    try:
        entries = runner.match(batch, pairing).entries
    except DivergenceError:
        return None
    given = {entry.partner for entry in entries if entry.owner < 0}
    return len({entry.partner for entry in entries} - given - {None})


def best(runner: Runner, batches: Iterable[Recording], pairing: Pairing) -> tuple[Recording, int] | None:
    """The first of those with the most agreement, and that agreement. None if none of them runs."""
    counted = ((batch, agreement(runner, batch, pairing)) for batch in batches)
    return max(
        ((batch, count) for batch, count in counted if count is not None),
        key=lambda both: both[1],
        default=None,
    )
