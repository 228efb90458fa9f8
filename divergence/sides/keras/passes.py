"""One pass of a whole Keras model, forward and backward, with every layer boundary reported to a tape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from divergence.numerics.formats import DTYPES, Array, format_of
from divergence.numerics.measure import same_bits
from divergence.sides.keras import batches, calls, values
from divergence.sides.keras.added_losses import AddedLosses
from divergence.sides.keras.backends import Ends, Tensor
from divergence.sides.keras.calls import Arguments, KerasCallPlan
from divergence.sides.keras.draws import Draws
from divergence.sides.keras.structure import KerasStructure
from divergence.sides.keras.values import Tensors
from divergence.sides.taped.program import Ran, Run, Values, by_path
from divergence.sides.taped.tape import Tape
from divergence.terms import ADDED_LOSS_COUNT, WRITTEN_BUFFER, CallKey, Role, Slot
from divergence.trace.schema import state_name

# From what the model was given, what it returned and the targets by path, to a number.
Loss = Callable[[Any, Any, Tensors], Tensor]
_ROOT = CallKey("", 0)
_PLAIN = (type(None), bool, int, float, str)


class KerasPass:
    """`loss` is where the backward pass starts if the run has no upstream gradient."""

    def __init__(
        self, structure: KerasStructure, tape: Tape, run: Run, loss: Loss | None, seeds: Values | None
    ) -> None:
        self._structure, self._api, self._backend = structure, structure.api, structure.backend
        self._tape, self._run, self._loss, self._seeds = tape, run, loss, seeds
        self._weights: dict[Slot, Tensor] = {}  # as they stand now
        self._crossed: dict[int, tuple[Tensor, int | None, int]] = {}  # by id: with its version and its place
        self._compiles = False
        self._ran = Ran()
        self.failed_shapes: list[tuple[int, ...]] = []

    def execute(self) -> Ran:
        run, structure, backend = self._run, self._structure, self._backend
        with (
            structure.borrowed(run.side, run.weights, run.step, self._seeds),
            calls.intercepted(structure, run.layers, self._around) as self._call_layer,
            Draws(self._api, self._draw, run.shares_draws).installed(),
        ):
            exec("\n".join(run.lines), {"model": structure.model})
            wanted = run.as_shipped or run.side.get("compile") == "on"
            self._compiles = wanted and self._api.compiles(structure.model)
            given = {s: a for s, a in run.weights.items() if s in structure.cells} | run.batch
            tensors = {slot: values.make(backend, slot.path, array) for slot, array in given.items()}
            if not run.backward:
                with backend.without_gradients():
                    self._forward(tensors)
                return self._ran
            leaves = [slot for slot in given if self._has_gradient(slot, given[slot])]
            gradients = backend.gradients(
                lambda traced: self._forward({**tensors, **dict(zip(leaves, traced))}),
                [tensors[slot] for slot in leaves],
            )
            for slot, gradient in zip(leaves, gradients):
                if slot.role == "state" and self._tape.recording.backward:
                    self._total(slot, gradient)
        return self._ran

    def _has_gradient(self, slot: Slot, array: Array) -> bool:
        is_wanted = slot.role == "batch" and slot.path in self._run.inputs_with_gradients
        return (
            self._run.backward and (is_wanted or slot in self._run.trained) and bool(format_of(array.dtype))
        )

    def _total(self, slot: Slot, gradient: Tensor | None) -> None:
        """A weight that nothing used gets zeros, as it does from JAX."""
        weight = self._run.weights[slot]
        zeros = Array(weight.dtype, np.zeros_like(weight.data))
        self._ran.gradients[slot] = zeros if gradient is None else self._backend.to_array(gradient)
        self._tape.weight_total(slot, self._ran.gradients[slot])

    def _forward(self, tensors: dict[Slot, Tensor]) -> Ends:
        run, model = self._run, self._structure.model
        self._weights = {slot: tensor for slot, tensor in tensors.items() if slot.role == "state"}
        for slot, tensor in self._weights.items():
            self._structure.install(slot, tensor)
        inputs = by_path(tensors, _ROOT, "batch")
        arguments = {
            "0": batches.packed(
                self._structure, {path: values.KerasTensorPlaceholder(path) for path in inputs}
            )
        }
        arguments["training"] = run.train
        added = AddedLosses(self._api, model)
        result = self._watched("", lambda given: self._call_layer(model, given), arguments, inputs, run.train)
        if run.upstream is None and self._loss:
            x = values.join(self._api, arguments["0"], inputs)
            loss = self._loss(x, result, by_path(tensors, _ROOT, "target"))
            if run.training and run.with_added_losses:  # a script's loss has them already
                for term in added.tensors().values():
                    loss = loss + self._api.sum(self._api.cast(term, values.dtype_name(loss)))
            self._tape.recording.loss = float(self._backend.to_array(loss).wide().sum())
            self._tape.recording.backward = self._tape.recording.ends_in_loss = run.backward
            return [(loss, self._backend.detached(loss) * 0 + 1)] if run.backward else []
        outputs = values.split(self._api, result)[1] | added.tensors()
        return self._from_upstream(outputs) if run.backward else []

    def _from_upstream(self, outputs: Tensors) -> Ends:
        ends = []
        for path, tensor in outputs.items():
            dtype = values.dtype_name(tensor)
            given = (
                self._run.upstream(path, tuple(tensor.shape))
                if self._run.upstream and format_of(dtype)
                else None
            )
            if given is not None:
                self._tape.upstream(path, given.cast(dtype))
                ends.append((tensor, self._backend.from_array(given.cast(dtype))))
        self._tape.recording.backward = bool(ends)
        return ends

    def _draw(self, make: Callable[[str], Array]) -> Array:
        if not self._tape.stack:  # in the loss
            return make(f"{self._run.step}/loss")
        slot = self._tape.next_draw()
        return self._tape.draw(slot, make(f"{self._run.step}/{slot.layer}/{slot.call}/{slot.path}"))

    def _around(self, name: str, run: Callable[[Arguments], Any], arguments: Arguments) -> Any:
        skeleton, inputs, _ = values.split(self._api, arguments)
        if not self._tape.stack or self._api.is_building():
            return run(arguments)
        if not all(map(self._backend.is_concrete, inputs.values())):
            self._tape.skip(
                name, "it runs inside a traced loop or function; it was compared as part of its caller"
            )
            return run(arguments)
        train = arguments.get("training")
        return self._watched(
            name, run, skeleton, inputs, self._tape.running.training if train is None else bool(train)
        )

    def _watched(
        self, name: str, run: Callable[[Arguments], Any], skeleton: Any, inputs: Tensors, train: bool
    ) -> Any:
        structure, tape = self._structure, self._tape
        family = structure.family(name)
        plan = KerasCallPlan(
            name, skeleton, train, not (family - {name}) & set(self._run.layers), self._run.layers
        )
        if tape.stack:
            self._ran.plans[tape.stack[-1]].children.append(plan)
        self._ran.plans.append(plan)
        own = [s for s in structure.state_slots() if s.layer in family and self._runs_as(s.layer) == name]
        call = structure.describe(name, plan.is_leaf, *calls.unpacked(skeleton))
        tape.begin(replace(call, training=train, uses=[state_name(slot.layer, slot.path) for slot in own]))
        try:
            inputs = self._cross("input", inputs)
            # Code of the user's may read the weights of its parts.
            outer = self._tap_weights(
                [s for s in self._weights if s in own or (s.layer in family and not call.builtin)]
            )
            before = {slot: structure.cells[slot].get() for slot in own if slot in self._weights}
            added = AddedLosses(self._api, structure.layers[name])
            result = self._compute(plan, run, inputs)
            plan.result, outputs, others = values.split(self._api, result)
            self._note_unreadable(others)
            outputs = self._cross("output", outputs)
            self._cross_added_losses(plan, added)
            self._cross_state(before, outer)
            if plan.is_leaf and tape.running.dtype and self._api.has_float_policy(structure.layers[name]):
                tape.running.inner = structure.layers[name].compute_dtype
        except Exception:
            if tape.failed is None:
                tape.failed, self.failed_shapes = name, [tuple(tensor.shape) for tensor in inputs.values()]
            raise
        finally:
            tape.end()
        return values.join(self._api, plan.result, outputs)

    def _runs_as(self, layer: str) -> str:
        """The watched layer whose own code this one is part of."""
        while layer not in self._run.layers:
            layer = layer.rpartition(".")[0]
        return layer

    def _compute(self, plan: KerasCallPlan, run: Callable[[Arguments], Any], inputs: Tensors) -> Any:
        def on(tensors: Tensors) -> Any:
            return run(values.join(self._api, plan.arguments, tensors))

        if not (self._compiles and plan.is_leaf):
            return on(inputs)
        if calls.can_compile(self._structure, plan.layer, inputs):
            return calls.run_compiled(self._structure, plan.layer, on, inputs)
        self._tape.skip(
            f"{plan.layer or 'the model'} under XLA", "Keras does not compile it, so it ran uncompiled"
        )
        return on(inputs)

    def _note_unreadable(self, others: list[tuple[str, Any]]) -> None:
        call = self._tape.running
        for path, value in others:
            if value is not None and (call.parent < 0 or not isinstance(value, _PLAIN)):
                what = f"output {path} of {call.layer or 'the model'}".replace("  ", " ")
                self._tape.skip(
                    what, f"a {type(value).__name__} cannot be compared", essential=call.parent < 0
                )

    def _cross(self, role: Role, tensors: Tensors) -> Tensors:
        backend, tape, crossed = self._backend, self._tape, {}
        for path, tensor in tensors.items():
            if not path.endswith(values.TEXT) and values.dtype_name(tensor) not in DTYPES:
                self._note_unreadable([(path, tensor)])
                crossed[path] = tensor
                continue
            array, known = values.read(backend, path, tensor), self._crossed.get(id(tensor))
            alias_of = known[2] if known and known[1] == backend.version(tensor) else None
            is_given = role == "input" and len(tape.stack) == 1
            has_gradient = self._run.backward and bool(format_of(array.dtype))
            has_gradient &= not is_given or path in self._run.inputs_with_gradients
            place, replacement, on_gradient = tape.cross(role, path, array, alias_of, has_gradient)
            new = None if replacement is None else values.make(backend, path, replacement)
            if has_gradient:
                new = backend.tap(tensor, new, self._on_arrays(on_gradient))
            crossed[path] = new = tensor if new is None else new
            self._crossed[id(new)] = new, backend.version(new), place
        return crossed

    def _cross_added_losses(self, plan: KerasCallPlan, added: AddedLosses) -> None:
        tape, places = self._tape, added.places()
        if not self._run.with_added_losses:
            if places:
                tape.skip("the added losses", "they were not recorded in the trace")
            return
        if added.has_unreadable() and tape.running.parent < 0:
            is_in_a_scripts_loss = self._loss is not None and not self._run.training
            is_trained_on = bool(self._run.train) and self._run.backward and not is_in_a_scripts_loss
            reason = "they are added inside a loop or a traced function; `run` compares the loss of `fit`"
            tape.skip("some added losses", reason, essential=is_trained_on)
        added.replace(self._cross("output", added.tensors()))
        plan.loss_holders = {path: place.layer for path, place in places.items()}
        of_children = sum(len(child.loss_holders) for child in plan.children)
        tape.running.arguments[ADDED_LOSS_COUNT] = str(len(places) - of_children)

    def _on_arrays(self, on_gradient: Callable[[Array], Array | None]) -> Callable[[Tensor], Tensor]:
        def on_tensor(gradient: Tensor) -> Tensor:
            replacement = on_gradient(self._backend.to_array(gradient))
            return gradient if replacement is None else self._backend.from_array(replacement)

        return on_tensor

    def _tap_weights(self, slots: list[Slot]) -> dict[Slot, Any]:
        """Give the running call weights of its own, for its own gradients. Gives what its caller had."""
        outer = {}
        for slot in slots:
            if self._has_gradient(slot, self._run.weights[slot]):
                outer[slot] = self._structure.cells[slot].get()
                on_gradient = self._on_arrays(self._tape.weight(slot))
                self._structure.install(slot, self._backend.tap(self._weights[slot], None, on_gradient))
        return outer

    def _cross_state(self, before: dict[Slot, Any], outer: dict[Slot, Any]) -> None:
        """Record the variables that the running call wrote, and give its caller its weights back."""
        backend, layer = self._backend, self._tape.running.layer
        for slot, old in before.items():
            held = self._structure.cells[slot].get()
            if held is old and backend.is_tensor(held):
                continue
            array = backend.to_array(held)
            if held is old and same_bits(array, self._ran.written.get(slot, self._run.weights[slot])):
                continue  # a variable of TensorFlow's, which is written in place
            path = WRITTEN_BUFFER + state_name(slot.layer, slot.path).removeprefix(f"{layer}.")
            array = self._ran.written[slot] = self._tape.cross("output", path, array).replacement or array
            new = backend.from_array(array)
            self._weights[slot] = (
                backend.tap(self._weights[slot], new, lambda same: same) if slot in outer else new
            )
            self._structure.install(slot, self._weights[slot])
            outer.pop(slot, None)
        for slot, held in outer.items():
            self._structure.cells[slot].set(held)
