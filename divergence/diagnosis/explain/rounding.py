"""What the free runs show when no layer is at fault: the effect on the outputs, ties and amplification."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from divergence.diagnosis.checks import results
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair, same
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit, output_limit
from divergence.terms import Slot, picking_op
from divergence.trace.result import Effect, Finding
from divergence.trace.schema import Call, Entry, Op

THRESHOLD = "values within rounding of a threshold fall on different sides of it"


def effects(pair: Pair) -> list[Effect]:
    found: list[Effect] = []
    for entry in pair.sides[1].recording.outputs():
        difference = pair.difference(entry.slot, ulp=True)
        is_flag = not entry.tensor.shape and not format_of(entry.tensor.dtype) and bool(found)
        if difference is not None and not (is_flag and difference.identical):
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


def tie(pair: Pair, slot: Slot) -> Finding | None:
    """A finding if these indices flipped, the model used them, and its outputs moved because of it."""
    index = pair.sides[1]
    picked = pair.difference(slot.with_role("picked"))
    rounding = max(
        Limit.nominal(pair.coarsest_precision).rel, 8 * picked.rel if picked and picked.rel < 0.1 else 0.0
    )
    outputs = [(e, pair.difference(e.slot)) for e in index.recording.outputs()]
    moved = any(d and d.rel > (rounding if format_of(e.tensor.dtype) else 0) for e, d in outputs)
    if not moved or not any(side.places.get(slot) in side.recording.used_indices for side in pair.sides):
        return None
    call, name = index.calls[slot.call_key], picking_op(slot)
    choice = (
        "gives vectors of the other sign, which are just as right"
        if "linalg" in name
        else "picks other indices among values that are equal or nearly so"
    )
    return pair.finding(
        call,
        "forward",
        "tie",
        slot,
        op=Op(name, "forward"),
        confirmed=True,
        detail=f"{name} {choice}",
        difference=picked,
        order=index.places.get(slot, call.start),
        slots=[slot],
    )


def flipped_by_rounding(pair: Pair) -> list[Slot]:
    """The indices that the model used and that differ, though the values that they pick hardly do."""
    used = {
        side.recording.entries[place].slot for side in pair.sides for place in side.recording.used_indices
    }
    flipped = (b.slot for a, b in pair.matched("index") if b.slot in used and not same(a.tensor, b.tensor))
    limit = output_limit(pair.coarsest_precision)
    return [
        slot
        for slot in flipped
        if (picked := pair.difference(slot.with_role("picked"))) and picked.rel <= limit
    ]


def unexplained(pair: Pair, ledger: Ledger) -> list[Finding]:
    """At most one finding, for outputs that differ though every layer agrees on the same inputs."""
    for slot in flipped_by_rounding(pair):
        if finding := tie(pair, slot):
            return [finding]
    limit, index = output_limit(pair.coarsest_precision), pair.sides[1]
    answers = [entry.slot for entry in index.recording.outputs() if not entry.slot.is_carried]
    apart = [slot for slot in answers if (d := pair.difference(slot)) and d.rel > limit]
    if not apart:
        return []
    if len(ledger.selected) < len(pair.shared):
        for slot in apart:
            ledger.results[slot].leave("they differ, and the error comes from outside the selected layers")
        return []
    gains: list[tuple[float, int, Call, Slot]] = []
    for call in pair.shared:
        unit = f.unit if (f := format_of(pair.precision(call.key))) else 1e-7
        for entry in index.made.get((call.key, "forward"), []):
            floor = max(pair.inherited(call.key, "forward", entry.slot), unit)
            if (difference := pair.difference(entry.slot)) and floor < np.inf and entry.role != "index":
                gains.append((difference.rel / floor, -index.places[entry.slot], call, entry.slot))
    same_shape = [slot for slot in apart if (d := pair.difference(slot)) and not d.mismatched]
    floats = [slot for slot in same_shape if format_of(index.entries[slot].tensor.dtype)]
    if not gains or any(ledger.results[slot].status == "unknown" and pair.control(slot) for slot in floats):
        return []  # the control shows that rounding does not do this
    gain, place, call, slot = max(gains, key=lambda item: item[:2])
    finding = pair.finding(call, "forward", "amplified", slot, order=-place, limit=Limit(limit, np.inf))
    finding.difference = pair.difference(slot, ulp=True)
    finding.confirmed = all(ledger.results[slot].status == "agreed" for slot in apart)
    line, dtypes = ledger.calls[call.key, "forward"], [side.calls[call.key].dtype for side in pair.sides]
    whole_numbers = not any(format_of(index.entries[each].tensor.dtype) for each in apart)
    if whole_numbers or (finding.difference and finding.difference.mismatched):
        finding.confirmed = line.status == "agreed"
        return [replace(finding, cause="tie", detail=THRESHOLD, limit=None)]
    if line.status != "agreed":
        for each in apart:
            ledger.results[each].leave(
                f"they differ from {call.layer or 'the model'} on, which was not seen in full"
            )
        return []
    # Its operands hardly differ, and it agrees once both sides have the narrow side's state.
    operands = (pair.difference(e.slot, rows=True) for e in index.operands(call.key, "forward", slot))
    same_operands = all(max(d.rel, d.row) < limit / 4 for d in operands if d)
    if (
        same_operands
        and call.uses
        and dtypes[0] != dtypes[1]
        and finding.difference
        and line.error is not None
        and line.error < finding.difference.rel / 4
    ):
        narrow = coarsest(dtypes)
        detail = f"the cast to {narrow} rounds {listed(call.uses)}, and that alone makes the error"
        return [
            replace(
                finding,
                cause="precision",
                side=dtypes.index(narrow),
                detail=detail,
                setting="cast",
                confirmed=True,
                limit=None,
            )
        ]
    times = f"{gain:.2g} times" if gain < np.inf else "into inf or NaN"
    return [replace(finding, detail=f"no layer is at fault, but this one magnifies rounding {times}")]


def hold_to_tolerance(pair: Pair, ledger: Ledger) -> None:
    """The user's own requirement takes the place of the last guard."""
    tolerance, index = pair.tolerance, pair.sides[1]
    assert tolerance is not None
    for a, b in pair.matched("input", "output", "grad", "param_grad"):
        difference = pair.difference(b.slot)
        if (tolerance.exact and not same(a.tensor, b.tensor)) or (difference and difference.violates):
            finding = pair.finding(
                index.recording.calls[max(b.owner, 0)], b.phase, "tolerance", b.slot, confirmed=True
            )
            finding.detail = f"the error that has built up by here breaks {tolerance}"
            finding.difference = pair.difference(b.slot, ulp=True)
            ledger.add([finding])
            break
    for slot, line in ledger.results.items():
        difference = pair.difference(slot)
        if ledger.findings:
            line.explain()
        elif difference is None:
            results.one_sided(pair, slot, line)
        elif difference.estimated and slot.role not in ("state", "update"):
            line.leave(f"light steps cannot be held to {tolerance}")
        else:
            line.agree()  # weights and updates show in the next step's results
