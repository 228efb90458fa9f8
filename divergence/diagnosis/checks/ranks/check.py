"""Adds to the ledgers of a joined call the faults of the ranks themselves, and what could not be read."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from divergence.diagnosis.align.shards.calls import SharedCall
from divergence.diagnosis.align.shards.joining import Joined
from divergence.diagnosis.align.shards.level import RoundingLevel
from divergence.diagnosis.align.shards.matching import ShardMatch
from divergence.diagnosis.checks.ranks import faults, in_layers, unread_tensors
from divergence.diagnosis.checks.ranks.faults import Fault
from divergence.diagnosis.checks.ranks.in_gradients import GradientCheck
from divergence.diagnosis.checks.ranks.in_weights import WeightCheck, clipping
from divergence.diagnosis.findings import when
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.numerics.formats import format_of
from divergence.reasons import OF_A_SCRIPT
from divergence.terms import CallKey
from divergence.trace import traits
from divergence.trace.result import Finding


@dataclass
class Share:
    """The ranks that have one share of the batch, or all ranks."""

    joined: Joined
    pair: Pair
    ledger: Ledger


class RankCheck:
    def __init__(self) -> None:
        self._gradients: dict[tuple[str, str], GradientCheck] = defaultdict(GradientCheck)
        self._weights: dict[tuple[str, str], WeightCheck] = defaultdict(WeightCheck)
        self._first_fault: Finding | None = None  # of the ranks. All that comes after it is its effect
        self._has_diverged = False  # by more than lost precision

    def run(self, shares: list[Share], call: SharedCall, level: RoundingLevel) -> None:
        """After the checks of the layers. The first of the shares has the gradients and updates of all."""
        for number, share in enumerate(shares):
            is_covered = call.has_later_gradients or bool(number and call.has_gradients)
            unread_tensors.enter(share.joined, share.pair, share.ledger, level, is_covered)
        found = [] if self._has_diverged else self._faults(shares, call, level)
        serious = [finding for _, finding in found if finding.cause != "precision"]
        self._first_fault = self._first_fault or min(serious, key=when, default=None)
        for share in shares:
            if self._first_fault:
                share.ledger.inherit_from(self._first_fault)
        for share, finding in found:
            share.ledger.add([finding])
            line = CallKey(finding.layer, finding.call), finding.phase
            if line in share.ledger and finding.difference:
                share.ledger.measure(line, finding.difference.rel)
        self._has_diverged |= any(f.cause != "precision" for share in shares for f in share.ledger.findings)

    def _faults(
        self, shares: list[Share], call: SharedCall, level: RoundingLevel
    ) -> list[tuple[Share, Finding]]:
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


def _unexplained_jump(share: Share) -> Finding | None:
    """Two layouts' weights always part a little, which alone excuses a jump between two processes."""
    pair, joined = share.pair, share.joined
    for slot in (slot for slot, is_first_hand in joined.jumps.items() if is_first_hand):
        entry, match = pair.sides[1].entries[slot], joined.matches[slot]
        if not entry.is_own_work or entry.phase != "forward" or not format_of(entry.tensor.dtype):
            continue
        call = pair.sides[1].recording.calls[entry.owner]
        is_open = (call.key, "forward") in share.ledger.lines_with(Gap.JUMP, Gap.SLIGHT_JUMP)
        is_sure = match.difference.gap > thresholds.CARRIED_GAIN * pair.inherited(call.key, "forward", slot)
        if is_open and is_sure and not traits.can_jump(call):
            return faults.of_a_tensor(pair, entry, match, _layout_fault(match))
    return None


def _layout_fault(match: ShardMatch) -> Fault:
    detail = "what it is given agrees and its result does not, as if its code took a shard for the whole"
    return Fault("ranks_layout", detail, *faults.ranks_of(match), confirmed=False)


def with_ranks(joined: Joined, pair: Pair, finding: Finding) -> Finding:
    """Says on which ranks a layer's finding shows.

    Kernels are seldom grossly wrong, and code that was written for whole tensors often is.
    """
    if finding.ranks:
        return finding
    made = pair.sides[1].made.get((CallKey(finding.layer, finding.call), finding.phase), [])
    matches = [joined.matches[entry.slot] for entry in made if entry.slot in joined.jumps]
    is_a_guess = finding.reason == "kernel" and not (finding.confirmed or finding.against_float64)
    if is_a_guess and matches and len((fault := _layout_fault(matches[0])).ranks) > 1:
        finding = replace(finding, reason=fault.reason, **fault.fields())
    if finding.cause == "weights" or (finding.phase == "optimizer" and finding.reason in OF_A_SCRIPT):
        sides = [group.whole.recordings for group in joined.groups]
    else:
        sides = [group.recordings for group in joined.groups]
    return replace(
        finding, ranks=_ranks_apart(finding, joined, pair) or sorted(sides[len(sides[1]) >= len(sides[0])])
    )


def _ranks_apart(finding: Finding, joined: Joined, pair: Pair) -> list[int]:
    """The ranks whose pieces hold the widest difference among the tensors that a finding is about."""
    index, key, matches = pair.sides[1], CallKey(finding.layer, finding.call), joined.matches
    entries = index.made.get((key, "forward" if finding.phase == "setup" else finding.phase), [])
    if finding.cause == "inputs":
        entries = index.recording.role("batch", "target")
    own = [matches[entry.slot] for entry in entries if entry.slot in matches]
    if finding.cause == "weights" or finding.phase == "optimizer" or not own:
        return []
    match = max(own, key=lambda match: match.difference.gap)
    side = int(len(match.readings[1].ranks) >= len(match.readings[0].ranks))
    return match.ranks_apart(side)
