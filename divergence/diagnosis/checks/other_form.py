"""One model in two forms, as in two versions of its library, or with independent calls in another order.

There, tensors of one name need not be meant as one, so a difference between them proves nothing. Where names
lead to a doubt, the aligner of two models decides by the values.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import takewhile

from divergence.diagnosis.align.by_value import LineUp
from divergence.diagnosis.checks import one_sided
from divergence.diagnosis.checks.setup_findings import SetUp
from divergence.diagnosis.checks.two_models.search import searched
from divergence.diagnosis.checks.two_models.tensor_pairs import Cut, TensorPairCheck
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import CallPhase, Ledger
from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.numerics.limits import Limit, output_limit
from divergence.sides.base import Pass
from divergence.terms import CallKey, Slot
from divergence.trace.result import Finding
from divergence.trace.schema import Call, Entry, is_result, state_name


def has_calls_in_another_order(pair: Pair) -> bool:
    """Whether the first layer whose output is far apart gives that very output in another of its calls."""
    limit = output_limit(pair.coarsest_precision)

    def is_alike(a: Entry, b: Entry) -> bool:
        difference = pair.between(a.tensor, b.tensor)
        return difference is None or difference.gap <= limit

    repeated = {call.layer for call in pair.shared if call.call}
    outputs = (both for both in pair.matched("output") if both[1].layer in repeated)
    if (apart := next((b for a, b in outputs if not is_alike(a, b)), None)) is None:
        return False
    theirs = (
        pair.sides[0].entries.get(apart.slot._replace(call=call.call))
        for call in pair.shared
        if call.layer == apart.layer
    )
    return any(is_alike(other, apart) for other in theirs if other)


def has_other_calls_to_no_effect(pair: Pair) -> bool:
    """In 16 bits, a real layer's effect can be as small as rounding, so the results must be much closer."""
    if not (pair.structure.extra or pair.structure.reordered):
        return False
    results = (pair.difference(b.slot) for _, b in pair.matched("output") if is_result(b.slot))
    return all(difference and difference.gap <= output_limit("float32") for difference in results)


def _outputs_gap(pair: Pair) -> float:
    answers = (pair.difference(e.slot) for e in pair.sides[1].recording.outputs() if not e.slot.is_carried)
    return max((difference.gap for difference in answers if difference), default=0.0)


def outputs_agree(pair: Pair) -> bool:
    return _outputs_gap(pair) <= output_limit(pair.coarsest_precision)


def needs_a_second_look(pair: Pair, by_name: Ledger) -> bool:
    has_doubts = any(by_name.status(line) == "unknown" for line in by_name.calls if _is_shared(pair, line[0]))
    return has_doubts or not all(_stands_in_any_form(pair, found) for found in by_name.findings)


def _is_shared(pair: Pair, key: CallKey) -> bool:
    return all(key in side.calls for side in pair.sides)


def _stands_in_any_form(pair: Pair, found: Finding) -> bool:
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


def cuts_by_value(pair: Pair, passes: list[Pass], progress: Callable[[str], None]) -> list[Cut]:
    """The leader comes first, and carries a rounding control."""
    line_up = LineUp(passes, pair.store, pair.step)
    check = TensorPairCheck(line_up, passes, pair.store)
    return check.judge(searched(line_up, check, line_up.run({}), progress))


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


def _findings(pair: Pair, by_name: Ledger, cuts: list[Cut], lead: int, is_guided: bool) -> list[Finding]:
    found = [each for each in by_name.findings if _stands_in_any_form(pair, each)]
    faults = {cut.call.key: cut for cut in reversed(cuts) if cut.is_fault and not cut.is_drawn}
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
    sound = {cut.call.layer for cut in cuts if cut.is_rounding}
    unsaved = (each for each in by_name.findings if each.unsaved and each.layer not in sound)
    found += [each for each in unsaved if each.difference and not each.difference.mismatched]
    known = {each.layer for each in found if each.phase != "backward" and each.reason != "tf32"}
    if known and not is_guided:  # all that follows a fault differs there
        return found
    new = (cut for cut in faults.values() if cut.call.layer not in known)
    return found + [_finding(pair, by_name, cut, lead, is_guided) for cut in new]


def ledger_of(pair: Pair, by_name: Ledger, cuts: list[Cut], lead: int, is_guided: bool) -> Ledger:
    """What names showed to agree still does."""
    ledger = Ledger()
    ledger.open_calls(pair)
    ledger.note(*by_name.notes)
    sound = {cut.call.key: cut for cut in cuts if cut.is_rounding}
    faults = {cut.call.key for cut in cuts if not cut.is_rounding}
    for line in (line for line in ledger.calls if line in by_name):
        if by_name.status(line) == "agreed":
            error, limit = by_name.figures(line)
            ledger.agree(line, 0.0, 0.0)
            ledger.measure(line, error or 0.0, limit)
        elif line[1] == "forward" and line[0] not in faults and (cut := sound.get(line[0])):
            ledger.agree(line, cut.limit.load(cut.error), 1.0)
            ledger.measure(line, cut.error.rel, cut.limit.rel)
        else:
            ledger.unknown(line, Gap.OTHER_FORM)
            ledger.inherit(line)
    ledger.add(_findings(pair, by_name, cuts, lead, is_guided))
    return ledger


def _finding(pair: Pair, by_name: Ledger, cut: Cut, lead: int, is_guided: bool) -> Finding:
    """If names led to the same call, they say more about why."""
    call: Call = cut.other if cut.is_extra else cut.call
    named = [f for f in by_name.findings if (f.layer, f.call) == call.key and f.phase != "backward"]
    if named and not cut.before:
        return named[0]
    slot = None if cut.is_extra else pair.sides[lead].recording.entries[cut.place].slot
    detail = "the sides have other forms, and their values part here"
    if cut.before:
        detail += f" or before, in {listed(cut.before)}, whose outputs have no counterpart"
    found = pair.finding(call, "forward", "code", slot, detail=detail, limit=cut.limit, order=cut.place)
    return replace(
        found,
        difference=cut.error.reversed() if lead else cut.error,
        stretch=list(dict.fromkeys(cut.before)),
        confirmed=is_guided and not cut.before,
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


def note(pair: Pair, by_name: Ledger, versions: list[str]) -> str:
    """Where the forms differ."""
    layers = [call.layer for _, call in pair.structure.extra]
    layers += [found.layer for found in by_name.findings if not _stands_in_any_form(pair, found)]
    where = f" in {listed([pair.named(layer) for layer in layers])}" if layers else ""
    why = f" ({'; '.join(versions)})" if versions else ""
    return f"The sides have other forms{where}{why}, so their tensors were paired by their values."
