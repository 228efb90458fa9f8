"""The user's own requirement, which takes the place of the limits for outputs and gradients."""

from __future__ import annotations

from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair, same
from divergence.terms import Slot


def hold_to_tolerance(pair: Pair, ledger: Ledger, slots: list[Slot]) -> list[Slot]:
    """Settle those of the results that it covers, and give the others."""
    tolerance, real = pair.tolerance, pair.real
    assert tolerance is not None
    for a, b in real.matched("input", "output", "inference_output", "grad", "param_grad"):
        difference = real.difference(b.slot)
        if (tolerance.exact and not same(a.tensor, b.tensor)) or (difference and difference.violates):
            call = real.sides[1].recording.calls[max(b.owner, 0)]
            finding = real.finding(call, b.phase, "tolerance", b.slot, confirmed=True)
            finding.detail = f"the error that has built up by here breaks {tolerance}"
            finding.difference = real.difference(b.slot, ulp=True)
            ledger.add([finding])
            return slots
    others = []
    for slot in slots:
        difference = real.difference(slot)
        if difference is None or slot.role in ("state", "update"):
            others.append(slot)
        elif difference.estimated:
            ledger.unknown(slot, Gap.LIGHT_TOLERANCE, tolerance=tolerance)
        elif difference.violates:  # a sum of gradients, though none of its terms does
            others.append(slot)
        else:
            ledger.agree(slot, 0.0, 0.0)  # no element breaks it
    return others
