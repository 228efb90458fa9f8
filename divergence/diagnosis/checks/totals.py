"""Autograd's own additions, which belong to no layer's code."""

from __future__ import annotations

import math

from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import Limit
from divergence.terms import TOTALS
from divergence.trace.result import Finding
from divergence.trace.schema import Entry, is_result


def _with_unseen_parts(pair: Pair, lead: int) -> set[int | None]:
    """The points whose totals have a part that was not recorded or not measured."""
    leader, recording = pair.sides[lead], pair.sides[1 - lead].recording
    used_inside = {e.point for e in leader.recording.role("whole_grad")}
    found = {
        e.point for e in recording.role("whole_grad", "output") if e.role != "output" or is_result(e.slot)
    }
    found |= {
        e.point
        for e in recording.role(*TOTALS)
        if (led := leader.entries.get(e.slot)) and led.point in used_inside
    }
    return found | {
        e.point for e in recording.role("grad") if e.own_error is None or e.own_error.rel == math.inf
    }


def wrong_totals(pair: Pair, lead: int, own_loss: bool) -> list[Finding]:
    """The totals that differ by more than their parts do. A loss may add to a parameter's unseen."""
    leader, guided = pair.sides[lead], pair.sides[1 - lead]
    recording, partial = guided.recording, _with_unseen_parts(pair, lead)
    parts: dict[int | None, list[Entry]] = {}
    for entry in recording.role("grad"):
        parts.setdefault(entry.point, []).append(entry)
    found = []
    for total in recording.role(*TOTALS):
        error, terms = total.own_error, parts.get(total.point, [])
        if not error or not terms or total.point in partial or (own_loss and total.role == "param_grad"):
            continue
        differences = [term.own_error for term in terms if term.own_error]
        dtypes = [side.entries[e.slot].tensor.dtype for side in pair.sides for e in (total, *terms)]
        dtypes += [pair.precision(recording.calls[term.owner].key) or "float64" for term in terms]
        rounding = Limit.nominal(coarsest(dtypes)).rel
        if error.rel <= thresholds.CLEARLY * max(rounding, *(d.rel for d in differences)):
            continue
        norms = sum(pair.sketch(leader.entries[term.slot].tensor).norm for term in terms)
        if error.nonfinite or error.distance > 2 * sum(d.distance for d in differences) + rounding * norms:
            call = guided.calls.get(total.slot.call_key, recording.calls[0])
            finding = pair.finding(call, "backward", "overflow" if error.nonfinite else "kernel", total.slot)
            finding.detail = (
                "its parts agree but their total does not: that is autograd's sum, or a hook on the tensor"
            )
            finding.difference, finding.order = error, -call.stop
            found.append(finding)
    return found
