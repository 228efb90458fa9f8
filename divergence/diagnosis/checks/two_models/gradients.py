"""The backward passes of two models whose forward passes agree. Both ran free."""

from __future__ import annotations

from collections import Counter

from divergence.diagnosis.align.by_value import Match, first_holder
from divergence.diagnosis.index import Index, listed
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.diagnosis.verdict import Summary
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import Limit, control_margin, output_limit
from divergence.trace.schema import Entry, Store, Unchecked, state_name

_BACKWARD = "the backward pass"


def _total(index: Index, entry: Entry) -> Entry | None:
    return index.entries.get(entry.slot.with_role("input_grad" if entry.role == "input" else "output_grad"))


def _same_weights(a: Index, b: Index) -> list[tuple[Entry, Entry]]:
    """The gradients of parameters that have the same name and values, or values that no other has."""

    def trained(index: Index) -> list[tuple[Entry, str]]:
        by_point = {entry.point: entry for entry in reversed(index.recording.role("param_grad"))}
        held = ((entry, index.entries.get(entry.slot.with_role("state"))) for entry in by_point.values())
        return [(entry, f"{state.tensor.shape} {state.tensor.checksum}") for entry, state in held if state]

    mine, theirs = trained(a), trained(b)
    counts = Counter(values for _, values in mine + theirs)
    by_name, by_values = {(e.slot, v): e for e, v in theirs}, {v: e for e, v in theirs if counts[v] == 2}
    found = ((entry, by_name.get((entry.slot, values)) or by_values.get(values)) for entry, values in mine)
    return [(entry, other) for entry, other in found if other]


def _cut_off(a: Index, b: Index, pair: Pair) -> tuple[int, Entry] | None:
    """A gradient that only one side has, of an input or of a weight that both sides train."""
    for side, (mine, theirs) in enumerate(((a, b), (b, a))):
        reached = {(e.layer, e.path) for e in theirs.recording.role("param_grad")}
        states = [e for e in theirs.recording.role("state") if e.requires_grad]
        without = {e.tensor.checksum for e in states} - {
            e.tensor.checksum for e in states if (e.layer, e.path) in reached
        }
        given = [e for e in theirs.recording.role("input") if e.owner < 0 and e.point is not None]
        without |= {entry.tensor.checksum for entry in given if not _total(theirs, entry)}
        for entry in mine.recording.role("param_grad", "input_grad"):
            values = mine.entries.get(
                entry.slot.with_role("state" if entry.role == "param_grad" else "input")
            )
            is_end = values and (entry.role == "param_grad" or values.owner < 0)
            if values and is_end and values.tensor.checksum in without and pair.sketch(entry.tensor).norm:
                return side, entry
    return None


def _same_upstream(pair: Pair) -> bool:
    """Whether both backward passes began at the outputs, with the same gradients but for a cast."""
    mine, theirs = (
        side.recording.role("upstream") or [e for e in side.recording.role("output_grad") if not e.layer]
        for side in pair.sides
    )

    def is_alike(a: Entry, b: Entry) -> bool:
        difference = pair.between(a.tensor, b.tensor)
        rounding = Limit.nominal(coarsest([a.tensor.dtype, b.tensor.dtype]))
        is_same_place = a.path == b.path or not (a.slot.is_effect or b.slot.is_effect)
        return is_same_place and difference is not None and difference.gap <= 2 * rounding.rel

    return 0 < len(mine) == len(theirs) and all(any(is_alike(a, b) for b in theirs) for a in mine)


def judge(a: Index, b: Index, match: Match, store: Store, ledger: Ledger, summary: Summary) -> None:
    pair, leader = Pair(a.recording, b.recording, store), a.recording
    if not _same_upstream(pair):
        reason = "the models' outputs did not get the same gradients; pass --no-backward"
        ledger.gaps.append(Unchecked(_BACKWARD, reason, essential=True))
        return
    if cut := _cut_off(a, b, pair):
        side, entry = cut
        call = a.calls.get(entry.slot.call_key, leader.calls[0]) if side == 0 else leader.calls[0]
        what = state_name(entry.layer, entry.path) if entry.role == "param_grad" else f"input {entry.path}"
        detail = f"only side {side} sends a gradient back to {what}, as if the other detached what follows"
        ledger.add([pair.finding(call, "backward", "code", detail=detail, confirmed=True)])
        return
    # A tensor on the way may have other users in the other model, so only these must have the same gradient.
    ends = _same_weights(a, b)
    between: list[tuple[Entry, Entry]] = []
    for place, entry in match.pairs():
        mine, theirs = _total(a, leader.entries[place]), _total(b, entry)
        if mine and theirs and mine.tensor.shape == theirs.tensor.shape:
            (ends if leader.entries[place].owner < 0 else between).append((mine, theirs))
    ends = ends or between[:1]
    if not ends:
        ledger.gaps.append(
            Unchecked(_BACKWARD, "the models share no gradient; pass --no-backward", essential=True)
        )
        return

    dtype = coarsest(info.noise_dtype for info in summary.result.header.sides)

    def limit(mine: Entry, theirs: Entry) -> Limit:
        """As in the last guard: half of the digits, or what either side's control explains."""
        found = Limit(output_limit(coarsest([dtype, mine.tensor.dtype, theirs.tensor.dtype])))
        for side, entry in ((a, mine), (b, theirs)):
            if control := side.recording.entries[
                first_holder(side.recording, side.places[entry.slot])
            ].control:
                found |= control * control_margin(entry.tensor.size)
        return found

    def differs(mine: Entry, theirs: Entry) -> bool:
        difference = pair.between(mine.tensor, theirs.tensor)
        return difference is None or difference.gap > limit(mine, theirs).rel * (1 + difference.estimated)

    summary.differs |= any(mine.tensor.checksum != theirs.tensor.checksum for mine, theirs in ends)
    compared = {mine.point for mine, _ in ends}
    if lone := [state_name(e.layer, e.path) for e in leader.role("param_grad") if e.point not in compared]:
        ledger.gaps.append(
            Unchecked(f"the gradients of {listed(lone)}", "the other model trains no equal weights")
        )
    if not (wrong := [both for both in ends if differs(*both)]):
        return
    # The fault lies behind the last gradient that still agrees.
    first_wrong = min(a.places[mine.slot] for mine, _ in wrong)
    earlier = [both for both in between if a.places[both[0].slot] < first_wrong]
    agreed = max((a.places[both[0].slot] for both in earlier if not differs(*both)), default=-1)
    after = [both for both in earlier + wrong if a.places[both[0].slot] > agreed]
    mine, theirs = min(after, key=lambda both: a.places[both[0].slot])
    makers = [entry for entry in leader.role("grad") if entry.point == mine.point]
    call = leader.calls[makers[0].owner if makers else 0]
    finding = Pair(leader, leader, store).finding(
        call, "backward", "code", makers[0].slot if makers else None
    )
    finding.difference, finding.limit = (
        pair.between(mine.tensor, theirs.tensor, ulp=True),
        limit(mine, theirs),
    )
    finding.detail = (
        "the forward passes agree, but the gradients part here, as if one model detached or scaled them"
    )
    ledger.add([finding])
