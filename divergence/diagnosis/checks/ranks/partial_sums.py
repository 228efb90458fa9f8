"""Plain tensors that are only each rank's term of a sum, and are used as if they were the sum."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from divergence.diagnosis.align.shards.joining import Joined
from divergence.diagnosis.checks.ranks import faults
from divergence.diagnosis.checks.ranks.faults import Fault
from divergence.diagnosis.pair import Pair
from divergence.numerics.formats import format_of
from divergence.numerics.limits import output_limit
from divergence.terms import CallKey, Phase, Slot, rank_list
from divergence.trace.result import Finding
from divergence.trace.schema import Entry


def used_at(joined: Joined, pair: Pair, slot: Slot, is_jump: bool) -> Finding | None:
    """Terms of a sum may cross a boundary and be reduced after it. Here they were used as they are."""
    match, entry = joined.matches[slot], pair.sides[1].entries[slot]
    rounding = (f.unit if (f := format_of(entry.tensor.dtype)) else 0.0) * match.difference.scale
    for side in (0, 1) if entry.alias_of is None and entry.owner >= 0 else ():
        # An all-reduce leaves the same bits on every rank, so this shows a fault that is too small to jump.
        is_left_apart = faults.spread(match, side) > 2 * rounding >= faults.spread(match, 1 - side)
        if not (is_jump or is_left_apart):
            continue
        if entry.is_own_work:
            owner = pair.sides[1].recording.calls[entry.owner].key
            found = given_to(joined, pair, side, owner, entry.phase, slot)
        else:  # autograd's sum of what several calls give
            terms = (e for e in pair.sides[1].recording.role("grad") if e.point == entry.point)
            found = _first_unreduced(joined, pair, side, terms)
        if found:
            return found
    return None


def returned(joined: Joined, pair: Pair) -> Finding | None:
    """The model returns terms of a sum. If the losses agree, the script has reduced them."""
    a, b = (recording.loss for recording in joined.recordings)
    if a is not None and b is not None and abs(a - b) <= output_limit(pair.coarsest_precision) * abs(a):
        return None
    for side in (0, 1):
        if finding := _first_unreduced(joined, pair, side, pair.sides[1].recording.outputs()):
            return replace(finding, confirmed=a is not None and b is not None)
    return None


def given_to(
    joined: Joined, pair: Pair, side: int, call: CallKey, phase: Phase, before: Slot | None
) -> Finding | None:
    """If the call worked on terms of a sum, a finding in the layer that first made them."""
    source = None
    while terms := _last_terms(joined, pair, side, call, phase, before):
        source, before = terms, terms.slot
        if source.owner < 0:
            break
        call = pair.sides[1].recording.calls[source.owner].key
    return _missing_reduction(joined, pair, side, source) if source else None


def _first_unreduced(joined: Joined, pair: Pair, side: int, entries: Iterable[Entry]) -> Finding | None:
    """If one of these is only a term of a sum, a finding in the layer where that began."""
    for entry in entries:
        if (match := joined.matches.get(entry.slot)) and match.is_unreduced(side):
            made = faults.made(pair, entry.slot)
            owner = pair.sides[1].recording.calls[max(made.owner, 0)].key
            earlier = given_to(joined, pair, side, owner, made.phase, made.slot)
            return earlier or _missing_reduction(joined, pair, side, made)
    return None


def _last_terms(
    joined: Joined, pair: Pair, side: int, call: CallKey, phase: Phase, before: Slot | None
) -> Entry | None:
    operands = [e for e in pair.sides[1].operands(call, phase, before) if e.phase == phase]
    terms = [e for e in operands if (match := joined.matches.get(e.slot)) and match.is_unreduced(side)]
    made = [faults.made(pair, entry.slot) for entry in terms]
    return next((entry for entry in reversed(made) if entry.slot in joined.matches), None)


def _missing_reduction(joined: Joined, pair: Pair, side: int, entry: Entry) -> Finding:
    match = joined.matches[entry.slot]
    ranks = match.readings[side].ranks
    detail = (
        f"a reduction is missing: {rank_list(ranks)} each hand on only their own term, "
        f"and the sum of those is what side {1 - side} has"
    )
    finding = faults.of_a_tensor(pair, entry, match, Fault("ranks_unreduced", detail, side, ranks))
    own, whole = match.copies[side].pieces[0].tensor, pair.sides[1 - side].entries[entry.slot].tensor
    finding.difference = pair.between(*((own, whole) if side == 0 else (whole, own)))
    return finding
