"""Why outputs differ though no layer is at fault: a tie that broke the other way, or magnified rounding."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit, output_limit
from divergence.terms import Slot, picking_op
from divergence.trace import traits
from divergence.trace.result import Finding
from divergence.trace.schema import Call, Op

THRESHOLD = "values within rounding of a threshold fall on different sides of it"


def tie(pair: Pair, slot: Slot, confirmed: bool) -> Finding | None:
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
    if traits.picks_signs(slot):
        detail = f"{name} gives its results with the other sign or in another order, which is just as right"
    else:
        detail = f"{name} picks other indices among values that are equal or nearly so"
    found = pair.finding(
        call, "forward", "tie", slot, op=Op(name, "forward"), confirmed=confirmed, detail=detail
    )
    return replace(found, difference=picked, order=index.places.get(slot, call.start), slots=[slot])


def of_the_outputs(pair: Pair, ledger: Ledger, was_guided: bool, casts_differ: bool) -> Finding | None:
    """For a first step with no finding, once its results are in the ledger."""

    def outputs_with(*gaps: Gap) -> list[Slot]:
        return [line for line in ledger.lines_with(*gaps) if isinstance(line, Slot) and line.role == "output"]

    scaled = (pair.difference(slot) for slot in outputs_with(Gap.MULTIPLE))
    if any(difference and difference.norm_change > thresholds.GROSS for difference in scaled):
        return None  # neither a tie nor rounding changes the size
    for slot in pair.flipped_by_rounding:
        if found := tie(pair, slot, confirmed=was_guided):
            return found
    magnified, flipped = outputs_with(Gap.MAGNIFIED, Gap.NO_CONTROL), outputs_with(Gap.OTHER_WHOLE_NUMBERS)
    unexplained = outputs_with(Gap.BEYOND_CONTROL, Gap.MULTIPLE)
    if ledger.lopsided and (magnified or unexplained):
        return max(ledger.lopsided, key=lambda found: found.difference.gap if found.difference else 0.0)
    if unexplained or not (magnified or flipped) or len(ledger.selected) < len(pair.shared):
        return None
    if (culprit := _magnifies_most(pair)) is None:
        return None
    found = pair.finding(culprit.call, "forward", "amplified", culprit.slot, order=-culprit.earliness)
    found.difference = pair.difference(culprit.slot, ulp=True)
    has_agreed = ledger.status((culprit.call.key, "forward")) == "agreed"
    is_whole = format_of(pair.sides[1].entries[culprit.slot].tensor.dtype) is None
    if not magnified or is_whole or (found.difference and found.difference.mismatched):
        return replace(found, reason="tie", detail=THRESHOLD, confirmed=has_agreed)
    if not has_agreed:
        return None
    if casts_differ and (cast := _by_a_cast(pair, ledger, culprit, found)):
        return replace(cast, confirmed=was_guided)
    times = f"{culprit.gain:.2g} times" if culprit.gain < math.inf else "into inf or NaN"
    detail = f"no layer is at fault, but this one magnifies rounding {times}"
    limit = Limit(output_limit(pair.coarsest_precision), math.inf)
    return replace(found, detail=detail, confirmed=not outputs_with(Gap.NO_CONTROL), limit=limit)


class _Magnifier(NamedTuple):
    gain: float
    earliness: int
    call: Call
    slot: Slot


def _magnifies_most(pair: Pair) -> _Magnifier | None:
    index, found = pair.sides[1], []
    for call in pair.shared:
        unit = f.unit if (f := format_of(pair.precision(call.key))) else 1e-7
        for entry in index.made.get((call.key, "forward"), []):
            floor = max(pair.inherited(call.key, "forward", entry.slot), unit)
            if (difference := pair.difference(entry.slot)) and floor < math.inf and entry.role != "index":
                found.append(_Magnifier(difference.rel / floor, -index.places[entry.slot], call, entry.slot))
    return max(found, key=lambda each: (each.gain, each.earliness), default=None)


def _by_a_cast(pair: Pair, ledger: Ledger, culprit: _Magnifier, found: Finding) -> Finding | None:
    """Its operands hardly differ, and it agrees once both sides have the narrow side's state."""
    call, limit = culprit.call, output_limit(pair.coarsest_precision) / thresholds.CLEARLY
    operands = (
        pair.difference(e.slot, rows=True) for e in pair.sides[1].operands(call.key, "forward", culprit.slot)
    )
    dtypes = [side.calls[call.key].dtype for side in pair.sides]
    own_error, _ = ledger.figures((call.key, "forward"))
    if not call.uses or dtypes[0] == dtypes[1] or found.difference is None or own_error is None:
        return None
    if (
        any(max(d.rel, d.row) >= limit for d in operands if d)
        or own_error * thresholds.CLEARLY >= found.difference.rel
    ):
        return None
    narrow = coarsest(dtypes)
    detail = f"the cast to {narrow} rounds {listed(call.uses)}, and that alone makes the error"
    return replace(found, reason="cast", side=dtypes.index(narrow), detail=detail)
