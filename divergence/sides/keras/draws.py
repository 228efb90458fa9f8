"""Stands in for the random functions that layers call, so that each draw is recorded and can be shared."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from divergence.numerics import seeded
from divergence.numerics.formats import Array
from divergence.sides.keras import values
from divergence.sides.keras.backends import Tensor
from divergence.sides.keras.keras2 import Keras2
from divergence.sides.keras.keras3 import Keras3
from divergence.sides.patching import patched

# Is given a function that draws from a key. It gives the values to go on with.
Draw = Callable[[Callable[[str], Array]], Array]
_OF_KERAS = (
    "dropout", "normal", "uniform", "randint", "truncated_normal", "categorical", "shuffle", "gamma", "beta",
    "binomial",
)  # fmt: skip


class Draws:
    """Without `shared`, Keras's own generators draw. TensorFlow's cannot be rewound, so they never do."""

    def __init__(self, api: Keras3, draw: Draw, shared: bool) -> None:
        self._api, self._backend, self._draw, self._shared = api, api.backend, draw, shared
        self._thread, self._is_drawing = threading.get_ident(), False

    def _functions(self) -> Iterator[tuple[Any, str, bool]]:
        """Where each one is, its name, and whether its draws are shared."""
        if not isinstance(self._api, Keras2):
            yield from ((self._api.source("backend").random, name, self._shared) for name in _OF_KERAS)
        if self._backend.NAME == "tensorflow":
            for tf in (sys.modules["tensorflow"], sys.modules["tensorflow"].compat.v2):
                yield tf.nn, "dropout", True
                yield from ((tf.random, name, True) for name in ("normal", "uniform", "truncated_normal"))
                yield from ((tf.random, name, False) for name in ("stateless_normal", "stateless_uniform"))
            yield sys.modules["tensorflow.python.ops.random_ops"], "random_uniform", True  # for tf.image

    def _stand_ins(self) -> Iterator[tuple[Any, str, Callable[..., Tensor]]]:
        for holder, name, shared in self._functions():
            yield holder, name, self._stand_in(getattr(holder, name), name.removeprefix("random_"), shared)
        if self._backend.NAME == "torch":
            from divergence.sides.keras import torch_draws

            yield from torch_draws.stand_ins(functools.partial(self._recorded, shared=self._shared))

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._api.without_unused_draws())
            for holder, name, function in self._stand_ins():
                stack.enter_context(patched(holder, name, function))
            yield

    def _stand_in(self, real: Callable[..., Tensor], name: str, shared: bool) -> Callable[..., Tensor]:
        @functools.wraps(real)
        def function(*args: Any, **kwargs: Any) -> Tensor:
            if self._is_passed_over():
                return real(*args, **kwargs)
            bound = inspect.signature(real).bind(*args, **kwargs)
            bound.apply_defaults()
            return self._recorded(name, real, dict(bound.arguments), shared)

        return self._backend.untraced(function)

    def _is_passed_over(self) -> bool:
        """Whether a draw is part of one that is being recorded, or is another thread's."""
        return self._is_drawing or threading.get_ident() != self._thread

    def _recorded(
        self, name: str, real: Callable[..., Tensor], given: dict[str, Any], shared: bool
    ) -> Tensor:
        if self._is_passed_over():
            return real(**given)
        with patched(self, "_is_drawing", True):
            if name.startswith("stateless_"):
                return self._stateless(real, name.removeprefix("stateless_"), given)
            if name == "dropout":
                return self._dropout(real, given, shared)
            if name in ("normal", "uniform") and "int" not in str(given["dtype"]):
                return self._scaled(real, name, given, shared)
            return self._whole(real, name, given, shared)

    def _drawn(self, from_key: Callable[[str], np.ndarray] | None, own: Callable[[], Tensor]) -> Tensor:
        with self._backend.eagerly():
            array = self._draw(
                lambda key: Array.of(from_key(key)) if from_key else self._backend.to_array(own())
            )
        return self._backend.from_array(array)

    def _sizes(self, shape: Any) -> list[Any]:
        """As numbers. In a compiled function, TensorFlow hands them over as tensors."""

        def known(value: Any) -> Any:
            is_symbolic = self._backend.NAME == "tensorflow" and self._backend.is_tensor(value)
            return sys.modules["tensorflow"].get_static_value(value) if is_symbolic else value

        return [None if size is None else int(known(size)) for size in known(shape)]

    def _dropout(self, real: Callable[..., Tensor], given: dict[str, Any], shared: bool) -> Tensor:
        name = "inputs" if "inputs" in given else "x"
        x, rate = given[name], given["rate"]
        if not self._backend.is_tensor(x):  # a variable
            x = self._api.cast(x * 1, x.dtype)
        if not isinstance(rate, int | float):
            rate = float(rate)
        if rate in (0, 1):
            return real(**given)
        wanted = [None] * len(x.shape) if given["noise_shape"] is None else self._sizes(given["noise_shape"])
        sizes = list(x.shape)[len(x.shape) - len(wanted) :]
        shape = [size if each is None else each for each, size in zip(wanted, sizes)]
        noise_shape = None if given["noise_shape"] is None else shape
        # torch's own dropout lays out its mask and its result like its input, and draws in that order.
        keeps_strides = self._backend.NAME == "torch" and noise_shape is None

        def own() -> Tensor:
            if keeps_strides:
                ones = sys.modules["torch"].ones_like(x)
            else:
                ones = self._backend.from_array(Array.rounded(np.ones(shape), values.dtype_name(x)))
            return real(**{**given, name: ones, "noise_shape": noise_shape}) > 0

        kept = self._drawn((lambda key: seeded.uniform(key, shape) < 1 - rate) if shared else None, own)
        dropped = self._api.where(kept, x / (1 - rate))
        return sys.modules["torch"].empty_like(x).copy_(dropped) if keeps_strides else dropped

    def _scaled(self, real: Callable[..., Tensor], name: str, given: dict[str, Any], shared: bool) -> Tensor:
        """A standard draw is recorded, so that gradients still reach a mean or a deviation."""
        shape, dtype = self._sizes(given["shape"]), given["dtype"] or self._api.keras.backend.floatx()
        if name == "normal":
            start, scale, standard = given["mean"], given["stddev"], {"mean": 0.0, "stddev": 1.0}
        else:
            end = 1.0 if given["maxval"] is None else given["maxval"]
            start, scale, standard = given["minval"], end - given["minval"], {"minval": 0.0, "maxval": 1.0}
        from_key = functools.partial(seeded.normal if name == "normal" else seeded.uniform, shape=shape)
        drawn = self._drawn(
            from_key if shared else None, lambda: real(**{**given, **standard, "shape": shape})
        )
        return self._api.cast(drawn, dtype) * scale + start

    def _stateless(self, real: Callable[..., Tensor], name: str, given: dict[str, Any]) -> Tensor:
        """Its seed decides, but so does its dtype. Sides that share their draws all take float32's."""
        if "int" in str(given["dtype"]) or not self._api.runs_eagerly():
            return real(**given)
        drawing = (lambda **own: real(**{**own, "dtype": "float32"})) if self._shared else real
        return self._scaled(drawing, name, given, shared=False)

    def _whole(self, real: Callable[..., Tensor], name: str, given: dict[str, Any], shared: bool) -> Tensor:
        """Any other distribution. Those with no keyed form draw their own, and a guided pass shares that."""
        if name == "shuffle":
            return self._shuffled(real, given, shared)

        def integers(key: str) -> np.ndarray:
            return seeded.integers(
                key, self._sizes(given["shape"]), int(given["minval"]), int(given["maxval"])
            )

        def truncated(key: str) -> np.ndarray:
            return (
                np.fmod(seeded.normal(key, self._sizes(given["shape"])), 2) * given["stddev"] + given["mean"]
            )

        def categories(key: str) -> np.ndarray:
            logits = self._backend.to_array(given["logits"]).wide()[:, None]
            noise = seeded.uniform(key, (len(logits), given["num_samples"], logits.shape[-1]))
            return (logits - np.log(-np.log(noise))).argmax(-1)

        keyed = {
            "randint": integers,
            "uniform": integers,
            "truncated_normal": truncated,
            "categorical": categories,
        }
        drawn = self._drawn(keyed.get(name) if shared else None, lambda: real(**given))
        return self._api.cast(drawn, given["dtype"] or self._api.keras.backend.floatx())

    def _shuffled(self, real: Callable[..., Tensor], given: dict[str, Any], shared: bool) -> Tensor:
        ops, count = self._api.keras.ops, given["x"].shape[given["axis"]]
        order = self._drawn(
            (lambda key: seeded.uniform(key, [count]).argsort(kind="stable").astype("int32"))
            if shared
            else None,
            lambda: real(ops.arange(count), seed=given["seed"]),
        )
        return ops.take(given["x"], order, axis=given["axis"])
