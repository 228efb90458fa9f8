"""Faults of the ranks that show in the batch, the activations and their gradients."""

from __future__ import annotations

from dataclasses import replace

from divergence.diagnosis.index import listed, result_name
from divergence.diagnosis.pair import Pair
from divergence.diagnosis.ranks import faults
from divergence.diagnosis.ranks.faults import Fault
from divergence.diagnosis.ranks.joining import Joined
from divergence.diagnosis.ranks.matching import Match
from divergence.diagnosis.ranks.readings import Piece
from divergence.diagnosis.ranks.unread import OWN_STATISTIC, uses_batch_statistics
from divergence.numerics.formats import format_of
from divergence.numerics.limits import Limit, output_limit
from divergence.numerics.shards import Split
from divergence.sides.placed import is_of_a_weight
from divergence.terms import PHASE_OF, CallKey, Phase, Slot, rank_list
from divergence.trace.result import Finding
from divergence.trace.schema import Entry, is_result


def first_fault(joined: Joined, pair: Pair) -> Finding | None:
    """All that follows it is its effect, so there is one at most."""
    jumps = joined.jumps
    gradients = (
        slot for slot in joined.matches if PHASE_OF[slot.role] == "backward" and not is_of_a_weight(slot)
    )
    first_gradient = next((slot for slot in gradients if joined.matches[slot].copies[0].shape), None)
    for slot, match in joined.matches.items():
        if is_of_a_weight(slot) or max(len(reading.ranks) for reading in match.readings) == 1:
            continue
        if slot.role == "batch":
            found = _batch(joined, pair, slot) if slot in jumps else _rows_over_the_model(joined, pair, slot)
        else:
            found = _uneven_loss(match, pair) if slot == first_gradient else None
            found = found or _after_partial_sums(joined, pair, slot, slot in jumps)
            found = found or (_at_a_jump(joined, pair, slot) if slot in jumps else None)
        if found:
            return found
    return _returned_unreduced(joined, pair)


def _finding(pair: Pair, entry: Entry, match: Match, fault: Fault) -> Finding:
    index = pair.sides[1]
    call = index.recording.calls[max(entry.owner, 0)]
    order = index.order(call, entry.phase, None, entry.slot)
    return pair.finding(
        call, entry.phase, fault.cause, entry.slot, difference=match.difference, order=order, **fault.fields()
    )


def _made(pair: Pair, slot: Slot) -> Entry:
    """Where the tensor at a slot first appears."""
    return pair.sides[1].recording.first_of(pair.sides[1].entries[slot])


def _batch_of(joined: Joined, side: int) -> list[list[Piece]]:
    group = joined.groups[side]
    return [group.pieces(slot) for slot in group.entries if slot.role == "batch"]


def _batch(joined: Joined, pair: Pair, slot: Slot) -> Finding | None:
    """Only what is particular to ranks. Any other difference is described as between two processes."""
    match = joined.matches[slot]
    for side, (reading, copy) in enumerate(zip(match.readings, match.copies)):
        ranks, is_shared_out = reading.ranks, reading.how.guess.data.kind == "shard"
        if copy.pieces[0].grid.data_size == 1:
            continue
        if is_shared_out and all(
            len({p.tensor.checksum for p in own}) == 1 for own in _batch_of(joined, side)
        ):
            detail = f"{rank_list(ranks)} all have the same rows"
        elif not is_shared_out and len(reading.copies) > 1:
            detail = f"each rank has as many rows as side {1 - side}'s whole batch, and they are other rows"
        else:
            continue
        fault = Fault("batch", detail, side, ranks)
        what = f"input {slot.path}"
        return pair.finding(pair.shared[0], "setup", "inputs", tensor=what, **fault.fields())
    return None


def _rows_over_the_model(joined: Joined, pair: Pair, slot: Slot) -> Finding | None:
    """Ranks that share the model may each be given some rows, but then they must gather them."""
    goes_wrong = any(PHASE_OF[other.role] == "forward" for other in (*joined.jumps, *joined.unread))
    for side, reading in enumerate(joined.matches[slot].readings if goes_wrong else ()):
        if reading.how.guess.model == Split("shard", 0):
            detail = f"{rank_list(reading.ranks)} share the model, yet each is given other rows"
            fields = Fault("tensor-batch", detail, side, reading.ranks, confirmed=False).fields()
            return pair.finding(pair.shared[0], "setup", "inputs", tensor=f"input {slot.path}", **fields)
    return None


def _after_partial_sums(joined: Joined, pair: Pair, slot: Slot, is_jump: bool) -> Finding | None:
    """Terms of a sum may cross a boundary and be reduced after it. Here they were used as they are."""
    match, entry = joined.matches[slot], pair.sides[1].entries[slot]
    if not entry.is_own_work:
        return None
    rounding = (f.unit if (f := format_of(entry.tensor.dtype)) else 0.0) * match.difference.scale
    for side in (0, 1):
        # An all-reduce leaves the same bits on every rank, so this shows a fault that is too small to jump.
        is_left_apart = faults.spread(match, side) > 2 * rounding >= faults.spread(match, 1 - side)
        owner = pair.sides[1].recording.calls[entry.owner].key
        if (is_jump or is_left_apart) and (found := unreduced(joined, pair, side, owner, entry.phase, slot)):
            return found
    return None


