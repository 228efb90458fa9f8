"""The one finding for all that quantisation costs."""

from __future__ import annotations

import math

from divergence.diagnosis.checks.two_models.tensor_pairs import TensorPair
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.sides.base import Pass
from divergence.terms import CallKey
from divergence.trace.result import Excluded, Finding, Ranked
from divergence.trace.schema import ON_QUANTISED_TENSORS


def add_finding(
    ledger: Ledger,
    passes: list[Pass],
    tensor_pairs: list[TensorPair],
    ranked: list[Ranked],
    pair: Pair,
    is_open: bool,
    excluded: Excluded | None,
) -> None:
    """It stands at the first such layer, and lists them with the costliest first."""
    calls = [c for c in passes[1].recording.calls if c.quantisation not in (None, ON_QUANTISED_TENSORS)]
    if not calls or (bits := calls[0].quantisation) is None:
        return
    leader = pair.sides[0]
    if within := [
        tensor_pair
        for tensor_pair in tensor_pairs
        if tensor_pair.is_within_its_bits and tensor_pair.has_own_error
    ]:
        names = dict.fromkeys(tensor_pair.call.layer for tensor_pair in within)
        layers = [each.layer for each in ranked if each.layer in names] or list(names)
        detail = f"side 1 keeps these layers in {bits.format}"
        found = pair.finding(
            within[0].call, "forward", "quantised", side=1, detail=detail, format=bits.scheme
        )
        found.quantised = {call.type: call.quantisation.format for call in calls if call.quantisation}
        found.excluded = excluded
        found.confirmed = all(tensor_pair.limit.rel < math.inf for tensor_pair in within)
        found.layers, found.difference, found.tensor = layers, within[0].error, "its output"
        _add(ledger, found, pair)
        return
    if not is_open or any(
        tensor_pair.other.quantisation and not tensor_pair.is_rounding for tensor_pair in tensor_pairs
    ):
        return
    first = next(
        (leader.calls[call.key] for call in calls if call.key in leader.calls), leader.calls[CallKey("", 0)]
    )
    detail = (
        "side 1 is quantised; its layers could not be put on the same inputs, so a fault could hide in that"
    )
    found = pair.finding(first, "forward", "quantised", side=1, detail=detail, format=bits.scheme)
    found.layers = [call.layer for call in calls if call.key in leader.calls]
    _add(ledger, found, pair)


def without_slight_overflow(findings: list[Finding], pair: Pair, ledger: Ledger) -> list[Finding]:
    """An overflow in int8 products is no fault of its own if it costs less than quantising does anyway."""
    slots = [entry.slot for entry in pair.sides[0].recording.outputs()]
    errors = [(pair.difference(slot), pair.real.difference(slot)) for slot in slots]
    if any(exact and real and real.gap > math.sqrt(2) * exact.gap for exact, real in errors):
        return findings
    if any(found.reason == "int8_overflow" for found in findings):
        ledger.note("Some int8 products overflow on this processor. That costs less than quantising does.")
    return [found for found in findings if found.reason != "int8_overflow"]


def _add(ledger: Ledger, found: Finding, pair: Pair) -> None:
    """Where nothing shows that the bit width explains the error, a gross one must not be allowed with it."""
    outputs = [d for entry in pair.sides[0].recording.outputs() if (d := pair.real.difference(entry.slot))]
    worst = max(outputs, key=lambda difference: difference.rel, default=None)
    if found.difference is None:
        found.difference, found.tensor = worst, "the worst output"
    if not found.confirmed and worst and worst.rel > thresholds.GROSS:
        ledger.skip("the outputs", Gap.MUCH_FOR_QUANTISATION, error=worst.rel)
    ledger.add([found])
