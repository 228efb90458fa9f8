"""Gives a second model the first one's batch, upstream gradients and draws, in a form that it takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from divergence.diagnosis.align.by_value import in_the_shape_of, paired_outputs
from divergence.diagnosis.pair import Pair, same
from divergence.errors import DivergenceError
from divergence.numerics import layouts
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import output_limit
from divergence.sides.base import Pass, Side
from divergence.sides.live import LiveSide
from divergence.sides.matching import Pairing, candidates
from divergence.trace import traits
from divergence.trace.schema import Entry, Recording, Store, flat_structure
from divergence.workloads import batch_layouts


def run(side: Side, first: Pass, store: Store) -> Pass:
    """If no form of the batch runs, the error is that of the batch as it is."""
    if not isinstance(side, LiveSide):
        return side.run(0, None)
    forms, failures = list(_forms(first, side.info.dtype, store)), []
    batch = second = None
    for batch in forms:
        try:
            second = side.run(0, batch)
            break
        except DivergenceError as error:
            failures.append(error)
    if second is None or not _are_alike(first.recording, second.recording, store):
        batch = _in_the_best_layout(side, first, [batch] if batch and second else forms, store)
        if batch is None:
            raise failures[0]
        second = side.run(0, batch)
    assert batch is not None
    if (source := _with_shared_values(batch, first.recording, second.recording, store)) is not None:
        second = side.run(0, source)
    second.recording.notes += batch.notes
    return second


def _are_alike(first: Recording, second: Recording, store: Store) -> bool:
    pair = Pair(first, second, store)
    outputs = (
        (a.tensor, in_the_shape_of(a.tensor, b.tensor, store)) for a, b in paired_outputs(first, second)
    )
    return all(
        (d := pair.between(a, b)) and d.gap <= output_limit(coarsest([a.dtype, b.dtype])) for a, b in outputs
    )


def _in_the_best_layout(
    side: LiveSide, first: Pass, forms: list[Recording], store: Store
) -> Recording | None:
    """A model that takes time first runs on any batch, so only the values tell what it is meant to get."""
    entries, own, batches = first.recording.entries, side.batch(0), list(forms)
    for form in forms:
        for batch, how in batch_layouts.in_other_layouts(form, own, store):
            batches.append(replace(batch, notes=[*form.notes, f"Side 1 was given the batch {how}."]))
    if len(batches) == 1:
        return batches[0]
    known = candidates(entries, store)
    reach = dict.fromkeys(known, output_limit(coarsest([first.noise_dtype, side.info.noise_dtype])))
    found = batch_layouts.best(side.runner, batches, Pairing(entries, known, reach))
    return found[0] if found else None


def upstream_in_common(first: Recording, second: Recording) -> Recording | None:
    """A source for the first model, if only some of its outputs have a gradient in the second."""
    reached = {entry.path for entry in second.role("upstream")}
    shared = {a.path for a, b in paired_outputs(first, second) if b.path in reached}
    upstream = [entry for entry in first.role("upstream") if entry.path in shared]
    if not 0 < len(upstream) < len(first.role("upstream")):
        return None
    return Recording(entries=[*first.role("batch", "draw"), *upstream], structure=first.structure)


def _forms(first: Pass, dtype: str | None, store: Store) -> Iterator[Recording]:
    """The batch as it is, in the second model's dtype, and both again with its keywords in their order."""
    entries, structure = first.recording.role("batch"), first.recording.structure
    if structure is None and first.info.backend:  # such a framework has one argument for each input
        structure = flat_structure(len(entries))
    order = {name: position for position, name in enumerate(first.recording.calls[0].signature)}
    if all(entry.path in order for entry in entries):
        entries = sorted(entries, key=lambda entry: order[entry.path])
    batches = [Recording(entries=entries, structure=structure)]
    names = [entry.path for entry in entries]
    if structure == flat_structure(0, names):
        numbered = [replace(entry, path=str(position)) for position, entry in enumerate(entries)]
        note = f"Side 1 has other argument names, so it was given {', '.join(names)} in that order."
        batches.append(Recording(entries=numbered, structure=flat_structure(len(names)), notes=[note]))
        if len(needed := [entry for entry in numbered if not _says_nothing(entry, names, store)]) < len(
            names
        ):
            kept = ", ".join(names[int(entry.path)] for entry in needed)
            needed = [replace(entry, path=str(position)) for position, entry in enumerate(needed)]
            note = f"Side 1 takes fewer arguments, so it was given only {kept}. The others change nothing."
            batches.append(Recording(entries=needed, structure=flat_structure(len(needed)), notes=[note]))
    for batch in batches:
        yield batch
        if dtype and (cast := [_cast(entry, dtype, store) for entry in batch.entries]) != batch.entries:
            yield replace(batch, entries=cast)


def _says_nothing(entry: Entry, names: list[str], store: Store) -> bool:
    """Whether it is one of a tokenizer's extra tensors, and holds what a model assumes without it."""
    norm = float(np.linalg.norm(store.get(entry.tensor).wide()))
    return traits.is_assumed_input(names[int(entry.path)], entry.tensor.size, norm)


def _cast(entry: Entry, dtype: str, store: Store) -> Entry:
    if entry.tensor.dtype == dtype or not format_of(entry.tensor.dtype) or "complex" in entry.tensor.dtype:
        return entry
    cast = store.put(store.get(entry.tensor).cast(dtype), "batch")
    return replace(entry, tensor=replace(cast, strides=entry.tensor.strides, offset=entry.tensor.offset))


def _with_shared_values(
    batch: Recording, first: Recording, second: Recording, store: Store
) -> Recording | None:
    """The first model's upstream gradients and draws under the second's names. None if it had them."""
    outputs = {a.path: (a, b) for a, b in paired_outputs(first, second)}
    upstream = [
        _for_the_second(e, *outputs[e.path], store) if e.path in outputs else e
        for e in first.role("upstream")
    ]
    draws = first.role("draw"), second.role("draw")
    in_step = [e.tensor.shape for e in draws[0]] == [e.tensor.shape for e in draws[1]]
    shared = [replace(own, tensor=given.tensor) for given, own in zip(*draws) if in_step]
    has_upstream = {e.path for e in second.role("upstream")} == {
        e.path for e in upstream
    } and upstream == first.role("upstream")
    if has_upstream and all(same(given.tensor, own.tensor) for given, own in zip(shared, draws[1])):
        return None
    return replace(batch, entries=[*batch.entries, *upstream, *shared])


def _for_the_second(gradient: Entry, a: Entry, b: Entry, store: Store) -> Entry:
    """The gradient of the output `a`, under the name of `b` and in its layout."""
    shapes = a.tensor.shape, b.tensor.shape
    if a.tensor.size != b.tensor.size or not (a.tensor.ref and gradient.tensor.ref):
        return replace(gradient, path=b.path)
    layout = layouts.closest(store.get(a.tensor), store.get(b.tensor), layouts.between(*shapes))
    if layout is None and shapes[0] == shapes[1]:
        return replace(gradient, path=b.path)
    values = layouts.arranged(store.get(gradient.tensor), shapes[1], layout)
    return replace(gradient, path=b.path, tensor=store.put(values, "upstream"))
