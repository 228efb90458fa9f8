"""Enters in the ledger what could not be read, and whether that stands in the way of agreement."""

from __future__ import annotations

import math

from divergence.diagnosis.align.shards import unread
from divergence.diagnosis.align.shards.joining import Joined
from divergence.diagnosis.align.shards.level import RoundingLevel
from divergence.diagnosis.checks.coverage import OUTPUTS
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed, result_name
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.numerics.limits import Limit
from divergence.terms import LAYER_PHASES, CallKey, Slot
from divergence.trace.schema import is_result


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
                found.setdefault(index.recording.calls[call.parent].key, Gap.CALLS_OF_SOME_RANKS.value)
    return found


def enter(
    joined: Joined, pair: Pair, ledger: Ledger, level: RoundingLevel, has_later_gradients: bool
) -> None:
    """With `has_later_gradients`, another call or share of this step has the reduced gradients."""
    gaps = calls_with_gaps(joined)
    _leave_calls(joined, pair, ledger, level, gaps)
    is_vouched_for = _gradients_vouch(joined, pair, level, has_later_gradients)
    outputs = pair.sides[1].recording.outputs()
    for slot, reason in joined.unread.items():
        if is_result(slot) or slot.role in ("batch", "target"):
            is_essential = slot.role in ("state", "param_grad") or not (
                is_vouched_for or _is_aside(slot, reason, pair)
            )
            ledger.skip(_name(slot), Gap.UNREAD if is_essential else Gap.UNREAD_BUT_COVERED, why=reason)
    if dropped := sorted({key.layer for key in joined.dropped_calls}):
        ledger.skip(listed(dropped), Gap.CALLS_OF_SOME_RANKS)
    differences = (pair.difference(entry.slot) for entry in outputs)
    if gaps and not ledger.findings and any(d and d.gap > level.limit_behind_gaps for d in differences):
        ledger.skip(OUTPUTS, Gap.BEHIND_UNREAD)
    elif gaps and not outputs:
        ledger.skip(OUTPUTS, Gap.ONLY_BY_GRADIENTS if is_vouched_for else Gap.NO_OUTPUT_READ)


def _is_aside(slot: Slot, reason: str, pair: Pair) -> bool:
    """Updates and written state show in the next step. A statistic may come beside the real outputs."""
    recording = pair.sides[1].recording
    is_statistic = reason == unread.OWN_STATISTIC and bool(recording.outputs()) and not recording.backward
    return slot.role == "update" or slot.is_effect or is_statistic


def _gradients_vouch(joined: Joined, pair: Pair, level: RoundingLevel, has_later_gradients: bool) -> bool:
    """The weights' gradients depend on all that a call does."""
    if not all(index.recording.backward for index in joined.originals):
        return False
    if not any(pair.matched("param_grad")):
        return has_later_gradients
    return pair.pooled("param_grad") <= level.limit_behind_gaps


def _leave_calls(
    joined: Joined, pair: Pair, ledger: Ledger, level: RoundingLevel, gaps: dict[CallKey, str]
) -> None:
    """A call that lacks only operands can still agree, if all its results are within rounding."""
    for key, phase in ledger.calls:
        if key in gaps:
            made = [entry.slot for index in joined.originals for entry in index.made.get((key, phase), [])]
            inherited = min(level.gap, pair.inherited(key, phase))
            limit = 2 * Limit.nominal(pair.precision(key)).rel + thresholds.CLEARLY * inherited
            error = max((d.gap if (d := pair.difference(slot)) else math.inf for slot in made), default=0.0)
            if error <= limit:
                ledger.agree((key, phase), error, limit)
            else:
                ledger.unknown((key, phase), Gap.UNREAD_BUT_COVERED, why=gaps[key])


def _name(slot: Slot) -> str:
    if slot.role in ("batch", "target"):
        return f"input {slot.path}" if slot.role == "batch" else "the targets"
    return result_name(slot)