def unreduced(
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


def _last_terms(
    joined: Joined, pair: Pair, side: int, call: CallKey, phase: Phase, before: Slot | None
) -> Entry | None:
    operands = [e for e in pair.sides[1].operands(call, phase, before) if e.phase == phase]
    terms = [e for e in operands if (match := joined.matches.get(e.slot)) and match.is_unreduced(side)]
    made = [_made(pair, entry.slot) for entry in terms]
    return next((entry for entry in reversed(made) if entry.slot in joined.matches), None)


def _missing_reduction(joined: Joined, pair: Pair, side: int, entry: Entry) -> Finding:
    match = joined.matches[entry.slot]
    ranks = match.readings[side].ranks
    detail = (
        f"a reduction is missing: {rank_list(ranks)} each hand on only their own term, "
        f"and the sum of those is what side {1 - side} has"
    )
    finding = _finding(pair, entry, match, Fault("unreduced", detail, side, ranks))
    own, whole = match.copies[side].pieces[0].tensor, pair.sides[1 - side].entries[entry.slot].tensor
    finding.difference = pair.between(*((own, whole) if side == 0 else (whole, own)))
    return finding


def _returned_unreduced(joined: Joined, pair: Pair) -> Finding | None:
    """The model returns terms of a sum. If the losses agree, the script has reduced them."""
    a, b = (recording.loss for recording in joined.recordings)
    if a is not None and b is not None and abs(a - b) <= output_limit(pair.coarsest_precision) * abs(a):
        return None
    for output in pair.sides[1].recording.outputs():
        for side in (0, 1):
            if (match := joined.matches.get(output.slot)) and match.is_unreduced(side):
                made = _made(pair, output.slot)
                owner = pair.sides[1].recording.calls[max(made.owner, 0)].key
                finding = unreduced(joined, pair, side, owner, "forward", made.slot)
                finding = finding or _missing_reduction(joined, pair, side, made)
                finding.confirmed = a is not None and b is not None
                return finding
    return None


def _at_a_jump(joined: Joined, pair: Pair, slot: Slot) -> Finding | None:
    match, entry = joined.matches[slot], _made(pair, slot)
    if not entry.is_own_work:
        return None
    call, what = pair.sides[1].recording.calls[entry.owner], "the result"
    fault: Fault | None
    if uses_batch_statistics(call) and entry.phase == "forward" and any(joined.shares_rows):
        detail = "each rank normalises by the statistics of its own rows, not those of the whole batch"
        fault = Fault("statistics", detail, *faults.ranks_of(match))
    else:
        counts = [copy.pieces[0].grid.model_size for copy in match.copies]
        fault = faults.scaled(match, counts, what, "scaled")
        fault = fault or faults.replicas_apart(match, what, match.difference.distance / 4)
        fault = fault or (
            _from_a_statistic(joined, match) if entry.phase == "backward" and call.parent < 0 else None
        )
    return _finding(pair, entry, match, fault) if fault else None


def _from_a_statistic(joined: Joined, match: Match) -> Fault | None:
    """A loss that is no mean over the rows, such as one that balances experts, has other gradients."""
    own = (
        slot for slot, reason in joined.unread.items() if reason == OWN_STATISTIC and slot.role == "output"
    )
    if not (names := [result_name(slot) for slot in own if is_result(slot) and not slot.is_effect]):
        return None
    detail = f"each rank computes {listed(names)} from its own rows, and the gradients differ from here on"
    return Fault("statistic", detail, *faults.ranks_of(match), confirmed=False)


def _uneven_loss(match: Match, pair: Pair) -> Finding | None:
    """For the first gradient that has rows."""
    outputs = min(pair.pooled("output"), 1.0)
    is_apart = match.difference.gap > max(2 * Limit.nominal(pair.coarsest_precision).rel, 1e-3, 8 * outputs)
    for side, reading in enumerate(match.readings if is_apart else ()):
        weights = faults.factors_of_ranks(match, side) if reading.how.guess.data.kind == "shard" else None
        # The ranks' shares of the whole count add up to one.
        if weights and abs(sum(weights) - 1) < (max(weights) - min(weights)) / 10:
            detail = (
                "each rank averages its loss over its own count of rows or tokens, so all weigh the same; "
                f"in the whole batch, their shares go from {min(weights):.1%} to {max(weights):.1%}"
            )
            fault = Fault("loss", detail, side, reading.ranks)
            finding = pair.finding(pair.whole_model, "backward", "code", None, **fault.fields())
            return replace(finding, tensor="the loss's gradient", difference=match.difference, order=-2e9)
    return None
