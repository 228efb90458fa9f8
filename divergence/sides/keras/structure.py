"""A Keras model's layers and variables by name, and how a pass borrows them."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from divergence.numerics.formats import DTYPES, Array, coarsest, format_of
from divergence.numerics.seeded import integers
from divergence.sides import generators
from divergence.sides.keras import keras2, values
from divergence.sides.keras.cells import GeneratorCell, WeightCell, plain_name
from divergence.sides.keras.keras3 import Layer, attributes
from divergence.sides.layers import plain_arguments
from divergence.sides.taped.program import Values
from divergence.spec import SideSpec
from divergence.terms import Slot
from divergence.trace.schema import UNLISTED, Call, state_name

_RUN_THE_USERS_CODE = ("Lambda", "TFOpLambda", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "TFSMLayer")
_NO_SAY_IN_THE_RESULT = (
    "name",
    "dtype",
    "trainable",
    "seed",
    "built",
    "implementation",
    "unroll",
    "use_cudnn",
)


class KerasStructure:
    """A built-in layer may call its parts on one device and fuse them on another, so it counts as one."""

    def __init__(self, model: Layer) -> None:
        self.model, self.api = model, keras2.of_model(model)
        self.backend = self.api.backend
        self.layers: dict[str, Layer] = {"": model}
        self._list_layers(model, "")
        self.names = {id(layer): name for name, layer in self.layers.items()}
        self.cells: dict[Slot, WeightCell] = {}
        self.seeds: dict[Slot, WeightCell] = {}  # the states of seed generators, which are no weights
        self.trainable: set[Slot] = set()
        self._holders: dict[WeightCell, Layer] = {}
        self._vocabularies: dict[Slot, Layer] = {}
        for name, layer in self.layers.items():
            self._list_cells(name, layer, "")

    def is_builtin(self, layer: Layer) -> bool:
        return self.api.is_of_keras(layer) and type(layer).__name__ not in _RUN_THE_USERS_CODE

    def is_built(self) -> bool:
        return all(member.built for member in self.api.family(self.model))

    def can_be_called(self) -> bool:
        """Without making variables. A model is never marked as built if its steps call only its parts."""
        kind, plain = type(self.model), self.api.keras.Model
        has_built_parts = all(member.built for member in self.api.family(self.model)[1:])
        return self.model.built or (
            has_built_parts and kind.build is plain.build and kind.call is not plain.call
        )

    def _is_model(self, layer: Layer) -> bool:
        return isinstance(layer, self.api.keras.Model)

    def _list_layers(self, parent: Layer, parent_name: str) -> None:
        if self.is_builtin(parent) and not self._is_model(parent):
            return
        for layer in self.api.children(parent):
            if type(layer).__name__ != "InputLayer" and not any(
                layer is known for known in self.layers.values()
            ):
                name = _unused(state_name(parent_name, layer.name), self.layers)
                self.layers[name] = layer
                self._list_layers(layer, name)

    def _list_cells(self, name: str, layer: Layer, prefix: str) -> None:
        for cell in self.api.cells(layer):
            known = next((c for c in self._holders if c.variable is cell.variable), None)
            if known:  # a tied weight
                known.places += cell.places
            elif cell.is_seed or values.dtype_name(cell.variable) in DTYPES:
                table = self.seeds if cell.is_seed else self.cells
                taken = [slot.path for slot in table if slot.layer == name]
                slot = Slot(name, 0, "state", _unused(prefix + cell.name, taken))
                table[slot], self._holders[cell] = cell, layer
                if layer.trainable and cell.trainable and format_of(values.dtype_name(cell.variable)):
                    self.trainable.add(slot)
        if hasattr(layer, "get_vocabulary") and not prefix:
            self._vocabularies[Slot(name, 0, "state", "vocabulary")] = layer
        for child in self.api.children(layer):
            if id(child) not in self.names:
                self._list_cells(name, child, f"{prefix}{plain_name(child.name)}.")

    def family(self, name: str) -> set[str]:
        """A layer and those that it holds, wherever they were first met."""
        return {
            self.names[id(member)]
            for member in self.api.family(self.layers[name])
            if id(member) in self.names
        }

    def state_slots(self) -> list[Slot]:
        return [*self.cells, *self._vocabularies]

    def read(self, cell: WeightCell) -> Array:
        return self.backend.to_array(cell.get())

    def read_weights(self, read: Callable[[WeightCell], Array] | None = None) -> Values:
        """With each vocabulary as text: a model is as wrong with another one as with other weights."""
        weights = {slot: (read or self.read)(cell) for slot, cell in self.cells.items()}
        for slot, layer in self._vocabularies.items():
            weights[slot] = Array.of(
                np.frombuffer("\n".join(map(str, layer.get_vocabulary())).encode(), np.uint8)
            )
        return weights

    def read_seeds(self, read: Callable[[WeightCell], Array] | None = None) -> Values:
        return {slot: (read or self.read)(cell) for slot, cell in self.seed_cells().items()}

    def seed_cells(self) -> dict[Slot, WeightCell]:
        others = {Slot("", 0, "state", c.name): c for c in self.api.bystanders(self.model) if c.is_seed}
        return {**self.seeds, **others}

    def dtype(self) -> str | None:
        """The coarsest that its layers compute in."""
        return coarsest(
            layer.compute_dtype for layer in self.layers.values() if self.api.has_float_policy(layer)
        )

    def describe(self, name: str, is_leaf: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        layer, members = self.layers[name], self.api.family(self.layers[name])
        call = Call(name, 0, type(layer).__name__, builtin=self.is_builtin(layer))
        found: dict[str, Any] = {}
        if not call.builtin:
            call.ops, call.source, found = (
                [call.type.lower(), UNLISTED],
                _definition(layer),
                dict(vars(layer)),
            )
        elif self._is_model(layer):
            has_own_ops = len(getattr(layer, "operations", ())) > len(layer.layers)
            call.ops = [call.type.lower(), UNLISTED] if has_own_ops or is_leaf else []
        else:
            for member in reversed(members):
                is_plain = self.is_builtin(member) and not self._is_model(member)
                options = _options(member) if is_plain else {}
                found.update(options)
                words = [
                    value for key, value in options.items() if "activation" in key and isinstance(value, str)
                ]
                call.ops += [type(member).__name__.lower().replace("maxpool", "max_pool"), *words]
                call.ops += [] if is_plain else [UNLISTED]
            call.ops = list(dict.fromkeys(call.ops))
        found = {key: value for key, value in found.items() if key not in _NO_SAY_IN_THE_RESULT}
        call.arguments = plain_arguments(found, args, {k: v for k, v in kwargs.items() if k != "training"})
        return call

    def install(self, slot: Slot, tensor: Any) -> None:
        cell = self.cells[slot]
        cell.set(self.api.holding(cell, tensor, self._holders[cell]))

    @contextmanager
    def borrowed(self, side: SideSpec, weights: Values, step: int, seeds: Values | None) -> Iterator[None]:
        """Set the model up as the side wants it. Whatever happens to its layers and variables is undone.

        Without `seeds`, its generators start from states that depend on the step alone.
        """
        api, backend, members = self.api, self.backend, self.api.family(self.model)
        seed_cells = self.seed_cells()
        metrics = [cell for cell in api.bystanders(self.model) if not cell.is_seed]
        cells = [*self.cells.values(), *seed_cells.values(), *metrics]
        dtypes = {cell: weights[slot].dtype for slot, cell in self.cells.items() if slot in weights}
        with ExitStack() as stack:
            for member in members:
                stack.callback(self._restore, member, dict(vars(member)), list(api.added_losses(member)))
                api.added_losses(member).clear()
            for cell in cells:
                stack.callback(cell.set, cell.get())
            stack.enter_context(backend.applied(side))
            stack.enter_context(backend.shielded())
            stack.enter_context(generators.seeded(step))
            stack.enter_context(api.own_generators(members))
            stack.enter_context(api.variables_as_tensors(cells, dtypes))
            self._set_up(stack, side, members)
            for slot, cell in seed_cells.items():
                if seeds and slot in seeds:
                    cell.set(backend.from_array(seeds[slot]))
                elif not isinstance(cell, GeneratorCell):  # `applied` has seeded that one
                    start = integers(f"seed {step} {slot}", (2,), 0, 1 << 30)
                    cell.set(backend.from_array(Array.of(start.astype(values.dtype_name(cell.variable)))))
            for cell in metrics:
                zeros = Array.rounded(np.zeros(cell.variable.shape), values.dtype_name(cell.variable))
                cell.set(api.holding(cell, backend.from_array(zeros), self.model))
            yield

    def _restore(self, layer: Layer, before: dict[str, Any], losses: list[Any]) -> None:
        attributes(layer).clear()
        attributes(layer).update(before)
        self.api.added_losses(layer)[:] = losses

    def _set_up(self, stack: ExitStack, side: SideSpec, members: list[Layer]) -> None:
        attributes(self.model)["built"] = self.can_be_called()
        policy = side.get("dtype") or (side.get("autocast") and f"mixed_{side.get('autocast')}")
        for member in members:
            if policy and self.api.has_float_policy(member):
                self.api.set_policy(member, policy)
            # Keras asks whether a GPU exists, not where the layer runs.
            if side.get("cudnn") == "off" or side.device_type != "cuda":
                self.api.without_cudnn(member)
        if policy == "float64":
            stack.enter_context(self.api.in_float64(members))
        if side.get("compile"):
            self.api.set_compiles(self.model, side.get("compile") == "on")


def _unused(name: str, taken: Any) -> str:
    candidates = (f"{name}_{number}" if number else name for number in range(len(taken) + 1))
    return next(candidate for candidate in candidates if candidate not in taken)


def _options(layer: Layer) -> dict[str, Any]:
    if hasattr(layer, "get_vocabulary") or type(layer).__name__ == "Normalization":
        return dict(vars(layer))  # their configurations hold their data
    try:
        return layer.get_config()
    except (NotImplementedError, TypeError, ValueError):  # it holds a part of the user's that has none
        return dict(vars(layer))


def _definition(layer: Layer) -> str | None:
    code = getattr(inspect.unwrap(type(layer).call), "__code__", None)
    if code is None or type(layer).__name__ in _RUN_THE_USERS_CODE:
        return None
    return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
