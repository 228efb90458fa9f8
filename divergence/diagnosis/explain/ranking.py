"""Ranks the layers that are known to differ by what each one alone does to the first model's outputs."""

from __future__ import annotations

import math
from collections.abc import Callable

from divergence.diagnosis.align.by_value import as_its_partner, run_with
from divergence.diagnosis.checks.two_models.tensor_pairs import TensorPair
from divergence.errors import DivergenceError
from divergence.numerics.formats import format_of
from divergence.sides.base import Pass
from divergence.trace.result import Ranked
from divergence.trace.schema import Recording, Store

# Each takes a pass of the first model. Faults must all be mended, so their order matters less.
MOST_MEASURED, MOST_FAULTS_MEASURED = 128, 8


def ranking(
    first: Pass,
    guided: Recording | None,
    tensor_pairs: list[TensorPair],
    are_checkpoints: bool,
    store: Store,
    progress: Callable[[str], None],
) -> list[Ranked]:
    """The first model runs with one layer's results taken from the second's `guided` pass."""
    layers: dict[str, list[TensorPair]] = {}
    for tensor_pair in tensor_pairs:
        if tensor_pair.has_own_error:
            layers.setdefault(tensor_pair.call.layer, []).append(tensor_pair)
    own = {layer: max(tensor_pair.error.rel for tensor_pair in found) for layer, found in layers.items()}
    effects: dict[str, float | None] = dict.fromkeys(layers)
    if len(layers) > 1 and guided and first.runner:
        is_meant = are_checkpoints or any(tensor_pair.is_quantised for tensor_pair in tensor_pairs)
        worst = sorted(layers, key=lambda name: -own[name])[
            : MOST_MEASURED if is_meant else MOST_FAULTS_MEASURED
        ]
        for number, layer in enumerate(worst):
            progress(f"Measuring what each layer costs, {number + 1} of {len(worst)}")
            effects[layer] = _effect(first, layers[layer], store)
    ranked = [Ranked(layer, own[layer], effects[layer]) for layer in layers]
    return (
        sorted(ranked, key=lambda each: (each.effect is None, -(each.effect or 0.0), -each.own))
        if len(ranked) > 1
        else []
    )


def _effect(done: Pass, tensor_pairs: list[TensorPair], store: Store) -> float | None:
    """The largest relative error among the floating outputs."""
    leader = done.recording
    given = {
        leader.entries[tensor_pair.place].slot: as_its_partner(
            tensor_pair.entry, leader.entries[tensor_pair.place], tensor_pair.entry.tensor, store
        )
        for tensor_pair in tensor_pairs
    }
    outputs = {entry.slot: entry.tensor for entry in leader.outputs() if format_of(entry.tensor.dtype)}
    try:
        result = run_with(done, {**outputs, **given}, leader.padding)
    except DivergenceError:
        return None
    errors = [e.own_error.rel for e in result.outputs() if e.own_error and e.slot in outputs]
    return max(errors, default=math.nan)
