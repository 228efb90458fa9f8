"""The first fault of the ranks that shows in the batch, the activations or their gradients."""

from __future__ import annotations

from dataclasses import replace

from divergence.diagnosis.align.shards.joining import Joined
from divergence.diagnosis.align.shards.matching import ShardMatch
from divergence.diagnosis.align.shards.unread import OWN_STATISTIC
from divergence.diagnosis.checks.ranks import faults, in_batch, partial_sums
from divergence.diagnosis.checks.ranks.faults import Fault
from divergence.diagnosis.index import listed, result_name
from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.sides.placed import is_of_a_weight
from divergence.terms import PHASE_OF, Slot
from divergence.trace import traits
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
            found = (
                in_batch.other_rows(joined, pair, slot)
                if slot in jumps
                else in_batch.rows_over_the_model(joined, pair, slot)
            )
        else:
            found = in_batch.uneven_loss(match, pair) if slot == first_gradient else None
            found = found or partial_sums.used_at(joined, pair, slot, slot in jumps)
            found = found or (_at_a_jump(joined, pair, slot) if jumps.get(slot) else None)
        if found:
            return found
    return partial_sums.returned(joined, pair)


def _at_a_jump(joined: Joined, pair: Pair, slot: Slot) -> Finding | None:
    match, entry = joined.matches[slot], faults.made(pair, slot)
    if not entry.is_own_work:
        return None
    call, what = pair.sides[1].recording.calls[entry.owner], "the result"
    if finding := _after_another_order(joined, pair, entry):
        return finding
    fault: Fault | None
    if traits.uses_batch_statistics(call) and entry.phase == "forward" and any(joined.shares_rows):
        detail = "each rank normalises by the statistics of its own rows, not those of the whole batch"
        fault = Fault("ranks_statistics", detail, *faults.ranks_of(match))
    else:
        counts = [copy.pieces[0].grid.model_size for copy in match.copies]
        fault = faults.scaled(match, counts, what, "ranks_scaled")
        fault = fault or faults.replicas_apart(match, what, match.difference.distance / thresholds.CLEARLY)
        fault = fault or (
            _from_a_statistic(joined, match) if entry.phase == "backward" and call.parent < 0 else None
        )
    return faults.of_a_tensor(pair, entry, match, fault) if fault else None


def _after_another_order(joined: Joined, pair: Pair, entry: Entry) -> Finding | None:
    """Ranks that share the model may hold a tensor in an order of their own, but the next layer must know."""
    index = joined.originals[1]
    owner = pair.sides[1].recording.calls[entry.owner].key
    for operand in index.operands(owner, entry.phase, entry.slot):
        made = index.recording.first_of(operand)
        if (match := joined.reordered.get(operand.slot)) and not any(joined.shares_rows) and made.owner >= 0:
            detail = f"the ranks hold its elements in another order than {owner.layer or 'the model'} expects"
            call, fault = (
                index.recording.calls[made.owner],
                Fault("ranks_layout", detail, *faults.ranks_of(match)),
            )
            finding = pair.finding(
                call, made.phase, fault.reason, None, **fault._replace(confirmed=False).fields()
            )
            order = pair.sides[1].order(pair.sides[1].calls[owner], entry.phase, None, entry.slot)
            return replace(
                finding, tensor=index.label(made.slot, call.key), difference=match.difference, order=order
            )
    return None


def _from_a_statistic(joined: Joined, match: ShardMatch) -> Fault | None:
    """A loss that is no mean over the rows, such as one that balances experts, has other gradients."""
    own = (
        slot for slot, reason in joined.unread.items() if reason == OWN_STATISTIC and slot.role == "output"
    )
    if not (names := [result_name(slot) for slot in own if is_result(slot) and not slot.is_effect]):
        return None
    detail = f"each rank computes {listed(names)} from its own rows, and the gradients differ from here on"
    return Fault("ranks_statistic", detail, *faults.ranks_of(match), confirmed=False)
