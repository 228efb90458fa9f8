"""Revises the ledgers of a joined call: names the ranks, their own faults, and what could not be read."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from divergence.diagnosis.align.shards.calls import SharedCall
from divergence.diagnosis.align.shards.joining import Joined
from divergence.diagnosis.align.shards.level import Level
from divergence.diagnosis.align.shards.matching import Match
from divergence.diagnosis.checks.growth import JUMPS
from divergence.diagnosis.checks.ranks import faults, in_layers, unread_tensors
from divergence.diagnosis.checks.ranks.faults import Fault
from divergence.diagnosis.checks.ranks.in_gradients import GradientJudge
from divergence.diagnosis.checks.ranks.in_weights import WeightJudge, clipping
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.diagnosis.verdict import when
from divergence.numerics.formats import format_of
from divergence.terms import CallKey
from divergence.trace.result import Finding
from divergence.trace.schema import is_jump

_SURE_GAIN = 1000


@dataclass
class Share:
    """The ranks that have one share of the batch, or all ranks."""

    joined: Joined
    pair: Pair
    ledger: Ledger


class RankJudge:
    def __init__(self) -> None:
        self._gradients: dict[tuple[str, str], GradientJudge] = defaultdict(GradientJudge)
        self._weights: dict[tuple[str, str], WeightJudge] = defaultdict(WeightJudge)
        self._first_fault: Finding | None = None  # of the ranks. All that comes after it is its effect
        self._has_findings = self._has_diverged = False  # the latter leaves out lost precision

    def revise(self, shares: list[Share], call: SharedCall, level: Level) -> None:
        """The first of the shares has the gradients and updates of all."""
        for number, share in enumerate(shares):
            ledger, is_covered = share.ledger, call.has_later_gradients or bool(number and call.has_gradients)
            unread_tensors.enter(share.joined, share.pair, ledger, level, is_covered)
            ledger.gaps = [gap for gap in ledger.gaps if not (gap.essential and self._has_diverged)]
            own = (finding for finding in ledger.findings if not (number and finding.cause == "weights"))
            ledger.findings = [_as_the_layouts_fault(finding, share) for finding in own]
            for finding in ledger.findings:
                finding.ranks = _ranks_of(finding, share)
        found = [] if self._has_diverged else self._faults(shares, call, level)
        serious = [finding for _, finding in found if finding.cause != "precision"]
        self._first_fault = self._first_fault or min(serious, key=when, default=None)
        for share in shares:
            if self._first_fault:
                _explain_after(share.ledger, self._first_fault)
        for share, finding in found:
            share.ledger.add([finding])
            line = share.ledger.calls.get((CallKey(finding.layer, finding.call), finding.phase))
            if line and finding.difference:
                line.note(finding.difference.rel)
        findings = [finding for share in shares for finding in share.ledger.findings]
        self._has_diverged |= any(finding.cause != "precision" for finding in findings)
        self._has_findings |= any(f.setting != "tf32" for f in findings)  # a control imitates that
        for share in shares:
            share.ledger.is_explained = self._has_findings
            if self._has_diverged:  # then it is no mystery why the outputs differ
                share.ledger.gaps = [
                    gap for gap in share.ledger.gaps if gap.reason != unread_tensors.BEHIND_A_GAP
                ]

    def _faults(self, shares: list[Share], call: SharedCall, level: Level) -> list[tuple[Share, Finding]]:
        """The first kind that shows, in the order in which a step goes."""
        first = shares[0]
        joined, pair = first.joined, first.pair
        model = pair.model, pair.sides[1].recording.prefix
        weights = self._weights[model]
        if found := list(weights.state(joined, pair)):
            return [(first, finding) for finding in found]
        others = [f for share in shares for f in share.ledger.findings if f.cause != "precision"]
        for share in shares:
            finding = in_layers.first_fault(share.joined, share.pair) or _unexplained_jump(share)
            if finding and not any(_accounts_for(other, finding) for other in others):
                return [(share, finding)]
        if any(other.phase != "optimizer" for other in others):
            return []
        for share in shares:
            self._gradients[model].note(share.joined, share.pair)
        found = list(self._gradients[model].run(joined, pair, level))
        weights.note(joined, level)
        if all(finding.cause == "precision" for finding in found):
            clipped = clipping(call.sides, pair, level)
            found += [clipped] if clipped else weights.updates(joined, pair, level)
        return [(first, finding) for finding in found]


def _accounts_for(other: Finding, fault: Finding) -> bool:
    """Whether something went wrong before, so that what looks like the ranks' fault may be its effect."""
    is_same_place = (other.layer, other.call, other.phase) == (fault.layer, fault.call, fault.phase)
    return other.phase != "optimizer" and not is_same_place and when(other) < when(fault)


def _explain_after(ledger: Ledger, fault: Finding) -> None:
    """Drop the findings from this fault on, and whatever was left open because of it."""
    place = fault.step, fault.part, fault.layer, fault.call, fault.phase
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


def _unexplained_jump(share: Share) -> Finding | None:
    """Two layouts' weights always part a little, which alone excuses a jump between two processes."""
    pair, joined = share.pair, share.joined
    for slot in (slot for slot, is_first_hand in joined.jumps.items() if is_first_hand):
        entry, match = pair.sides[1].entries[slot], joined.matches[slot]
        if not entry.is_own_work or entry.phase != "forward" or not format_of(entry.tensor.dtype):
            continue
        call = pair.sides[1].recording.calls[entry.owner]
        line = share.ledger.calls.get((call.key, "forward"))
        is_open = line and line.status == "unknown" and line.reason == JUMPS
        is_sure = match.difference.gap > _SURE_GAIN * pair.inherited(call.key, "forward", slot)
        if is_open and is_sure and not any(map(is_jump, call.ops)):
            return faults.of_a_tensor(pair, entry, match, _layout_fault(match))
    return None


def _layout_fault(match: Match) -> Fault:
    detail = "what it is given agrees and its result does not, as if its code took a shard for the whole"
    return Fault("layout", detail, *faults.ranks_of(match), confirmed=False)


def _as_the_layouts_fault(finding: Finding, share: Share) -> Finding:
    """Kernels are seldom grossly wrong, and code that was written for whole tensors often is."""
    made = share.pair.sides[1].made.get((CallKey(finding.layer, finding.call), finding.phase), [])
    matches = [share.joined.matches[entry.slot] for entry in made if entry.slot in share.joined.jumps]
    if finding.cause != "kernel" or finding.confirmed or finding.against_float64 or not matches:
        return finding
    fault = _layout_fault(matches[0])
    return replace(finding, cause="code", **fault.fields()) if len(fault.ranks) > 1 else finding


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
    return match.ranks_apart(side)
