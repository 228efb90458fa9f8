"""Steps that test nothing, however alike their results are."""

from __future__ import annotations

from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.numerics.formats import format_of
from divergence.numerics.measure import has_nan
from divergence.trace.schema import Entry, is_result

OUTPUTS, BACKWARD = "the model's outputs", "the backward pass"


def require_backward(pair: Pair, ledger: Ledger) -> None:
    recordings = [side.recording for side in pair.sides]
    if any(item.what == BACKWARD for recording in recordings for item in recording.unchecked):
        return  # the recording says why
    ran = [bool(recording.role("grad", "output_grad", "param_grad")) for recording in recordings]
    if not any(ran):
        ledger.skip(BACKWARD, Gap.NO_GRADIENT)
    elif not all(ran):
        ledger.skip(BACKWARD, Gap.NO_BACKWARD, side=ran.index(False))


def _first_nan(pair: Pair) -> str:
    """Where NaN starts, as the end of a sentence. Nothing if the recordings do not hold the values."""
    recordings = (side.recording for side in pair.sides)
    recording = next((r for r in recordings if all(e.tensor.ref for e in r.role("input", "output"))), None)
    if recording is None:
        return ""
    tensors = recording.role("input", "output")
    first = next((e for e in tensors if e.alias_of is None and has_nan(pair.store.get(e.tensor))), None)
    if first is None:
        return ""
    if first.owner < 0:
        return ", and the batch holds NaN"
    return f", and NaN starts in {pair.named(recording.calls[first.owner].layer) or 'the model'}"


def require_numbers(pair: Pair, ledger: Ledger, may_lack_outputs: bool = False) -> None:
    """Equal results say nothing if they are empty, or hold only inf and NaN."""

    def has_numbers(entry: Entry) -> bool:
        return any(pair.finite_count(side.entries[entry.slot].tensor) != 0 for side in pair.sides)

    recording = pair.sides[1].recording
    if not any(side.recording.outputs() for side in pair.sides):
        if not may_lack_outputs:
            ledger.skip(OUTPUTS, Gap.NO_OUTPUT)
        return
    outputs = [entry for entry in recording.outputs() if entry.slot in pair.sides[0].entries]
    outputs = [entry for entry in outputs if format_of(entry.tensor.dtype) and entry.tensor.shape] or outputs
    gradients = [b for _, b in pair.matched("param_grad", "input_grad") if is_result(b.slot)]
    later = " in later steps" if pair.step else ""
    for what, entries in (("the batch", recording.role("batch")), (OUTPUTS, outputs)):
        if entries and not any(entry.tensor.size for entry in entries):
            ledger.skip(what, Gap.EMPTY_LATER if pair.step else Gap.EMPTY)
            return
    expects_overflows = recording.loss_scale is not None  # and skips those steps
    if gradients and not expects_overflows and not any(map(has_numbers, gradients)):
        ledger.skip(f"the gradients{later}", Gap.NO_NUMBERS, start=_first_nan(pair))
    elif outputs and not any(map(has_numbers, outputs)):
        # One bad term spoils a lone loss, and its gradients still test the rest.
        is_loss = bool(gradients) and all(entry.tensor.size == 1 for entry in outputs)
        ledger.skip(f"{OUTPUTS}{later}", Gap.NAN_LOSS if is_loss else Gap.NO_NUMBERS, start=_first_nan(pair))
    else:
        spoiled = [e for e in outputs if pair.both_have_nan(e.slot) or (e.tensor.size and not has_numbers(e))]
        if names := listed([entry.path or "output" for entry in spoiled]):
            ledger.note(f"Both sides give NaN or inf in the model's {names}; that counts as equal.")
