"""Runs one call of a Keras layer again on stored values, with its children's results handed in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from divergence.errors import ReplayError
from divergence.numerics.formats import DTYPES, Array
from divergence.sides.keras import calls, values
from divergence.sides.keras.added_losses import AddedLosses
from divergence.sides.keras.backends import Ends, Tensor
from divergence.sides.keras.calls import Arguments, KerasCallPlan
from divergence.sides.keras.draws import Draws
from divergence.sides.keras.structure import KerasStructure
from divergence.sides.keras.values import Tensors
from divergence.sides.taped.program import Rerun, Values, by_path
from divergence.terms import WRITTEN_BUFFER, CallKey, Role, Slot
from divergence.trace.schema import state_name


class KerasReplay:
    def __init__(
        self, structure: KerasStructure, plan: KerasCallPlan, rerun: Rerun, seeds: Values | None
    ) -> None:
        self._structure, self._api, self._backend = structure, structure.api, structure.backend
        self._plan, self._rerun, self._seeds = plan, rerun, seeds
        self._children = iter(zip(rerun.children, plan.children))
        self._draws = iter(by_path(rerun.values, rerun.key, "draw").values())
        self._tensors: dict[Slot, Tensor] = {}
        self._made: Values = {}
        self._ends: Ends = []

    def execute(self) -> tuple[Values, Values]:
        structure, backend, rerun = self._structure, self._backend, self._rerun
        with (
            structure.borrowed(rerun.side, rerun.values, rerun.step, self._seeds),
            calls.intercepted(structure, self._plan.layers, self._hand_in) as self._call_layer,
            Draws(self._api, self._draw, shared=True).installed(),
        ):
            tensors = {
                slot: values.make(backend, slot.path, array)
                for slot, array in rerun.values.items()
                if slot.role in ("input", "output") or slot in structure.cells
            }
            if not (leaves := rerun.differentiate):
                with backend.without_gradients():
                    self._forward(tensors)
                return self._made, {}
            gradients = backend.gradients(
                lambda traced: self._forward({**tensors, **dict(zip(leaves, traced))}),
                [tensors[slot] for slot in leaves],
            )
            return self._made, {s: backend.to_array(g) for s, g in zip(leaves, gradients) if g is not None}

    def _draw(self, _: Callable[[str], Array]) -> Array:
        if (drawn := next(self._draws, None)) is None:
            raise ReplayError("it draws more random numbers than before")
        return drawn

    def _forward(self, tensors: dict[Slot, Tensor]) -> Ends:
        structure, plan, key = self._structure, self._plan, self._rerun.key
        self._tensors, layer, before = tensors, structure.layers[plan.layer], {}
        for slot in (slot for slot in tensors if slot.role == "state"):
            structure.install(slot, tensors[slot])
            before[slot] = structure.cells[slot].get()

        def run(inputs: Tensors) -> Any:
            arguments = values.join(self._api, plan.arguments, inputs)
            return self._call_layer(layer, {**arguments, "training": plan.train})

        inputs, added = by_path(tensors, key, "input"), AddedLosses(self._api, layer)
        compiles = self._rerun.side.get("compile") == "on" and calls.can_compile(
            structure, plan.layer, inputs
        )
        result = (
            calls.run_compiled(structure, plan.layer, run, inputs)
            if compiles and plan.is_leaf
            else run(inputs)
        )
        self._note(key, "output", values.split(self._api, result)[1] | added.tensors())
        for slot, old in before.items():
            if (held := structure.cells[slot].get()) is not old or not self._backend.is_tensor(held):
                path = WRITTEN_BUFFER + state_name(slot.layer, slot.path).removeprefix(f"{key.layer}.")
                self._made[Slot(*key, "output", path)] = self._backend.to_array(held)
        return self._ends

    def _note(self, key: CallKey, role: Role, tensors: Tensors) -> None:
        """What the call's own code made, and the gradients that came back for it."""
        for path, tensor in tensors.items():
            if path.endswith(values.TEXT) or values.dtype_name(tensor) in DTYPES:
                made = self._made[Slot(*key, role, path)] = values.read(self._backend, path, tensor)
                total = self._rerun.values.get(
                    Slot(*key, "input_grad" if role == "input" else "output_grad", path)
                )
                if total is not None and total.shape == made.shape:
                    self._ends.append((tensor, self._backend.from_array(total.cast(made.dtype))))

    def _hand_in(self, name: str, run: Callable[[Arguments], Any], arguments: Arguments) -> Any:
        inputs = values.split(self._api, arguments)[1]
        if self._api.is_building() or not all(map(self._backend.is_concrete, inputs.values())):
            return run(arguments)
        key, plan = next(self._children, (None, None))
        if key is None or plan is None or key.layer != name:
            raise ReplayError(f"it calls {name!r} where it did not before")
        self._note(key, "input", inputs)
        outputs = by_path(self._tensors, key, "output")
        for path, holder in plan.loss_holders.items():
            self._api.added_losses(holder).append(outputs[path])
        return values.join(self._api, plan.result, outputs)
