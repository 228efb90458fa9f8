"""Runs recorded steps on tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx.node import map_aggregate

from divergence.errors import ReplayError
from divergence.sides.torch import internals, tensors
from divergence.sides.torch.recorded.events import CustomBackward, Event, Fetch, RecordedOp, Value
from divergence.sides.torch.recorded.unfused import general_form
from divergence.sides.torch.replay.arithmetic import widen
from divergence.spec import Variant

_aten = torch.ops.aten
# A view that the recorded strides allowed may need a copy under other kernels or another layout.
_RESHAPES = (_aten.view.default, internals.UNSAFE_VIEW)


class Interpreter:
    """`fetch` gives the tensor for a `Fetch`. `tensors` holds what has been made so far."""

    def __init__(self, variant: Variant, fetch: Callable[[Fetch], torch.Tensor]) -> None:
        self._variant, self._fetch, self._switched = variant, fetch, dict(variant.switches)
        self._changes_dtypes = variant.reference or "dtype" in self._switched
        self.tensors: dict[Value, Any] = {}
        self.source: str | None = None  # the user's line that the latest step came from

    def get(self, value: Value) -> Any:
        if value not in self.tensors:
            raise ReplayError("it uses a value that only its caller has")
        return self.tensors[value]

    def run(self, event: Event) -> None:
        if isinstance(event, RecordedOp):
            self._step(event)
        elif isinstance(event, CustomBackward):
            self._attach(event)
        elif isinstance(event, Fetch) and event.value not in self.tensors:
            if event.obstacle:
                raise ReplayError(event.obstacle)
            with internals.unwatched():
                self.tensors[event.value] = self._fetch(event)

    def _step(self, step: RecordedOp) -> None:
        if step.obstacle:
            raise ReplayError(step.obstacle)
        self.source = step.source
        args, kwargs = map_aggregate((step.args, step.kwargs), self._argument)
        function = self._function(step, args)
        autocast = torch.autocast(*step.autocast) if step.autocast and not self._changes_dtypes else None
        with torch.set_grad_enabled(step.grad), autocast or nullcontext():
            result = function(*args, **kwargs)
        if step.allocates:
            with internals.unwatched():
                result.detach().zero_()  # so that what no op fills is the same in every replay
        self._bind(step.results, result)

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return self.get(argument)
        if self._variant.reference:
            return widen(argument)
        is_float_dtype = isinstance(argument, torch.dtype) and argument.is_floating_point
        return (
            getattr(torch, self._switched["dtype"]) if is_float_dtype and self._changes_dtypes else argument
        )

    def _function(self, step: RecordedOp, args: Any) -> Callable[..., Any]:
        function = step.function
        if isinstance(function, str):
            return lambda owner, *rest, **named: getattr(owner, function)(*rest, **named)
        if function in _RESHAPES:
            return _aten.reshape.default
        if step.strides is not None and step.strides != (args[0].stride(), args[0].storage_offset()):
            raise ReplayError("it reads its memory by the strides that it had")
        if function is _aten.view.dtype and self._changes_dtypes and tensors.is_float(args[0]):
            raise ReplayError("it reads the bits of its numbers")
        return general_form(step, None if self._variant.reference else self._switched) or function

    def _bind(self, values: Any, result: Any) -> None:
        if isinstance(values, Value):
            self.tensors[values] = result
        elif isinstance(values, tuple | list):
            for value, part in zip(values, result):  # a general form gives no workspaces
                self._bind(value, part)

    def _attach(self, event: CustomBackward) -> None:
        inputs = [None if value is None else self.get(value) for value in event.inputs]
        saved = {value: self.get(value).detach() for value in event.saved}

        def backward(gradients: Iterable[torch.Tensor]) -> list[torch.Tensor | None]:
            inner = Interpreter(self._variant, self._fetch)
            inner.tensors.update(saved)
            inner.tensors.update((v, g) for v, g in zip(event.output_gradients, gradients) if v is not None)
            for each in event.events:
                inner.run(each)
            found = [None if value is None else inner.get(value) for value in event.input_gradients]
            return found or [None] * len(inputs)  # the script's own backward pass never came this way

        with torch.enable_grad():
            outputs = _WithBackward.apply(backward, [self.get(value) for value in event.computed], *inputs)
        self.tensors.update(zip(event.outputs, outputs))


class _WithBackward(torch.autograd.Function):
    """Gives tensors that are already `computed` a backward pass."""

    @staticmethod
    def forward(
        ctx: Any, backward: Callable[..., Any], computed: list[torch.Tensor], *_: torch.Tensor | None
    ) -> tuple[torch.Tensor, ...]:
        ctx.run_backward = backward
        return tuple(tensor.detach() for tensor in computed)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.run_backward(gradients)
