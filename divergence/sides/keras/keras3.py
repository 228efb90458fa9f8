"""What we need of Keras 3, with every private name of it that a pass uses."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np

from divergence.numerics.formats import Array, format_of
from divergence.sides.keras import backends
from divergence.sides.keras.backends import Backend, Tensor
from divergence.sides.keras.cells import GeneratorCell, Place, WeightCell, held_by, plain_name
from divergence.sides.patching import patched

Layer = Any
_FLOAT32_GEOMETRY = ("RandomRotation", "RandomHeight", "RandomWidth", "RandAugment", "AugMix")
_GLOBAL_SEED = "global_seed_generator"


def attributes(layer: Layer) -> dict[str, Any]:
    """To change a layer past Keras's tracking of what is assigned to it."""
    return layer.__dict__


def _cell(name: str, variable: Any, trainable: bool = False, is_seed: bool = False) -> WeightCell:
    return WeightCell(name, variable, [(vars(variable), ("_value",))], trainable, is_seed)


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

    def is_of_keras(self, layer: Layer) -> bool:
        return type(layer).__module__.partition(".")[0] == self.keras.__name__

    def cells(self, layer: Layer) -> Iterator[WeightCell]:
        """A layer's own variables, also those that Keras does not track, such as an RNN's states."""
        tracked = {id(v): v for v in (*layer._trainable_variables, *layer._non_trainable_variables)}
        seeds = {id(generator.state): generator.state for generator in layer._seed_generators}
        held = {id(variable): variable for variable, _ in held_by(layer, self.keras.Variable)}
        for key, variable in {**tracked, **seeds, **held}.items():
            yield _cell(
                plain_name(variable.name), variable, key in tracked and variable.trainable, key in seeds
            )
        if self.backend.NAME == "tensorflow" and not self.is_of_keras(layer):
            for variable, places in self._tensorflow_variables(layer).values():
                yield WeightCell(places[0][1][0], variable, places)

    def _tensorflow_variables(self, layer: Layer) -> dict[int, tuple[Any, list[Place]]]:
        found: dict[int, tuple[Any, list[Place]]] = {}
        for variable, place in held_by(layer, sys.modules["tensorflow"].Variable):
            found.setdefault(id(variable), (variable, []))[1].append(place)
        return found

    def bystanders(self, model: Layer) -> Iterator[WeightCell]:
        """Variables that a pass may change though they are not the model's: metrics, and global seeds."""
        for variable in getattr(model, "metrics_variables", ()):
            yield _cell("metric", variable)
        if generator := self.source("backend.common.global_state").get_global_attribute(_GLOBAL_SEED):
            yield _cell("global seed", generator.state, is_seed=True)
        if self.backend.NAME == "torch":  # a Dropout with no seed of its own draws from these
            torch = sys.modules["torch"]
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                yield GeneratorCell(f"generator {generator.device}", generator, [], is_seed=True)

    @contextmanager
    def own_generators(self, layers: list[Layer]) -> Iterator[None]:
        """Keep a pass from Keras's generators that are no cells. The global one is made on first use."""
        state = self.source("backend.common.global_state")
        before = state.get_global_attribute(_GLOBAL_SEED)
        try:
            yield
        finally:
            state.set_global_attribute(_GLOBAL_SEED, before)

    def without_unused_draws(self) -> AbstractContextManager[None]:
        """An RNN draws its dropout masks in inference too, where Keras's own cells never apply them."""
        rnn, cell = self.keras.layers.RNN, self.source("layers.rnn.dropout_rnn_cell").DropoutRNNCell
        call = rnn.call

        @functools.wraps(call)
        def call_without_masks(layer: Layer, *args: Any, **kwargs: Any) -> Any:
            is_inference = len(args) == 1 and kwargs.get("training") in (None, False)
            if not is_inference or not all(map(self.is_of_keras, self.family(layer))):
                return call(layer, *args, **kwargs)
            with patched(cell, "_create_dropout_mask", lambda *_: None):
                return call(layer, *args, **kwargs)

        return patched(rnn, "call", self.backend.untraced(call_without_masks))

    def holding(self, cell: WeightCell, tensor: Tensor, layer: Layer) -> Any:
        """What to put in a cell of `layer` for these values."""
        if isinstance(cell.variable, self.keras.Variable):
            return tensor
        return sys.modules["tensorflow"].Variable(tensor, trainable=False)

    @contextmanager
    def variables_as_tensors(self, cells: list[WeightCell], dtypes: dict[WeightCell, str]) -> Iterator[None]:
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
                if format_of(dtype) and isinstance(cell.variable, kind):
                    stack.enter_context(patched(cell.variable, "_dtype", dtype))
            yield

    def set_policy(self, layer: Layer, name: str) -> None:
        attributes(layer)["_dtype_policy"] = self.keras.DTypePolicy(name)
        self._cast_constants(layer)

    def _cast_constants(self, layer: Layer) -> None:
        """A built-in layer, such as Normalization, makes them in the dtype that it is built with."""
        for name, value in list(vars(layer).items()) if self.is_of_keras(layer) else ():
            if self.backend.is_tensor(value) and "float" in str(value.dtype):
                attributes(layer)[name] = self.cast(value, layer.compute_dtype)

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
            self._keep_float32_geometry(layers, "backend.config")
            yield

    def _keep_float32_geometry(self, layers: list[Layer], config: str) -> None:
        """On TensorFlow, these mix draws of the default dtype with sizes in float32."""
        for layer in layers if self.backend.NAME == "tensorflow" else ():  # the pass puts them back
            if any(kind.__name__ in _FLOAT32_GEOMETRY for kind in type(layer).__mro__):
                in_float32 = patched(self.source(config), "_FLOATX", "float32")
                attributes(layer)["call"] = self.backend.untraced(in_float32(layer.call))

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

    def looped_parts(self, layer: Layer) -> set[int]:
        """The ids of the layers in this one that are called for each time step."""
        kinds = self.keras.layers.RNN, self.keras.layers.TimeDistributed
        loops = (member for member in self.family(layer) if isinstance(member, kinds))
        return {id(part) for loop in loops for part in self.family(loop)[1:]}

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

    def build_step(self) -> tuple[type, str]:
        """The method through which a layer's call builds it."""
        return self.keras.layers.Layer, "_maybe_build"

    def runs_eagerly(self) -> bool:
        return not self.is_building() and self.backend.is_concrete(
            self.backend.from_array(Array.of(np.zeros(1, "float32")))
        )

    def loss(self, model: Layer, x: Any, y: Any, result: Any, weights: Any, train: bool) -> Tensor:
        return model._compute_loss(x=x, y=y, y_pred=result, sample_weight=weights, training=train)

    def variable(self, tensor: Tensor, dtype: str, name: str) -> Any:
        return self.keras.Variable(tensor, dtype=dtype, name=name)

    def is_variable(self, value: Any) -> bool:
        return isinstance(value, self.keras.Variable)

    def value(self, variable: Any) -> Tensor:
        return variable.value

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return self.keras.ops.cast(tensor, dtype)

    def where(self, condition: Tensor, tensor: Tensor) -> Tensor:
        """The tensor where the condition holds, and zero elsewhere."""
        return self.keras.ops.where(condition, tensor, self.keras.ops.zeros_like(tensor))

    def mean(self, tensor: Tensor) -> Tensor:
        return self.keras.ops.mean(tensor)

    def sum(self, tensor: Tensor) -> Tensor:
        return self.keras.ops.sum(tensor)

    def flatten(self, structure: Any) -> list[Any]:
        return self.keras.tree.flatten(structure)

    def pack(self, structure: Any, parts: list[Any]) -> Any:
        return self.keras.tree.pack_sequence_as(structure, parts)
