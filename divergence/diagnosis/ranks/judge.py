"""Revises the ledgers of a joined call: names the ranks, their own faults, and what could not be read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from divergence.diagnosis.index import listed, result_name
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.diagnosis.ranks import in_layers, in_weights
from divergence.diagnosis.ranks.group import ByRank
from divergence.diagnosis.ranks.joining import Joined
from divergence.diagnosis.ranks.level import Level
from divergence.diagnosis.verdict import when
from divergence.numerics.limits import Limit
from divergence.terms import LAYER_PHASES, CallKey, Slot
from divergence.trace.result import Finding
from divergence.trace.schema import Unchecked, is_result

_ON_SOME_RANKS = "only some ranks made these calls"


@dataclass
class Share:
    """The ranks that have one share of the batch, or all ranks."""

    joined: Joined
    pair: Pair
    ledger: Ledger


def calls_with_gaps(joined: Joined) -> dict[CallKey, str]:
    """The calls that made or were given something that is left out, with the reason."""
    found: dict[CallKey, str] = {}
    for index in joined.originals if joined.unread or joined.dropped_calls else ():
        for call in index.recording.calls:
            made = [entry for phase in LAYER_PHASES for entry in index.made.get((call.key, phase), [])]
            for entry in [*made, *index.operands(call.key, "backward"), *index.state_of(call)]:
                if entry.slot in joined.unread:
                    found.setdefault(call.key, joined.unread[entry.slot])
            if call.key in joined.dropped_calls and call.parent >= 0:
                found.setdefault(index.recording.calls[call.parent].key, _ON_SOME_RANKS)
    return found


class RankJudge:
    def __init__(self) -> None:
        self._weights: dict[tuple[str, str], in_weights.WeightJudge] = defaultdict(in_weights.WeightJudge)
        self._first_fault: Finding | None = None  # of the ranks. All that comes after it is its effect
        self._has_findings = self._has_diverged = False  # the latter leaves out lost precision

    def revise(self, shares: list[Share], sides: Sequence[ByRank], level: Level) -> None:
        """The first of the shares has the gradients and updates of all."""
        for number, share in enumerate(shares):
            _leave_unread(share, level)
            own = share.ledger.findings
            share.ledger.findings = [f for f in own if not (number and f.cause == "weights")]
            for finding in share.ledger.findings:
                finding.ranks = _ranks_of(finding, share)
        found = [] if self._has_diverged else self._faults(shares, sides, level)
        serious = [finding for _, finding in found if finding.cause != "precision"]
        self._first_fault = self._first_fault or min(serious, key=when, default=None)
        for share in shares if self._first_fault else ():
            _explain_after(share, self._first_fault)
        for share, finding in found:
            share.ledger.add([finding])
            line = share.ledger.calls.get((CallKey(finding.layer, finding.call), finding.phase))
            if line and finding.difference:
                line.note(finding.difference.rel)
        findings = [finding for share in shares for finding in share.ledger.findings]
        self._has_diverged |= any(finding.cause != "precision" for finding in findings)
        self._has_findings |= any(
            finding.setting != "tf32" for finding in findings
        )  # a control imitates that
        for share in shares:
            share.ledger.is_explained = self._has_findings

    def _faults(
        self, shares: list[Share], sides: Sequence[ByRank], level: Level
    ) -> list[tuple[Share, Finding]]:
        """The first kind that shows, in the order in which a step goes."""
        first = shares[0]
        joined, pair = first.joined, first.pair
        weights = self._weights[pair.model, pair.sides[1].recording.prefix]
        if found := list(weights.drifted(joined, pair, "state")):
            return [(first, finding) for finding in found]
        others = [f for share in shares for f in share.ledger.findings if f.cause != "precision"]
        for share in shares:
            finding = in_layers.first_fault(share.joined, share.pair)
            if finding and not any(_accounts_for(other, finding) for other in others):
                return [(share, finding)]
        if any(other.phase != "optimizer" for other in others):
            return []
        is_all_read = not any(share.joined.unread or share.joined.dropped_calls for share in shares)
        found = list(weights.gradients(joined, pair, level, is_all_read))
        if all(finding.cause == "precision" for finding in found):
            clipped = in_weights.clipping(sides, pair, level)
            found += [clipped] if clipped else weights.drifted(joined, pair, "update")
        return [(first, finding) for finding in found]


def _accounts_for(other: Finding, fault: Finding) -> bool:
    """Whether something went wrong before, so that what looks like the ranks' fault may be its effect."""
    is_same_place = (other.layer, other.call, other.phase) == (fault.layer, fault.call, fault.phase)
    return other.phase != "optimizer" and not is_same_place and when(other) < when(fault)


