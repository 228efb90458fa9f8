"""The table of layers: each call's built-up error, its own error and its limit."""

from __future__ import annotations

import math

from divergence.diagnosis.ledger import CallPhase, Ledger
from divergence.diagnosis.pair import Pair
from divergence.numerics.limits import Limit
from divergence.terms import CallKey, Phase, RowStatus, Slot
from divergence.trace.result import Finding, Row
from divergence.trace.schema import Call


def rows(pair: Pair, ledger: Ledger, findings: list[Finding]) -> list[Row]:
    """Forward in the order in which calls end, then backward."""
    calls = ledger.selected
    index = pair.sides[1]
    results: dict[CallPhase, list[Slot]] = {
        place: [entry.slot for entry in entries]
        for place, entries in index.made.items()
        if place[1] == "backward"
    }
    for entry in index.recording.role("output"):
        results.setdefault((CallKey(entry.layer, entry.call), "forward"), []).append(entry.slot)
    guilty = {(CallKey(f.layer, f.call), f.phase.replace("setup", "forward")) for f in findings}
    places: list[tuple[Call, Phase]] = [
        (call, "forward") for call in sorted(calls, key=lambda call: (call.stop, -call.start))
    ]
    places += [(call, "backward") for call in reversed(calls) if (call.key, "backward") in ledger.calls]
    table, tainted = [], any(finding.phase == "setup" for finding in findings)
    first_fault = min((f.order for f in findings if f.phase == "forward"), default=math.inf)
    inside_a_piece = {f.phase for f in findings if (f.layer, f.call) not in pair.sides[f.side or 0].calls}
    for call, phase in places:
        measured = (
            pair.difference(slot, ulp=phase == "forward") for slot in results.get((call.key, phase), [])
        )
        widest = max(filter(None, measured), key=lambda d: (d.rel, not d.identical), default=None)
        nominal = Limit.nominal(pair.precision(call.key)).rel
        line = ledger.calls[call.key, phase]
        error, limit = line.error, max(line.limit, nominal)
        status: RowStatus
        tainted |= first_fault < call.stop
        # A forward finding also accounts for what the same call then gets wrong going backward.
        is_piece_at_fault = line.status == "explained" and phase in inside_a_piece
        if (
            (call.key, phase) in guilty
            or is_piece_at_fault
            or ((call.key, "forward") in guilty and (error or 0) > limit)
        ):
            status, tainted = "diverged", True
        elif widest is None or line.status == "unknown":
            status = "unchecked"
        elif widest.identical:
            status, error = "identical", error or 0.0
        else:
            status = "inherited" if tainted and widest.rel > nominal else "rounding"
        built_up, ulp = (widest.rel, widest.ulp) if widest else (None, None)
        table.append(
            Row(pair.named(call.layer), call.call, phase, call.type, status, built_up, error, limit, ulp)
        )
    return table
