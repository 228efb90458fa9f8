"""The same for Keras 2, which is installed as tf_keras."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from divergence.sides.keras.backends import Tensor
from divergence.sides.keras.cells import WeightCell, plain_name
from divergence.sides.keras.keras3 import Keras3, Layer, attributes
from divergence.sides.patching import patched


def _fused_batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor = None,
    variance: Tensor = None,
    epsilon: float = 0.001,
    data_format: str = "NHWC",
    is_training: bool = True,
    exponential_avg_factor: Any = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """TensorFlow's op has no float64 kernel. Unlike Keras's plain path, it keeps an unbiased variance."""
    tf = sys.modules["tensorflow"]
    channels = 1 if data_format.startswith("NC") else len(x.shape) - 1
    axes = [axis for axis in range(len(x.shape)) if axis != channels]
    used = tf.nn.moments(x, axes) if is_training else (mean, variance)
    shaped = (tf.reshape(each, [-1] + [1] * (len(x.shape) - 1 - channels)) for each in (*used, offset, scale))
    y = tf.nn.batch_normalization(x, *shaped, max(epsilon, 1.001e-5))
    if not is_training:
        return y, mean, variance
    count = x.shape.num_elements() // x.shape[channels]
    new = used[0], used[1] * (count / max(count - 1, 1))
    if mean is None or exponential_avg_factor is None:
        return y, *new
    factor = tf.cast(exponential_avg_factor, x.dtype)
    return y, (1 - factor) * mean + factor * new[0], (1 - factor) * variance + factor * new[1]


class Keras2(Keras3):
    """Its layers hold TensorFlow's variables themselves, so our tensors take their place as attributes."""

    def __init__(self, package: str) -> None:
        super().__init__(package)
        self._tf: Any = sys.modules["tensorflow"]

    def children(self, layer: Layer) -> list[Layer]:
        return [
            child for child in super().children(layer) if not isinstance(child, self.keras.metrics.Metric)
        ]

    def family(self, layer: Layer) -> list[Layer]:
        return [
            member for member in super().family(layer) if not isinstance(member, self.keras.metrics.Metric)
        ]

    def cells(self, layer: Layer) -> Iterator[WeightCell]:
        held, weights = self._tensorflow_variables(layer), set(map(id, layer._trainable_weights))
        states = self.flatten(vars(layer).get("_states"))
        every = (*layer._trainable_weights, *layer._non_trainable_weights, *states)
        for key, variable in {id(v): v for v in every if isinstance(v, self._tf.Variable)}.items():
            if isinstance(layer, self.keras.Model) and not variable.shape and variable.dtype.is_integer:
                continue  # it counts steps
            places = held[key][1] if key in held else [({"variable": variable}, ("variable",))]
            trainable = key in weights and variable.trainable and not variable.dtype.is_integer
            yield WeightCell(plain_name(variable.name), variable, places, trainable)

    def bystanders(self, model: Layer) -> Iterator[WeightCell]:
        for metric in getattr(model, "metrics", ()):
            yield from self.cells(metric)

    @contextmanager
    def own_generators(self, layers: list[Layer]) -> Iterator[None]:
        """Of this type and with no seed, they keep no state and draw from the functions of `tf.random`."""
        kind = self.source("backend").RandomGenerator
        for layer in layers:  # the pass puts their attributes back
            if "_random_generator" in vars(layer):
                attributes(layer)["_random_generator"] = kind(rng_type=kind.RNG_LEGACY_STATEFUL)
        yield

    def without_unused_draws(self) -> AbstractContextManager[None]:
        return nullcontext()

    def holding(self, cell: WeightCell, tensor: Tensor, layer: Layer) -> Any:
        if hasattr(cell.variable, "_should_cast"):  # a weight of a layer in mixed precision
            return self.cast(tensor, layer.compute_dtype)
        if not cell.trainable:
            return self._tf.Variable(tensor, trainable=False)

        def assign(value: Any, **_: Any) -> Tensor:
            """Its gradient still reaches the weight."""
            old, detached = cell.get(), self.backend.detached
            cell.set(self.holding(cell, detached(self.cast(value, old.dtype)) + (old - detached(old)), layer))
            return cell.get()

        tensor.assign = assign
        tensor.assign_add = lambda value, **_: assign(cell.get() + value)
        tensor.assign_sub = lambda value, **_: assign(cell.get() - value)
        return tensor

    @contextmanager
    def variables_as_tensors(self, cells: list[WeightCell], dtypes: dict[WeightCell, str]) -> Iterator[None]:
        yield

    def set_policy(self, layer: Layer, name: str) -> None:
        policy = self.keras.mixed_precision.Policy(name)
        attributes(layer).update(
            _dtype_policy=policy, _compute_dtype_object=self._tf.as_dtype(policy.compute_dtype)
        )
        self._cast_constants(layer)
        if isinstance(layer, self.source("layers.core.tf_op_layer").TFOpLambda):
            attributes(layer)["function"] = self._with_operands_in(policy.compute_dtype, layer.function)

    def _with_operands_in(self, dtype: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """An op such as `+` casts nothing, so a model's input would meet other layers' results as it is."""

        def cast(value: Any) -> Any:
            is_float = self.backend.is_tensor(value) and value.dtype.is_floating
            return self.cast(value, dtype) if is_float else value

        def with_cast_operands(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = self._tf.nest.map_structure(cast, (args, kwargs))
            return function(*args, **kwargs)

        return self.backend.untraced(with_cast_operands)

    @contextmanager
    def in_float64(self, layers: list[Layer]) -> Iterator[None]:
        def keeping_float64(conform: Callable[..., Tensor]) -> Callable[..., Tensor]:
            def conformed(tensor: Tensor, ref_input: Any) -> Tensor:
                is_wide = getattr(tensor, "dtype", None) == "float64" and ref_input.dtype.is_floating
                return tensor if is_wide else conform(tensor, ref_input)

            return conformed

        for layer in layers:  # the pass puts their attributes back
            if hasattr(layer, "_conform_to_reference_input"):
                attributes(layer)["_conform_to_reference_input"] = keeping_float64(
                    layer._conform_to_reference_input
                )
        self._keep_float32_geometry(layers, "backend_config")
        with (
            patched(self.source("backend_config"), "_FLOATX", "float64"),
            patched(self._tf.compat.v2.compat.v1.nn, "fused_batch_norm", _fused_batch_norm),
        ):
            yield

    def without_cudnn(self, layer: Layer) -> None:
        if "_could_use_gpu_kernel" in vars(layer):
            attributes(layer)["_could_use_gpu_kernel"] = False

    def mask_of(self, tensor: Tensor) -> Tensor | None:
        return getattr(tensor, "_keras_mask", None)

    def set_mask(self, tensor: Tensor, mask: Tensor) -> None:
        tensor._keras_mask = mask

    def added_losses(self, layer: Layer) -> list[Tensor]:
        return layer._eager_losses

    def input_structure(self, model: Layer) -> Any:
        return getattr(model, "_nested_inputs", None)

    def readers(self, given: Any) -> list[Any]:
        return [node.layer for node in given._keras_history.layer._outbound_nodes]

    def built_shape(self, model: Layer) -> Any:
        return getattr(model, "_build_input_shape", None)

    def is_building(self) -> bool:
        return False  # it builds on tensors that have no values

    def fit_sets_training(self, model: Layer) -> bool:
        return True

    def optimizer_steps(self) -> list[tuple[type, str]]:
        optimizers = self.keras.optimizers
        return [(optimizers.Optimizer, "apply_gradients"), (optimizers.legacy.Optimizer, "apply_gradients")]

    def loss(self, model: Layer, x: Any, y: Any, result: Any, weights: Any, train: bool) -> Tensor:
        return model.compute_loss(x, y, result, weights)

    def variable(self, tensor: Tensor, dtype: str, name: str) -> Any:
        return self._tf.Variable(tensor, name=name)

    def is_variable(self, value: Any) -> bool:
        return isinstance(value, self._tf.Variable)

    def value(self, variable: Any) -> Tensor:
        return variable.read_value()

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return self._tf.cast(tensor, dtype)

    def where(self, condition: Tensor, tensor: Tensor) -> Tensor:
        return self._tf.where(condition, tensor, self._tf.zeros_like(tensor))

    def mean(self, tensor: Tensor) -> Tensor:
        return self._tf.reduce_mean(tensor)

    def sum(self, tensor: Tensor) -> Tensor:
        return self._tf.reduce_sum(tensor)

    def flatten(self, structure: Any) -> list[Any]:
        return self._tf.nest.flatten(structure)

    def pack(self, structure: Any, parts: list[Any]) -> Any:
        return self._tf.nest.pack_sequence_as(structure, parts)


def of_package(package: str) -> Keras3:
    return (Keras2 if sys.modules[package].__version__.startswith("2.") else Keras3)(package)


def of_model(model: Layer) -> Keras3:
    is_legacy = isinstance(model, getattr(sys.modules.get("tf_keras.layers"), "Layer", ()))
    return of_package("tf_keras" if is_legacy else "keras")
