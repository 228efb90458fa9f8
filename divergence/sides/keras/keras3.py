"""What we need of Keras 3, with every private name of it that a pass uses."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np

from divergence.numerics.formats import Array, format_of
from divergence.sides.keras import backends
from divergence.sides.keras.backends import Backend, Tensor
from divergence.sides.patching import patched

Layer = Any


@dataclass(eq=False)
class Cell:
    """One variable, and the places that hold its value. For a pass, our own tensors are put there."""

    name: str
    variable: Any
    places: list[tuple[Any, Any]]  # each a dict or list, with a key
    is_seed: bool = False

    def get(self) -> Any:
        holder, key = self.places[0]
        return holder[key]

    def set(self, value: Any) -> None:
        for holder, key in self.places:
            kind: Any = list if isinstance(holder, list) else dict  # past Keras's tracking
            kind.__setitem__(holder, key, value)


def attributes(layer: Layer) -> dict[str, Any]:
    """To change a layer past Keras's tracking of what is assigned to it."""
    return layer.__dict__


def plain_name(name: str) -> str:
    """Without the numbers that Keras adds as it goes, and TensorFlow's scopes."""
    return re.sub(r"(_\d+)?(:\d+)?$", "", name.rpartition("/")[2])


class Keras3:
    def __init__(self, package: str) -> None:
        self.keras: Any = sys.modules[package]
        self.backend: Backend = backends.named(self.keras.backend.backend())

    def source(self, module: str) -> Any:
        return importlib.import_module(f"{self.keras.__name__}.src.{module}")

    def children(self, layer: Layer) -> list[Layer]:
        inner = layer._flatten_layers(include_self=False, recursive=False)
        return [child for child in inner if child is not getattr(layer, "_functional", None)]

    def family(self, layer: Layer) -> list[Layer]:
        return list(layer._flatten_layers())

    def cells(self, layer: Layer) -> Iterator[Cell]:
        """A layer's own variables."""
        seeds = {id(generator.state): generator.state for generator in layer._seed_generators}
        for variable in (*layer._trainable_variables, *layer._non_trainable_variables, *seeds.values()):
            yield Cell(
                plain_name(variable.name), variable, [(vars(variable), "_value")], id(variable) in seeds
            )

    def bystanders(self, model: Layer) -> Iterator[Cell]:
        """Variables that a pass may change though they are not the model's: metrics, and the global seed."""
        for variable in getattr(model, "metrics_variables", ()):
            yield Cell("metric", variable, [(vars(variable), "_value")])
        if generator := self.source("backend.common.global_state").get_global_attribute(
            "global_seed_generator"
        ):
            yield Cell("global seed", generator.state, [(vars(generator.state), "_value")], is_seed=True)

    def is_trainable(self, layer: Layer, cell: Cell) -> bool:
        return bool(layer.trainable and cell.variable.trainable)

    def holding(self, cell: Cell, tensor: Tensor, layer: Layer) -> Any:
        """What to put in a cell of `layer` for these values."""
        return tensor

    @contextmanager
    def variables_as_tensors(self, cells: list[Cell], dtypes: dict[Cell, str]) -> Iterator[None]:
        """Let variables hold plain tensors of these dtypes. To assign to one then replaces its tensor."""
        ours, kind = {id(cell.variable): cell for cell in cells}, self.keras.Variable
        assign, detached = kind._direct_assign, self.backend.detached

        def replace(variable: Any, value: Tensor) -> None:
            if (cell := ours.get(id(variable))) is None:
                assign(variable, value)
            elif variable.trainable:  # its gradient still reaches the weight
                cell.set(detached(value) + (cell.get() - detached(cell.get())))
            else:
                cell.set(detached(value))

        with ExitStack() as stack:
            stack.enter_context(patched(kind, "_direct_assign", replace))
            for cell, dtype in dtypes.items():
                if format_of(dtype):
                    stack.enter_context(patched(cell.variable, "_dtype", dtype))
            yield

    def set_policy(self, layer: Layer, name: str) -> None:
        attributes(layer)["_dtype_policy"] = self.keras.DTypePolicy(name)

    def has_float_policy(self, layer: Layer) -> bool:
        return bool(format_of(layer.compute_dtype)) and not getattr(layer, "quantization_mode", None)

    @contextmanager
    def in_float64(self, layers: list[Layer]) -> Iterator[None]:
        """Keras narrows float64 as it promotes types, and a functional model casts its inputs."""
        with ExitStack() as stack:
            stack.enter_context(patched(self.source("backend.config"), "_FLOATX", "float64"))
            narrowed = self.source("backend.common.dtypes").BIT64_TO_BIT32_DTYPE
            stack.enter_context(patch.dict(narrowed, float64="float64", complex128="complex128"))
            for layer in layers:
                for given in getattr(getattr(layer, "_functional", None) or layer, "_inputs", None) or ():
                    if format_of(given.dtype):
                        stack.enter_context(patched(given, "_dtype", "float64"))
            yield

    def without_cudnn(self, layer: Layer) -> None:
        if "use_cudnn" in vars(layer):
            attributes(layer)["use_cudnn"] = False

    def mask_of(self, tensor: Tensor) -> Tensor | None:
        return self.source("backend.common.masking").get_keras_mask(tensor)

    def set_mask(self, tensor: Tensor, mask: Tensor) -> None:
        self.source("backend.common.masking").set_keras_mask(tensor, mask)

    def added_losses(self, layer: Layer) -> list[Tensor]:
        """The list itself, to which `add_loss` appends."""
        return layer._losses

    def input_structure(self, model: Layer) -> Any:
        """The inputs that a model declares, nested as it takes them. None for a subclass."""
        return getattr(getattr(model, "_functional", None) or model, "_inputs_struct", None)

    def readers(self, given: Any) -> list[Any]:
        """What a declared input goes to."""
        return [node.operation for node in given._keras_history.operation._outbound_nodes]

    def built_shape(self, model: Layer) -> Any:
        return next(iter((getattr(model, "_build_shapes_dict", None) or {}).values()), None)

    def is_building(self) -> bool:
        """Whether Keras is calling layers to find shapes or to trace them."""
        is_stateless = self.source("backend.common.stateless_scope").in_stateless_scope()
        return is_stateless or self.source("backend.common.symbolic_scope").in_symbolic_scope()

    def compiles(self, model: Layer) -> bool:
        """Whether the model's `predict` goes through XLA."""
        return self.backend.NAME != "torch" and bool(getattr(model, "jit_compile", False))

    def set_compiles(self, model: Layer, on: bool) -> None:
        attributes(model)["_jit_compile"] = on

    def fit_sets_training(self, model: Layer) -> bool:
        return model._call_has_training_arg

    def batches_per_step(self, model: Layer) -> int:
        return int(model.steps_per_execution or 1)

    def optimizer_steps(self) -> list[tuple[type, str]]:
        """The methods through which every step of an optimizer goes."""
        return [(self.source("optimizers.base_optimizer").BaseOptimizer, "apply")]

    def runs_eagerly(self) -> bool:
        return not self.is_building() and self.backend.is_concrete(
            self.backend.from_array(Array.of(np.zeros(1, "float32")))
        )

    def loss(self, model: Layer, x: Any, y: Any, result: Any, weights: Any, train: bool) -> Tensor:
        return model._compute_loss(x=x, y=y, y_pred=result, sample_weight=weights, training=train)

    def variable(self, tensor: Tensor, dtype: str, name: str) -> Any:
        return self.keras.Variable(tensor, dtype=dtype, name=name)

    def value(self, variable: Any) -> Tensor:
        return variable.value

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return self.keras.ops.cast(tensor, dtype)

    def where(self, condition: Tensor, tensor: Tensor) -> Tensor:
        """The tensor where the condition holds, and zero elsewhere."""
        return self.keras.ops.where(condition, tensor, self.keras.ops.zeros_like(tensor))

    def mean(self, tensor: Tensor) -> Tensor:
        return self.keras.ops.mean(tensor)

    def flatten(self, structure: Any) -> list[Any]:
        return self.keras.tree.flatten(structure)

    def pack(self, structure: Any, parts: list[Any]) -> Any:
        return self.keras.tree.pack_sequence_as(structure, parts)
