"""Finds each step of `predict`, `evaluate` and `fit`, and its batch. The step itself is left as it is."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from divergence.sides.keras.keras2 import Keras2
from divergence.sides.keras.keras3 import Keras3, Layer, attributes
from divergence.sides.patching import patched

Kind = Literal["predict", "test", "train"]


@dataclass
class KerasStep:
    model: Layer
    kind: Kind
    api: Keras3
    args: tuple[Any, ...]  # of Keras's own function; the last holds the batch, and on JAX the first the state
    result: Any = None

    def batch(self) -> Any:
        """Take the batch out of the arguments, and put in its place something that gives it again."""
        source = self.args[-1]
        if isinstance(source, list):
            return source[0]
        batch = next(source)
        if isinstance(self.api, Keras2):  # of the same type, or Keras would trace its step again
            dataset = sys.modules["tensorflow"].data.Dataset
            again = iter(dataset.from_generator(lambda: iter([batch]), output_signature=source.element_spec))
        else:
            again = iter([batch])
        self.args = (*self.args[:-1], again)
        return batch

    def why_unseen(self) -> str | None:
        if self.api.batches_per_step(self.model) > 1:
            return "it takes several batches at once; compile it with steps_per_execution=1"
        if getattr(getattr(self.model, "distribute_strategy", None), "num_replicas_in_sync", 1) > 1:
            return "it is spread over several devices; run it on one"
        return None

    @property
    def outcome(self) -> Any:
        """The predictions, or the logs."""
        return self.result[0] if self.api.backend.NAME == "jax" else self.result

    @contextmanager
    def variables_filled(self) -> Iterator[None]:
        """On JAX, the variables are empty during a loop, and their values travel with the step."""
        if self.api.backend.NAME != "jax":
            yield
            return
        model, state = self.model, self.args[0] if self.result is None else self.result[1]
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.optimizer.variables] if self.kind == "train" else []
        with ExitStack() as stack:
            for variables, held in zip(groups, state):
                for variable, value in zip(variables, held):
                    stack.enter_context(patched(variable, "_value", value))
            yield


class KerasStepListener(Protocol):
    def step(self, step: KerasStep, run: Callable[[], None]) -> None:
        """`run` takes the step, and fills in its result."""


@contextmanager
def steps_routed(api: Keras3, listener: KerasStepListener) -> Iterator[None]:
    """Keras makes one function for each kind of step, and asks for it again as each loop begins."""
    wrapped: list[tuple[weakref.ref[Any], str, Any, Any]] = []

    def routed(model: Layer, kind: Kind, function: Callable[..., Any]) -> Callable[..., Any]:
        reference = weakref.ref(model)

        def take(*args: Any) -> Any:
            step = KerasStep(reference(), kind, api, args)
            listener.step(step, lambda: setattr(step, "result", function(*step.args)))
            return step.result

        return _Routed(take, function)

    def making(kind: Kind) -> Callable[..., Any]:
        make, name = getattr(api.keras.Model, f"make_{kind}_function"), f"{kind}_function"

        @functools.wraps(make)
        def make_routed(model: Layer, *args: Any, **kwargs: Any) -> Any:
            make(model, *args, **kwargs)
            if not isinstance(function := getattr(model, name), _Routed):
                attributes(model)[name] = routed(model, kind, function)
                wrapped.append((weakref.ref(model), name, attributes(model)[name], function))
            return getattr(model, name)

        return make_routed

    with ExitStack() as stack:
        kinds: tuple[Kind, ...] = ("predict", "test", "train")
        for kind in kinds:
            stack.enter_context(patched(api.keras.Model, f"make_{kind}_function", making(kind)))
        try:
            yield
        finally:
            for reference, name, ours, function in wrapped:
                if (model := reference()) is not None and getattr(model, name) is ours:
                    attributes(model)[name] = function


class _Routed:
    """Keras's function with our listener around it. Its other attributes are still Keras's."""

    def __init__(self, take: Callable[..., Any], function: Callable[..., Any]) -> None:
        self._take, self._function = take, function

    def __call__(self, *args: Any) -> Any:
        return self._take(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_function"], name)
