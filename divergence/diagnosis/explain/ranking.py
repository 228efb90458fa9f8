"""Ranks the layers that are known to differ by what each one alone does to the first model's outputs."""

from __future__ import annotations

import math
from collections.abc import Callable

from divergence.diagnosis.align.by_value import source_of
from divergence.diagnosis.checks.two_models.tensor_pairs import Cut
from divergence.errors import DivergenceError
from divergence.numerics.formats import format_of
from divergence.sides.base import Pass
from divergence.sides.matching import Pairing
from divergence.terms import Slot
from divergence.trace.result import Ranked
from divergence.trace.schema import Recording

MOST_MEASURED = 128  # each takes a pass of the first model


def ranking(
    first: Pass, guided: Recording | None, cuts: list[Cut], progress: Callable[[str], None]
) -> list[Ranked]:
    """The first model runs with one layer's results taken from the second's `guided` pass."""
    layers: dict[str, list[Cut]] = {}
    for cut in cuts:
        if cut.has_own_error:
            layers.setdefault(cut.call.layer, []).append(cut)
    own = {layer: max(cut.error.rel for cut in found) for layer, found in layers.items()}
    effects: dict[str, float | None] = dict.fromkeys(layers)
    if len(layers) > 1 and guided and first.runner:
        for number, layer in enumerate(sorted(layers, key=lambda name: -own[name])[:MOST_MEASURED]):
            progress(f"Measuring what each layer costs, {number + 1} of {min(len(layers), MOST_MEASURED)}")
            effects[layer] = _effect(first, guided, layers[layer])
    ranked = [Ranked(layer, own[layer], effects[layer]) for layer in layers]
    return (
        sorted(ranked, key=lambda each: (each.effect is None, -(each.effect or 0.0), -each.own))
        if len(ranked) > 1
        else []
    )


def _effect(done: Pass, kept: Recording, cuts: list[Cut]) -> float | None:
    """The largest relative error among the floating outputs."""
    assert done.runner is not None
    leader, made = done.recording, kept.slots()
    outputs = [entry for entry in leader.outputs() if format_of(entry.tensor.dtype)]
    given = [made[cut.entry.slot] for cut in cuts if cut.entry.slot in made]
    forced: dict[Slot, int | None] = {entry.slot: len(given) + n for n, entry in enumerate(outputs)}
    injected = {leader.entries[cut.place].slot: n for n, cut in enumerate(cuts) if cut.entry.slot in made}
    try:
        result = done.runner.match(
            source_of(leader), Pairing([*given, *outputs], forced={**forced, **injected})
        )
    except DivergenceError:
        return None
    errors = [e.own_error.rel for e in result.outputs() if e.own_error and e.slot in forced]
    return max(errors, default=math.nan)
