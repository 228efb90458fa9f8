"""Records what the backward pass of each `autograd.Function` does, since that is the user's Python too.

Autograd's own formulas are not recorded: a replay gets them again from the forward ops.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch

from divergence.sides.torch import internals
from divergence.sides.torch.recorded.events import CustomBackward, RecordedOp, Value
from divergence.sides.torch.recorded.known_tensors import KnownTensors, Scope
from divergence.sides.torch.recorded.step_writer import StepWriter

Gradients = tuple[torch.Tensor | None, ...]


@dataclass(eq=False, kw_only=True)
class _BackwardScope(Scope):
    """It also has the first `count` values of the `forward` scope, and lists those that it uses."""

    forward: Scope
    count: int
    saved: list[Value]

    def has(self, value: Value) -> bool:
        if value not in self.held and self.forward.held.get(value, self.count) < self.count:
            self.saved.append(value)
            self.hold(value)
        return value in self.held


class _BackwardOps(internals.Mode):
    """Unlike the forward pass's mode, it lets a compiled function run compiled."""

    def __init__(self, writer: StepWriter, scope: Scope) -> None:
        super().__init__()
        self._writer, self._scope = writer, scope
        if "torch._dynamo" in sys.modules:
            untraced = torch.compiler.disable(type(self).__torch_dispatch__)
            vars(self)["__torch_dispatch__"] = MethodType(untraced, self)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._writer.run_op(self._scope, func, args, kwargs or {})


class _Watcher:
    """The two hooks of one function's node. Only the first backward pass through it is recorded."""

    def __init__(
        self, functions: CustomFunctions, event: CustomBackward, forward: Scope, positions: list[int]
    ) -> None:
        self._functions, self._event, self._positions = functions, event, positions
        self._scope = _BackwardScope(
            event.events, forward=forward, count=len(forward.held), saved=event.saved
        )
        self._mode: _BackwardOps | None = None
        self._has_run = False

    def before(self, gradients: Gradients) -> None:
        if self._has_run:
            return
        self._has_run, known = True, self._functions.known
        try:
            with internals.unwatched():
                given = (gradients[position] for position in self._positions)
                self._event.output_gradients = [
                    None if g is None else known.received(g, self._scope) for g in given
                ]
            self._mode = _BackwardOps(self._functions.writer, self._scope)
            internals.push_mode(self._mode)  # if the node raises, autograd takes the mode off again
        except Exception as error:
            self._functions.fail(error)

    def after(self, gradients: Gradients, _: Gradients) -> None:
        if (mode := self._mode) is None:
            return
        self._mode, known = None, self._functions.known
        try:
            internals.pop_mode(mode)
            self._scope.unknown_is_obstacle = "its own backward pass runs code that no op shows"
            with internals.unwatched():
                self._event.input_gradients = [
                    None if g is None else known.used(g, self._scope) for g in gradients
                ]
        except Exception as error:
            self._functions.fail(error)


class CustomFunctions:
    def __init__(self, known: KnownTensors, writer: StepWriter, fail: Callable[[Exception], None]) -> None:
        self.known, self.writer, self.fail = known, writer, fail
        self._waiting: list[tuple[Any, _Watcher]] = []  # each node, until the forward pass ends
        self._handles: list[Any] = []

    def add(self, scope: Scope, args: tuple[Any, ...], result: Any, calls_layers: bool) -> None:
        """A function has just returned `result`."""
        results = result if isinstance(result, tuple) else (result,)
        outputs = [r for r in results if isinstance(r, torch.Tensor) and r.grad_fn is not None]
        if not outputs:
            return
        given = (arg for arg in args if isinstance(arg, torch.Tensor))
        inputs = [self.known.used(tensor, scope) if tensor.requires_grad else None for tensor in given]
        computed = [self.known.used(tensor, scope) for tensor in outputs]
        event = CustomBackward(
            inputs, computed, [self.known.made(t, Value(old), scope) for t, old in zip(outputs, computed)]
        )
        scope.events.append(event)
        if calls_layers:  # as a checkpoint does; its backward pass is a whole pass of those layers
            reason = "its layers run inside an autograd.Function"
            event.events.append(RecordedOp(None, obstacle=reason, is_always_needed=True))
            return
        node, watcher = outputs[0].grad_fn, _Watcher(self, event, scope, [t.output_nr for t in outputs])
        assert node is not None
        self._handles.append(node.register_prehook(watcher.before))
        self._waiting.append((node, watcher))

    def watch_backward(self) -> bool:
        """Call it once the forward pass is over, to come after a module's backward hooks. Are there any?"""
        while self._waiting:
            node, watcher = self._waiting.pop()
            self._handles.append(node.register_hook(watcher.after))
        return bool(self._handles)

    def close(self) -> None:
        self._waiting.clear()
        while self._handles:
            self._handles.pop().remove()
