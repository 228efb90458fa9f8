"""Adds to a watched pass what its side gives with nothing attached, as the user's program would run it."""

from __future__ import annotations

from divergence.errors import DivergenceError
from divergence.numerics import thresholds
from divergence.numerics.formats import Array
from divergence.numerics.limits import Limit, output_limit
from divergence.numerics.measure import IDENTICAL, Difference, measure, together, widest
from divergence.sides.base import Pass
from divergence.spec import Job
from divergence.terms import Role, Slot
from divergence.trace.schema import Entry, Store, Unchecked

_PLAIN: dict[Role, Role] = {"output": "plain_output", "param_grad": "plain_grad"}


def add_real_results(done: Pass, job: Job, store: Store, side: str) -> None:
    """In eval mode that includes a pass without gradients, where graphs and fused kernels may be others."""
    assert done.runner is not None
    recording, runner = done.recording, done.runner
    entries, plain = recording.slots(), runner.unwatched(done.number, job.backward)
    watched = {
        slot: store.get(entries[slot].tensor)
        for slot in plain
        if slot in entries and entries[slot].tensor.ref
    }
    changed = _apart(watched, plain)
    # A second run tells what the side varies by on its own. Within that, the watched pass is as real as any.
    if (
        not changed.identical
        and changed.rel > thresholds.CLEARLY * _apart(plain, runner.unwatched(done.number, job.backward)).rel
    ):
        for slot in watched:
            role = _PLAIN[slot.role]
            recording.entries.append(Entry(*slot.with_role(role), store.put(plain[slot], role)))
        recording.unwatched = changed.rel
        if changed.rel > Limit.nominal(done.info.dtype).rel:
            recording.notes.append(
                f"Recording the layers moves the results of {side} by up to {changed.rel:.1e}. "
                "The verdict uses those of a plain run."
            )
        if changed.rel > output_limit(done.info.dtype) / thresholds.CLEARLY:
            recording.optimised = runner.optimisation_fault(done.number)
    if job.backward and job.train is False:
        _add_inference(done, store, side)


def _add_inference(done: Pass, store: Store, side: str) -> None:
    assert done.runner is not None
    try:
        outputs = done.runner.unwatched(done.number, backward=False)
    except DivergenceError as error:  # as for a model that takes a gradient in its forward pass
        reason = f"the model does not run so ({str(error).splitlines()[0]})"
        done.recording.unchecked.append(Unchecked(f"the outputs of {side} without gradients", reason))
        return
    for slot, array in outputs.items():
        done.recording.entries.append(
            Entry(*slot.with_role("inference_output"), store.put(array, "inference_output"))
        )


def _apart(a: dict[Slot, Array], b: dict[Slot, Array]) -> Difference:
    """The widest difference among the outputs, or of all the gradients as one: a bias's may be all noise."""
    differences = {slot: measure(a[slot], b[slot], screen=float("inf")) for slot in a if slot in b}
    gradients = [difference for slot, difference in differences.items() if slot.role == "param_grad"]
    outputs = [difference for slot, difference in differences.items() if slot.role == "output"]
    return widest([*outputs, together(gradients) if gradients else IDENTICAL])
