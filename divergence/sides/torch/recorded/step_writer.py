"""Writes each op down as a `RecordedOp`, and says which ops must never be run again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from divergence.sides.torch import internals, tensors
from divergence.sides.torch.capture import sources
from divergence.sides.torch.capture.writes import storage
from divergence.sides.torch.ops import facts, map_values, tensors_in
from divergence.sides.torch.recorded.events import RecordedOp, Value
from divergence.sides.torch.recorded.known_tensors import KnownTensors, Scope
from divergence.sides.torch.signs import SIGNED_VECTORS

MOST_EVENTS = 1_000_000
# The kernel of any other op may be the user's Python.
_LIBRARIES = ("aten", "prims", "torchvision")
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_PLAIN = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


def obstacle_of(op: Any) -> str | None:
    """Why an op cannot be replayed, whatever its arguments."""
    if facts(op).collective:
        return "it talks to other ranks"
    if not isinstance(op, internals.OpOverload) or op.namespace not in _LIBRARIES:
        return f"the op {op} is not one of torch's own, so it is not run again"
    return None


class StepWriter:
    """A failure of its own goes to `fail`, and never reaches the script."""

    def __init__(self, known: KnownTensors, fail: Callable[[Exception], None]) -> None:
        self._known, self._fail = known, fail
        self.has_given_up = False  # after `MOST_EVENTS`

    def run_op(self, scope: Scope, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._run(scope, op, args, kwargs, self._op_step)

    def run_function(self, scope: Scope, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record a function of torch that writes to none of its arguments as one step."""
        return self._run(scope, function, args, kwargs, self._function_step)

    def _run(
        self, scope: Scope, function: Any, args: Any, kwargs: dict[str, Any], describe: Callable[..., Any]
    ) -> Any:
        step: RecordedOp | None = None
        self.has_given_up |= len(scope.events) >= MOST_EVENTS
        try:
            with internals.without_function_modes():
                step = None if self.has_given_up else describe(scope, function, args, kwargs)
        except Exception as error:
            self._fail(error)
        result = function(*args, **kwargs)
        try:
            if step:
                self._add(scope, step, list(tensors_in((args, kwargs))), result)
        except Exception as error:
            self._fail(error)
        return result

    def _op_step(self, scope: Scope, op: Any, args: Any, kwargs: dict[str, Any]) -> RecordedOp | None:
        about = facts(op)
        if about.name == "lift_fresh" and scope.has_left_torch and _holds_results(args[0]):
            return RecordedOp(op, obstacle="a part of it is computed outside torch")
        is_view = isinstance(op, internals.OpOverload) and op.is_view
        if is_view and not self._known.is_known(args[0]):
            return None  # of a large table, only the part that is used gets copied
        step = self._step(scope, op, args, kwargs)
        step.obstacle = obstacle_of(op) or step.obstacle
        if internals.is_made_of_ops(op) and (first := next(tensors_in(args), None)) is not None:
            step.autocast = autocast_for(first.device.type)
        written = about.written(args, kwargs) + about.written_undeclared(args, kwargs)
        step.written = [self._known.used(tensor, scope) for tensor in written]
        if about.name.startswith("as_strided") and tensors.is_dense(args[0]):
            step.strides = args[0].stride(), args[0].storage_offset()
        # The draws and indices of a call are numbered, and a collective may write without saying so.
        is_numbered = about.draws or about.picks or about.name in SIGNED_VECTORS
        step.is_always_needed = is_numbered or about.collective
        return step

    def _function_step(self, scope: Scope, function: Any, args: Any, kwargs: dict[str, Any]) -> RecordedOp:
        with internals.unwatched():
            step = self._step(scope, function, args, kwargs)
            step.autocast = autocast_for(next(tensors_in(args)).device.type)
        return step

    def _step(self, scope: Scope, function: Any, args: Any, kwargs: dict[str, Any]) -> RecordedOp:
        step = RecordedOp(function, grad=torch.is_grad_enabled(), source=sources.caller())

        def described(argument: Any) -> Any:
            if isinstance(argument, torch.Tensor):
                if internals.has_own_dispatch(argument):
                    step.obstacle = f"the ops of a {type(argument).__name__} run code of its own"
                return self._known.used(argument, scope)
            if isinstance(argument, _PLAIN):
                return argument
            if not isinstance(argument, torch.Generator):  # a replay is handed the recorded draws
                step.obstacle = f"{function} takes a {type(argument).__name__}, which cannot be kept"
            return None

        step.args, step.kwargs = map_values((args, kwargs), described)
        return step

    def _add(self, scope: Scope, step: RecordedOp, operands: list[torch.Tensor], result: Any) -> None:
        def described(made: Any) -> Value | None:
            if not isinstance(made, torch.Tensor):
                return None
            base = next((operand for operand in operands if storage(operand) == storage(made)), None)
            of_base = None if base is None else self._known.value_of(base)
            return of_base if of_base and base is made else self._known.made(made, Value(of_base), scope)

        with internals.without_function_modes():
            step.results = map_values(result, described)
            step.allocates = facts(step.function).name in _ALLOCATIONS and result.numel() > 0
        for value in step.written:
            value.memory.writes += 1
        scope.events.append(step)


def _holds_results(tensor: torch.Tensor) -> bool:
    return tensors.is_float(tensor) and tensor.numel() > 1


def autocast_for(device_type: str) -> tuple[str, torch.dtype] | None:
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return (device_type, torch.get_autocast_dtype(device_type)) if is_on else None