def _explain_after(share: Share, fault: Finding | None) -> None:
    """Drop the findings from this fault on, and whatever was left open because of it."""
    assert fault is not None
    ledger, place = share.ledger, (fault.step, fault.part, fault.layer, fault.call, fault.phase)
    ledger.findings = [
        f
        for f in ledger.findings
        if when(f) < when(fault) and (f.step, f.part, f.layer, f.call, f.phase) != place
    ]
    kept = {(CallKey(f.layer, f.call), f.phase.replace("setup", "forward")) for f in ledger.findings}
    for key, line in ledger.calls.items():
        if line.status in ("diverged", "unknown") and key not in kept:
            line.status = "explained"
    ledger.explain_results()


def _leave_unread(share: Share, level: Level) -> None:
    """A call that lacks only operands can still agree, if all its results are within rounding."""
    joined, pair, ledger = share.joined, share.pair, share.ledger
    gaps = calls_with_gaps(joined)
    ledger.findings = [f for f in ledger.findings if not _may_come_from_a_gap(f, gaps)]
    for (key, phase), line in ledger.calls.items():
        if key in gaps and line.status != "diverged":
            made = [entry.slot for index in joined.originals for entry in index.made.get((key, phase), [])]
            limit = 2 * Limit.nominal(pair.precision(key)).rel + 4 * min(
                level.gap, pair.inherited(key, phase)
            )
            differences = [pair.difference(slot) for slot in made]
            if all(difference and difference.gap <= limit for difference in differences):
                line.agree()
            else:
                line.leave(gaps[key], essential=False)
    groups: dict[str, list[Slot]] = {}
    for slot, reason in joined.unread.items():
        if is_result(slot) or slot.role in ("batch", "target"):
            groups.setdefault(reason, []).append(slot)
    for reason, slots in groups.items():
        is_essential = any(slot.role != "update" and not slot.is_effect for slot in slots)
        ledger.gaps.append(Unchecked(listed([_name(slot) for slot in slots]), reason, is_essential))
    if dropped := sorted({key.layer for key in joined.dropped_calls}):
        ledger.gaps.append(Unchecked(listed(dropped), _ON_SOME_RANKS))
    outputs = (pair.difference(entry.slot) for entry in pair.sides[1].recording.outputs())
    if gaps and not ledger.findings and any(d and d.gap > level.limit_before_jumps for d in outputs):
        reason = "they differ, and the error may come from a layer that could not be read"
        ledger.gaps.append(Unchecked("the model's outputs", reason, essential=True))


def _may_come_from_a_gap(finding: Finding, gaps: dict[CallKey, str]) -> bool:
    """A side's own float64 check needs nothing from the other side."""
    is_compared = finding.cause in ("code", "inputs") and not finding.against_float64
    return (
        is_compared
        and finding.phase != "optimizer"
        and CallKey(finding.layer, finding.call) in gaps
        and not finding.confirmed
    )


def _name(slot: Slot) -> str:
    if slot.role in ("batch", "target"):
        return f"input {slot.path}" if slot.role == "batch" else "the targets"
    return result_name(slot)


def _ranks_of(finding: Finding, share: Share) -> list[int]:
    """The ranks whose pieces hold the widest difference among the tensors that a finding is about."""
    index, key, matches = share.pair.sides[1], CallKey(finding.layer, finding.call), share.joined.matches
    entries = index.made.get((key, "forward" if finding.phase == "setup" else finding.phase), [])
    if finding.cause == "inputs":
        entries = index.recording.role("batch", "target")
    own = [matches[entry.slot] for entry in entries if entry.slot in matches]
    if finding.cause == "weights" or finding.phase == "optimizer" or not own:
        return []
    match = max(own, key=lambda match: match.difference.gap)
    side = int(len(match.readings[1].ranks) >= len(match.readings[0].ranks))
    if match.difference.mismatched:
        return match.readings[side].ranks
    return sorted(match.copies[side].ranks_apart_from(match.copies[1 - side]))
