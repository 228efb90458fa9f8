"""What the free runs show when no layer is at fault: the effect on the outputs, ties and amplification."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from divergence.diagnosis.pair import Pair, label, same
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit, output_limit
from divergence.terms import CallKey, Slot
from divergence.trace.result import Effect, Finding
from divergence.trace.schema import Call, Entry, Op


def effects(pair: Pair) -> list[Effect]:
    found: list[Effect] = []
    for entry in pair.sides[1].recording.outputs():
        if (difference := pair.difference(entry.slot, ulp=True)) is not None:
            other = pair.sides[0].entries[entry.slot]
            counts = (None, None) if difference.mismatched else _predictions(pair, other, entry, len(found))
            found.append(Effect(entry.path or "output", difference, *counts))
    return found


def _predictions(pair: Pair, a: Entry, b: Entry, position: int) -> tuple[int | None, int | None]:
    """Changed labels, or changed winners among the scores of the first output or of any logits."""
    scores = format_of(b.tensor.dtype) is not None
    shape = b.tensor.shape
    is_prediction = (
        not scores or "logit" in b.path or (position == 0 and len(shape) < 4 and "hidden" not in b.path)
    )
    if not (a.tensor.ref and b.tensor.ref and is_prediction and b.tensor.size) or "complex" in b.tensor.dtype:
        return None, None
    axis = 1 if len(shape) > 3 else -1  # an image's classes are its channels
    if scores and (len(shape) < 2 or shape[axis] < 2):
        return None, None
    x, y = (pair.store.get(entry.tensor).values() for entry in (a, b))
    x, y = (x.argmax(axis), y.argmax(axis)) if scores else (x, y)
    return int(np.sum(x != y)), int(x.size)


def _dtype(pair: Pair) -> str | None:
    return coarsest(pair.precision(call.key) for call in pair.shared)


def tie(pair: Pair, slot: Slot) -> Finding | None:
    """A finding if these indices flipped, the model used them, and its outputs moved because of it."""
    index = pair.sides[1]
    picked = pair.difference(slot._replace(role="picked"))
    rounding = max(Limit.nominal(_dtype(pair)).rel, 8 * picked.rel if picked and picked.rel < 0.1 else 0.0)
    outputs = [(e, pair.difference(e.slot)) for e in index.recording.outputs()]
    moved = any(d and d.rel > (rounding if format_of(e.tensor.dtype) else 0) for e, d in outputs)
    if not moved or not any(side.places.get(slot) in side.recording.used_indices for side in pair.sides):
        return None
    call, name = index.calls[CallKey(slot.layer, slot.call)], slot.path.split()[0]
    return pair.finding(
        call,
        "forward",
        "tie",
        op=Op(name, "forward"),
        tensor=label(slot, call.key),
        confirmed=True,
        detail=f"{name} picks other indices among values that are equal or nearly so",
        difference=picked,
        order=index.places.get(slot, call.start),
        slots=[tuple(slot)],
    )


def unexplained(pair: Pair, outputs: list[Effect], selected: Collection[CallKey]) -> list[Finding]:
    """At most one finding, for sides whose layers all agree on the same inputs."""
    if pair.tolerance:
        return _first_violation(pair)
    limit = output_limit(_dtype(pair))
    for a, b in pair.matched("index"):
        picked = pair.difference(b.slot._replace(role="picked"))
        if not same(a.tensor, b.tensor) and picked and picked.rel <= limit and (finding := tie(pair, b.slot)):
            return [finding]
    worst = max(outputs, key=lambda effect: effect.difference.rel, default=None)
    if worst is None or worst.difference.rel <= limit or pair.step:
        return []
    index = pair.sides[1]
    gains: list[tuple[float, int, Call, Entry | None]] = []
    for call in pair.shared:
        unit = f.unit if (f := format_of(pair.precision(call.key))) else 1e-7
        for entry in index.made.get((call.key, "forward"), []):
            floor = max(pair.inherited(call.key, "forward", entry.slot), unit)
            if (difference := pair.difference(entry.slot)) and floor < np.inf:
                gains.append((difference.rel / floor, -index.places[entry.slot], call, entry))
    gain, place, call, result = max(gains, key=lambda item: item[:2], default=(0.0, 0, pair.shared[0], None))
    judged = call.key in selected
    times = f"{gain:.2g} times" if gain < np.inf else "into inf or NaN"
    detail = (
        f"no layer is at fault, but this one magnifies rounding {times}"
        if judged
        else ("the outputs differ, and the error comes from outside the selected layers")
    )
    return [
        pair.finding(
            call,
            "forward",
            "amplified",
            detail=detail,
            confirmed=judged and not pair.estimated,
            order=-place,
            tensor=label(result.slot, call.key) if result else "",
            limit=Limit(limit, np.inf),
            difference=pair.difference(result.slot, ulp=True) if result else worst.difference,
        )
    ]


def _first_violation(pair: Pair) -> list[Finding]:
    assert pair.tolerance is not None
    for a, b in pair.matched("input", "output", "grad", "param_grad"):
        difference = pair.difference(b.slot)
        if (pair.tolerance.exact and not same(a.tensor, b.tensor)) or (difference and difference.violates):
            recording = pair.sides[1].recording
            call = recording.calls[max(b.owner, 0)]
            detail = f"the error that has built up by here breaks {pair.tolerance}"
            return [
                pair.finding(
                    call,
                    b.phase,
                    "tolerance",
                    detail=detail,
                    confirmed=True,
                    tensor=label(b.slot, call.key),
                    difference=pair.difference(b.slot, ulp=True),
                )
            ]
    return []
