"""The optimizer and loss of `--steps`, from Keras's own."""

from __future__ import annotations

import ast
from contextlib import ExitStack
from typing import Any

import numpy as np

from divergence.errors import DivergenceError, summary
from divergence.numerics import seeded
from divergence.numerics.formats import Array, format_of
from divergence.sides.keras import values
from divergence.sides.keras.backends import Tensor
from divergence.sides.keras.keras3 import Keras3
from divergence.sides.keras.passes import Loss
from divergence.sides.keras.values import Tensors
from divergence.sides.loading.code import resolve
from divergence.sides.taped.program import Values
from divergence.spec import SideSpec, Training

_LOSSES = ("auto", "model", "mse", "l1", "bce", "bce_logits", "cross_entropy", "nll")


def options_of(optimizer: Any) -> dict[str, str]:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # what scales the loss wraps another
    rate = optimizer.learning_rate  # a variable, or the current value of a schedule
    rate = float(rate.numpy() if hasattr(rate, "assign") else rate)
    config = {**optimizer.get_config(), "learning_rate": float(f"{rate:.7g}")}
    plain = {
        name: repr(value) for name, value in config.items() if isinstance(value, bool | int | float | None)
    }
    plain.pop("jit_compile", None)  # Keras 2 sets it wherever there is a GPU
    return {"type": type(optimizer).__name__, **plain}


class KerasOptimizer:
    """Keeps its own variables, so the model's are never written."""

    def __init__(self, api: Keras3, side: SideSpec, training: Training) -> None:
        self._api, self._side, self._training = api, side, training
        self._variables: list[Any] = []
        with api.backend.applied(side):
            self._optimizer = self._made()

    def _made(self) -> Any:
        training, optimizers = self._training, self._api.keras.optimizers
        name, *pairs = training.optimizer.split("+")
        kinds = {
            key.lower(): getattr(optimizers, key)
            for key in dir(optimizers)
            if key[0].isupper() and not key.endswith("Optimizer")
        }
        if name.lower() not in kinds:
            raise DivergenceError(f"Keras has no optimizer {name!r}. Use one of: {', '.join(sorted(kinds))}.")
        try:
            words = dict(pair.split("=") for pair in pairs)
            given = {
                key: word == "on" if word in ("on", "off") else ast.literal_eval(word)
                for key, word in words.items()
            }
            return kinds[name.lower()](
                **{"learning_rate": training.lr, "global_clipnorm": training.clip, **given}
            )
        except (ValueError, TypeError, SyntaxError) as error:
            raise DivergenceError(
                f"--optimizer {training.optimizer} failed ({summary(error)}). "
                "Write it with Keras's options, as in sgd+momentum=0.9+nesterov=on."
            ) from None

    def options(self) -> dict[str, str]:
        return options_of(self._optimizer)

    def step(self, weights: Values, gradients: Values, check: bool) -> tuple[Values, Values]:
        api = self._api
        with ExitStack() as stack:
            stack.enter_context(api.backend.applied(self._side))
            if self._side.get("dtype") == "float64":
                stack.enter_context(api.in_float64([]))
            self._variables = self._variables or self._built(self._optimizer, weights)
            before = [api.backend.to_array(api.value(variable)) for variable in self._optimizer.variables]
            new = self._applied(self._optimizer, self._variables, weights, gradients)
        if not check:
            return new, {}
        with api.backend.applied(SideSpec().changed("dtype", "float64")), api.in_float64([]):
            wide = [
                {slot: array.cast("float64") for slot, array in each.items()} for each in (weights, gradients)
            ]
            shadow = self._made()
            shadow.learning_rate = float(api.backend.to_array(api.value(self._optimizer.learning_rate)).data)
            variables = self._built(shadow, wide[0])
            for variable, array in zip(shadow.variables, before):
                variable.assign(api.backend.from_array(array.cast(values.dtype_name(variable))))
            return new, self._applied(shadow, variables, *wide)

    def _built(self, optimizer: Any, weights: Values) -> list[Any]:
        variables = [
            self._api.variable(self._api.backend.from_array(array), array.dtype, f"weight_{number}")
            for number, array in enumerate(weights.values())
        ]
        optimizer.build(variables)
        return variables

    def _applied(self, optimizer: Any, variables: list[Any], weights: Values, gradients: Values) -> Values:
        backend = self._api.backend
        for variable, array in zip(variables, weights.values()):
            variable.assign(backend.from_array(array))
        with backend.without_gradients():
            optimizer.apply_gradients(
                [(backend.from_array(gradients[s]), v) for s, v in zip(weights, variables)]
            )
        return {
            slot: backend.to_array(self._api.value(variable)) for slot, variable in zip(weights, variables)
        }


def make_loss(api: Keras3, training: Training) -> Loss:
    name, losses = training.loss, api.keras.losses
    if ":" in name:
        own = resolve(name)
        own = own() if isinstance(own, type) else own
        if isinstance(own, losses.Loss):  # Keras's take the targets first
            return lambda _, result, targets: own(targets.get(""), result)
        return lambda _, result, targets: api.mean(own(result, targets.get("")))
    if name not in _LOSSES:
        raise DivergenceError(f"There is no loss {name!r}. Use {', '.join(_LOSSES)} or file.py:name.")

    def loss(_: Any, result: Any, given: Tensors) -> Tensor:
        outputs = {p: t for p, t in values.split(api, result)[1].items() if format_of(values.dtype_name(t))}
        if not outputs:
            raise DivergenceError(
                "No output of the model has a gradient, so it cannot be trained. Drop --steps."
            )
        output = outputs.get("loss", outputs.get("logits", next(iter(outputs.values()))))
        dtype, targets = "float64" if values.dtype_name(output) == "float64" else "float32", given.get("")
        if name == "model" or (name == "auto" and targets is None and not len(output.shape)):
            return api.mean(api.cast(output, dtype))
        output = api.cast(outputs.get("logits", output), dtype)
        return api.mean(_elementwise(api, name, output, targets))

    return loss


def _elementwise(api: Keras3, name: str, output: Tensor, targets: Tensor | None) -> Tensor:
    backend, losses, shape = api.backend, api.keras.losses, tuple(output.shape)
    classes = name in ("cross_entropy", "nll")
    if targets is not None:
        wanted = backend.to_array(targets).values()
    else:
        wanted = (
            seeded.integers("targets", shape[:-1], 0, shape[-1])
            if classes
            else seeded.uniform("targets", shape)
        )
    are_ids = wanted.dtype.kind in "iu" and wanted.size != np.prod(shape)
    if are_ids and (classes or name == "auto"):
        wanted = np.eye(shape[-1])[wanted.reshape(shape[:-1])]
    y = backend.from_array(Array.rounded(wanted.reshape(shape), values.dtype_name(output)))
    if name == "nll":
        return y * output * -shape[-1]
    if name == "cross_entropy" or (name == "auto" and are_ids):
        scores = backend.to_array(output).values()  # a Keras model often ends in its softmax
        are_probabilities = scores.min() >= 0 and np.allclose(scores.sum(-1), 1, atol=0.05)
        return losses.categorical_crossentropy(y, output, from_logits=not are_probabilities)
    if name in ("bce", "bce_logits"):
        return losses.binary_crossentropy(y, output, from_logits=name == "bce_logits")
    return abs(output - y) if name == "l1" else (output - y) * (output - y)
