"""The last guard. Whatever the layers say, a step's results must be as close as a rounding control's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from divergence.diagnosis.checks.bias_gradients import rounding_of_bias
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import Ledger, Line
from divergence.diagnosis.pair import Pair
from divergence.numerics.formats import format_of
from divergence.numerics.limits import control_margin, control_noise, output_limit
from divergence.numerics.measure import Difference
from divergence.terms import Slot
from divergence.trace.schema import Entry, Unchecked

OUTPUTS = "the model's outputs"
_BACKWARD = "the backward pass"
_GROSS = 0.5  # with no control to go by, results this far apart are still not taken on trust


def settle_results(
    pair: Pair, ledger: Ledger, controls: Sequence[Callable[[], None]], excuse: str | None
) -> None:
    """Settle the lines of the step's results. An `excuse` says why a control need not cover them.

    Each of `controls` runs one side's control, and is called only if something is still open.
    """
    floor, waiting = output_limit(pair.coarsest_precision), {}
    for slot, line in ledger.results.items():
        if line.status != "unknown":
            continue
        if (difference := pair.difference(slot)) is None:
            one_sided(pair, slot, line)
        elif (
            difference.gap <= floor
            or _is_last_bit_of_the_weights(pair, slot, difference)
            or rounding_of_bias(pair, slot, 0) is not None
        ):
            line.agree()
        else:
            waiting[slot] = difference
    for run_control in controls:
        if any(
            difference.gap > (_allowed(pair, slot, difference) or 0) for slot, difference in waiting.items()
        ):
            run_control()
    for slot, difference in waiting.items():
        line, allowed = ledger.results[slot], _allowed(pair, slot, difference)
        if allowed is not None and difference.gap <= allowed:
            line.agree()
        elif not format_of(pair.sides[1].entries[slot].tensor.dtype):
            line.leave("they are whole numbers, which rounding can move by any amount", essential=False)
        elif excuse:
            line.leave(f"no rounding control covers how far apart they are: {excuse}", essential=False)
        elif allowed is None:
            gross = pair.pooled(slot.role) > _GROSS
            line.leave("they differ, and there is no rounding control to say whether that is rounding", gross)
        else:
            line.leave("no layer is at fault, yet they are further apart than a rounding control explains")
            line.figures = f"{difference.gap:.1e} apart at step {pair.step}, against a limit of {allowed:.1e}"


def _is_last_bit_of_the_weights(pair: Pair, slot: Slot, difference: Difference) -> bool:
    """An update that is smaller than the weights' own spacing is all rounding."""
    weights = pair.sides[1].entries.get(slot.with_role("state"))
    if slot.role != "update" or weights is None or not (f := format_of(weights.tensor.dtype)):
        return False
    return difference.rel < math.inf and difference.distance <= 4 * f.unit * pair.sketch(weights.tensor).norm


def _allowed(pair: Pair, slot: Slot, difference: Difference) -> float | None:
    if (control := pair.control(slot)) is None:
        return None
    allowed = control.rel * control_margin(pair.sides[1].entries[slot].tensor.size)
    if slot.role in ("state", "update") and pair.adapts_its_steps:
        # Such an optimizer makes a whole step of a gradient's sign, which is a kink like a ReLU's.
        allowed = max(allowed, 30 * math.sqrt(control_noise(pair.coarsest_precision)))
    return allowed * (2 if difference.estimated else 1)


def one_sided(pair: Pair, slot: Slot, line: Line) -> None:
    both_hold_state = all(side.recording.holds_state for side in pair.sides)
    holder = pair.sides[slot in pair.sides[1].entries]
    if not both_hold_state and holder.recording.holds_state and slot.role in ("output", "state"):
        line.leave("a trace in format 1 holds no written state, and no result that is not a tensor", False)
    elif slot.role == "output" and not slot.is_effect:
        line.leave("the sides return different structures")
    else:
        # The layers' lines account for state and for the gradients on the way, and other calls for the rest.
        other_calls = bool(pair.structure.extra or pair.structure.reordered)
        line.leave("only one side has them", slot.role == "param_grad" and not other_calls)


def nothing_tested(pair: Pair, ledger: Ledger) -> None:
    """Equal results say nothing if they hold no number."""
    if gap := _without_numbers(pair, ledger):
        ledger.gaps.append(gap)


def missing_backward(pair: Pair, ledger: Ledger, backward: bool) -> None:
    """Say so if no backward pass ran. That stands in the way of agreement if one was asked for."""
    recordings = [side.recording for side in pair.sides]
    if any(item.what == _BACKWARD for recording in recordings for item in recording.unchecked):
        return  # the recording says why
    ran = [bool(recording.role("grad", "output_grad", "param_grad")) for recording in recordings]
    if not backward:
        ledger.gaps.append(Unchecked(_BACKWARD, "it was not run"))
    elif not all(ran):
        reason = (
            f"side {ran.index(False)} has none" if any(ran) else "nothing has a gradient; pass --no-backward"
        )
        ledger.gaps.append(Unchecked(_BACKWARD, reason, essential=True))


def _without_numbers(pair: Pair, ledger: Ledger) -> Unchecked | None:
    def has_numbers(entry: Entry) -> bool:
        return any(pair.finite_count(side.entries[entry.slot].tensor) != 0 for side in pair.sides)

    if not any(side.recording.outputs() for side in pair.sides):
        if any(gap.what == OUTPUTS for gap in ledger.gaps):
            return None  # that says why
        return Unchecked(OUTPUTS, "the model returns no value", essential=True)
    outputs = [entry for entry in pair.sides[1].recording.outputs() if entry.slot in pair.sides[0].entries]
    outputs = [entry for entry in outputs if format_of(entry.tensor.dtype) and entry.tensor.shape] or outputs
    gradients = [b for _, b in pair.matched("param_grad", "input_grad") if b.slot in ledger.results]
    later = " in later steps" if pair.step else ""
    for what, entries in (("the batch", pair.sides[1].recording.role("batch")), (OUTPUTS, outputs)):
        if entries and not any(entry.tensor.size for entry in entries):
            return Unchecked(what, "empty tensors test nothing", essential=not pair.step)
    is_scaled = (
        pair.sides[1].recording.loss_scale is not None
    )  # a GradScaler expects overflows, and skips them
    if gradients and not is_scaled and not any(map(has_numbers, gradients)):
        return Unchecked(f"the gradients{later}", "both sides give only inf or NaN", essential=True)
    if outputs and not any(map(has_numbers, outputs)):
        # One bad term spoils a lone loss, and its gradients still test the rest.
        is_loss = bool(gradients) and all(entry.tensor.size == 1 for entry in outputs)
        return Unchecked(
            f"the model's outputs{later}", "both sides give only inf or NaN", essential=not is_loss
        )
    spoiled = [e for e in outputs if pair.both_have_nan(e.slot) or (e.tensor.size and not has_numbers(e))]
    if names := listed([entry.path or "output" for entry in spoiled]):
        ledger.notes.append(f"Both sides give NaN or inf in the model's {names}; that counts as equal.")
    return None
