"""What a report shows of one step: the outputs, each call's errors and limit, and what those could hide."""

from __future__ import annotations

import math

import numpy as np

from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import CallPhase, Ledger
from divergence.diagnosis.pair import Pair
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit, output_limit
from divergence.numerics.measure import Difference
from divergence.terms import CallKey, Phase, RowStatus, Slot
from divergence.trace import traits
from divergence.trace.result import Effect, Finding, Row
from divergence.trace.schema import Call, Entry


def rows(pair: Pair, ledger: Ledger, findings: list[Finding]) -> list[Row]:
    """Forward in the order in which calls end, then backward."""
    calls = ledger.selected
    index = pair.sides[1]
    results: dict[CallPhase, list[Slot]] = {
        place: [entry.slot for entry in entries]
        for place, entries in index.made.items()
        if place[1] == "backward"
    }
    for entry in index.recording.role("output"):
        results.setdefault((CallKey(entry.layer, entry.call), "forward"), []).append(entry.slot)
    guilty = {
        (layer, f.call, f.phase.replace("setup", "forward"))
        for f in findings
        for layer in (f.layer, *(f.layers if f.reason == "quantised" else ()))
    }
    places: list[tuple[Call, Phase]] = [
        (call, "forward") for call in sorted(calls, key=lambda call: (call.stop, -call.start))
    ]
    places += [(call, "backward") for call in reversed(calls) if (call.key, "backward") in ledger]
    table, tainted = [], any(finding.phase == "setup" for finding in findings)
    first_fault = min((f.order for f in findings if f.phase == "forward"), default=math.inf)
    made = {(pair.named(key.layer), key.call) for side in pair.sides for key in side.calls}
    inside_a_piece = {f.phase for f in findings if (f.layer, f.call) not in made}
    for call, phase in places:
        measured = (
            pair.difference(slot, ulp=phase == "forward") for slot in results.get((call.key, phase), [])
        )
        widest = max(filter(None, measured), key=lambda d: (d.rel, not d.identical), default=None)
        nominal = Limit.nominal(pair.precision(call.key)).rel
        name, known = (pair.named(call.layer), call.call), ledger.status((call.key, phase))
        error, limit = ledger.figures((call.key, phase))
        limit = max(limit, nominal)
        status: RowStatus
        tainted |= first_fault < call.stop
        # A forward finding also accounts for what the same call then gets wrong going backward.
        is_piece_at_fault = known == "inherited" and phase in inside_a_piece
        if (
            (*name, phase) in guilty
            or is_piece_at_fault
            or ((*name, "forward") in guilty and (error or 0) > limit)
        ):
            status, tainted = "diverged", True
        elif widest is None or known == "unknown":
            status = "unchecked"
        elif widest.identical:
            status, error = "identical", error or 0.0
        else:
            status = "inherited" if tainted and widest.rel > nominal else "rounding"
        built_up, ulp = (widest.rel, widest.ulp) if widest else (None, None)
        table.append(
            Row(pair.named(call.layer), call.call, phase, call.type, status, built_up, error, limit, ulp)
        )
    return table


def outputs(pair: Pair) -> list[Effect]:
    """As the sides really give them. Those without gradients are shown if they are clearly further apart."""
    real, found = pair.real, list[Effect]()
    for position, entry in enumerate(real.sides[1].recording.outputs()):
        difference, name = real.difference(entry.slot, ulp=True), entry.path or "output"
        is_flag = not entry.tensor.shape and not format_of(entry.tensor.dtype) and bool(position)
        if difference is None or (is_flag and difference.identical):
            continue
        found.append(_effect(real, entry.slot, name, difference, position))
        slot = entry.slot.with_role("inference_output")
        other = real.difference(slot)
        if other and other.gap > max(2 * difference.gap, output_limit(pair.coarsest_precision)):
            found.append(
                _effect(
                    real,
                    slot,
                    f"{name} without gradients",
                    real.difference(slot, ulp=True) or other,
                    position,
                )
            )
    return found


def _effect(pair: Pair, slot: Slot, name: str, difference: Difference, position: int) -> Effect:
    if difference.mismatched:
        return Effect(name, difference)
    return Effect(
        name,
        difference,
        *_predictions(pair, pair.sides[0].entries[slot], pair.sides[1].entries[slot], position),
    )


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


def blind_spots(pair: Pair, ledger: Ledger, has_opaque_side: bool) -> list[str]:
    """Where a fault could have passed for rounding in this very comparison.

    Where a side's ops cannot be reached, a rounded constant inside a layer cannot be told from a lean.
    """
    notes, dtype = [], coarsest([pair.coarsest_precision, "float32"])
    if (f := format_of(dtype)) and f.mantissa < 23:
        limit = Limit.nominal(dtype)
        lean = "" if has_opaque_side else f" ({limit.lean:.2%} if it scales all values up, or all down)"
        notes.append(f"In {dtype}, a layer that is off by under {limit.rel:.1%}{lean} passes for rounding.")
        if any(traits.is_one_piece(call) for side in pair.sides for call in side.recording.calls):
            notes.append("That holds for what a fault does to the results of the whole compiled part.")
    agreed = (line for line in ledger.calls if ledger.status(line) == "agreed")
    if noisy := [ledger.what(line) for line in agreed if ledger.figures(line)[1] > output_limit(dtype)]:
        notes.append(
            f"Rounding is so large in some results of {listed(noisy)} that a fault there could hide in it."
        )
    if pair.has_estimated_outputs:
        notes.append("Sketches cannot show a few wrong elements among many; full traces can.")
    return notes
