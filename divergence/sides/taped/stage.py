"""A finished pass, and how one of its calls is run again on stored values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from divergence.errors import ReplayError
from divergence.numerics.formats import Array, format_of
from divergence.sides.sinks import Guide
from divergence.sides.taped.noise import with_noise
from divergence.sides.taped.program import Program, Ran, Rerun, Run, Values
from divergence.sides.taped.tape import Tape
from divergence.spec import SideSpec, Variant
from divergence.terms import CallKey, Slot
from divergence.trace.schema import Call


def in_dtype(values: Values, dtype: str | None) -> Values:
    """The real floating values in that dtype."""
    return {
        slot: array.cast(dtype)
        if dtype and format_of(array.dtype) and "complex" not in array.dtype
        else array
        for slot, array in values.items()
    }


def on_a_grid(values: Values, weight_bits: int, input_bits: int | None) -> Values:
    """Matrices and inputs as a quantiser with one scale for each tensor would leave them."""
    found = dict(values)
    for slot, array in values.items():
        bits = {"state": weight_bits if array.data.ndim > 1 else None, "input": input_bits}.get(slot.role)
        if bits and format_of(array.dtype) and (peak := np.abs(array.values()).max(initial=0)) > 0:
            step = peak / (2 ** (bits - 1) - 1)
            found[slot] = Array.rounded(np.round(array.values() / step) * step, array.dtype)
    return found


@dataclass
class TapedPass:
    program: Program
    run: Run
    ran: Ran
    tape: Tape
    guide: Guide  # the values that its calls are replayed on

    def replay(self, key: CallKey, variant: Variant, backward: bool) -> Values:
        calls = self.tape.recording.calls
        position = next((n for n, call in enumerate(calls) if call.key == key), None)
        if position is None:
            raise ReplayError("this side did not make that call")
        side = self.program.reference(self.run.side) if variant.reference else self.run.side
        for name, value in variant.switches:
            side = side.changed(name, value)
        children = [call for call in calls if call.parent == position]
        is_cast = variant.reference or "dtype" in dict(variant.switches)
        given = self._operands(calls[position], children, backward)
        given = in_dtype(given, side.get("dtype") if is_cast else None)
        given = on_a_grid(given, *variant.bits) if variant.bits else given
        run = partial(self._run, position, children, side, backward)
        if variant.noise is None:
            return run(given)
        return with_noise(run, given, variant.noise, variant.amplitude, variant.seed)

    def _operands(self, call: Call, children: list[Call], backward: bool) -> Values:
        roles: dict[CallKey, tuple[str, ...]] = {
            call.key: ("input", "draw", "output_grad" if backward else "")
        }
        roles.update({child.key: ("output", "input_grad" if backward else "") for child in children})
        given: Values = {}
        for entry in self.tape.recording.entries:
            if entry.role in roles.get(entry.slot.call_key, ()) and not entry.slot.is_written_state:
                given[entry.slot] = self._stored(entry.slot)
        given.update(self.run.weights)
        # State that an earlier call wrote, as when one batch norm is called twice.
        for entry in self.tape.recording.entries[: call.start]:
            if entry.slot.is_written_state:
                given[Slot(entry.layer, 0, "state", entry.path.partition(".")[2])] = self._stored(entry.slot)
        family = self.program.family(call.layer)
        return {slot: array for slot, array in given.items() if slot.role != "state" or slot.layer in family}

    def _stored(self, slot: Slot) -> Array:
        if (values := self.guide.values(slot)) is None:
            raise ReplayError(f"{slot.role} {slot.path} of {slot.layer!r} is not stored")
        return values.cast(self._dtypes[slot])

    def __post_init__(self) -> None:
        self._dtypes = {entry.slot: entry.tensor.dtype for entry in self.tape.recording.entries}

    def _run(
        self, position: int, children: list[Call], side: SideSpec, backward: bool, given: Values
    ) -> Values:
        names = self.tape.gradient_slots[position] if backward else {}
        key, keys = self.tape.recording.calls[position].key, [child.key for child in children]
        rerun = Rerun(side, key, keys, given, [slot for slot in names if slot in given], self.run.step)
        made, gradients = self.program.replay(self.ran.plans[position], rerun)
        return {**made, **{names[slot]: gradient for slot, gradient in gradients.items()}}
