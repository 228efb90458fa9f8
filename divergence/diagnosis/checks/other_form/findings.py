"""Which findings by name stand when a model has two forms, and the findings that pairs by value give."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from itertools import takewhile

from divergence.diagnosis.checks import one_sided
from divergence.diagnosis.checks.setup_findings import SetUp
from divergence.diagnosis.checks.two_models.tensor_pairs import TensorPair
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import CallPhase, Ledger
from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.numerics.limits import Limit, output_limit
from divergence.terms import CallKey, Slot
from divergence.trace.result import Finding
from divergence.trace.schema import Call, state_name


def _outputs_gap(pair: Pair) -> float:
    answers = (pair.difference(e.slot) for e in pair.sides[1].recording.outputs() if not e.slot.is_carried)
    return max((difference.gap for difference in answers if difference), default=0.0)


def outputs_agree(pair: Pair) -> bool:
    return _outputs_gap(pair) <= output_limit(pair.coarsest_precision)


def stands_in_any_form(pair: Pair, found: Finding) -> bool:
    """Whether its evidence does not rest on two tensors of one name being meant as one."""
    difference = found.difference
    if found.cause == "weights":
        return difference is not None and not (difference.mismatched or found.unsaved)
    if found.reason == "seed":  # one form may draw numbers that it does not use
        return not outputs_agree(pair)
    if found.cause not in ("code", "kernel", "amplified", "tie") or (found.op and found.op.error):
        return True
    calls = [side.calls.get(CallKey(found.layer, found.call)) for side in pair.sides]
    if found.phase == "setup":
        return all(call and call.builtin and call.type == found.type for call in calls)
    # Another form moves a tensor far, if at all.
    return difference is not None and difference.gap <= output_limit("float32")


def _is_wrong_backward(pair: Pair, by_name: Ledger, found: Finding) -> bool:
    """Only if its forward pass is right, and the weights' gradients show it."""
    forward: CallPhase = CallKey(found.layer, found.call), "forward"
    if found.phase != "backward" or forward not in by_name or by_name.status(forward) != "agreed":
        return False
    return pair.pooled("param_grad") > output_limit(pair.coarsest_precision)


def _first_that_persists(pair: Pair, by_name: Ledger, faults: Collection[CallKey]) -> Finding | None:
    """Two traces pair by value only loosely. Names are closer, for an error that reaches the outputs.

    It must be in a call's first output, and be either moderate or inside a call where the values part.
    """
    if _outputs_gap(pair) <= Limit.nominal(pair.coarsest_precision).rel:
        return None
    for found in (each for each in by_name.findings if each.phase == "forward"):
        outputs = (b for _, b in pair.matched("output") if b.slot.call_key == (found.layer, found.call))
        if (first := next(outputs, None)) is None or (difference := pair.difference(first.slot)) is None:
            continue
        if difference.mismatched or difference.gap <= Limit.nominal(first.tensor.dtype).rel:
            continue
        is_inside = any(found.layer.startswith(f"{key.layer}.") for key in faults)
        if difference.gap <= thresholds.GROSS or is_inside:
            return found
    return None


def reviewed(
    pair: Pair, by_name: Ledger, tensor_pairs: list[TensorPair], lead: int, is_guided: bool
) -> list[Finding]:
    found = [each for each in by_name.findings if stands_in_any_form(pair, each)]
    faults = {
        tensor_pair.call.key: tensor_pair
        for tensor_pair in reversed(tensor_pairs)
        if tensor_pair.is_fault and not tensor_pair.is_drawn
    }
    is_unexplained = not is_guided and not any(each.phase == "setup" for each in found)
    if is_unexplained and (persisting := _first_that_persists(pair, by_name, faults.keys())):
        return found if persisting in found else [*found, persisting]
    if not faults:
        one_sided.cut_gradients(
            pair, cut_off := SetUp()
        )  # by name, that is left out beside any other finding
        new_ones = [each for each in cut_off.findings if each not in by_name.findings]
        backward = [each for each in by_name.findings + new_ones if each not in found]
        return found + [each for each in backward if _is_wrong_backward(pair, by_name, each)]
    # State that no checkpoint holds may be in another form too, unless the layer that reads it has parted.
    sound = {tensor_pair.call.layer for tensor_pair in tensor_pairs if tensor_pair.is_rounding}
    unsaved = (each for each in by_name.findings if each.unsaved and each.layer not in sound)
    found += [each for each in unsaved if each.difference and not each.difference.mismatched]
    known = {each.layer for each in found if each.phase != "backward" and each.reason != "tf32"}
    if known and not is_guided:  # all that follows a fault differs there
        return found
    new = (tensor_pair for tensor_pair in faults.values() if tensor_pair.call.layer not in known)
    return found + [_finding(pair, by_name, tensor_pair, lead, is_guided) for tensor_pair in new]


def _finding(pair: Pair, by_name: Ledger, tensor_pair: TensorPair, lead: int, is_guided: bool) -> Finding:
    """If names led to the same call, they say more about why."""
    call: Call = tensor_pair.other if tensor_pair.is_extra else tensor_pair.call
    named = [f for f in by_name.findings if (f.layer, f.call) == call.key and f.phase != "backward"]
    if named and not tensor_pair.before:
        return named[0]
    slot = None if tensor_pair.is_extra else pair.sides[lead].recording.entries[tensor_pair.place].slot
    detail = "the sides have other forms, and their values part here"
    if tensor_pair.before:
        detail += f" or before, in {listed(tensor_pair.before)}, whose outputs have no counterpart"
    found = pair.finding(
        call, "forward", "code", slot, detail=detail, limit=tensor_pair.limit, order=tensor_pair.place
    )
    return replace(
        found,
        difference=tensor_pair.error.reversed() if lead else tensor_pair.error,
        stretch=list(dict.fromkeys(tensor_pair.before)),
        confirmed=is_guided and not tensor_pair.before,
    )


def where_gradients_part(pair: Pair, ledger: Ledger) -> Finding | None:
    """Once the results are in the ledger: behind the last weights whose gradients still agree, going back."""
    far = set(ledger.lines_with(Gap.BEYOND_CONTROL, Gap.NO_CONTROL, Gap.MULTIPLE))
    wrong = {state_name(s.layer, s.path): s for s in far if isinstance(s, Slot) and s.role == "param_grad"}
    readers = Counter(name for call in pair.shared for name in call.uses)  # a shared weight has no one place
    calls = sorted(pair.shared, key=lambda call: call.stop)
    places = [
        n for n, call in enumerate(calls) if any(readers[name] == 1 for name in wrong.keys() & call.uses)
    ]
    if not places or not outputs_agree(pair):
        return None
    call, later = calls[places[-1]], calls[places[-1] + 1 :]
    slot = wrong[next(name for name in call.uses if name in wrong)]
    between = [each.layer for each in takewhile(lambda each: not each.uses, later)]
    detail = "the forward passes agree, and going back, its weights are the first whose gradients differ"
    detail += f"; the fault may lie behind it, as in {listed(between)}" if between else ""
    found = pair.finding(call, "backward", "code", slot, detail=detail, difference=pair.difference(slot))
    return replace(found, stretch=between)
