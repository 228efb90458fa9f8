"""Records the events of one call of a model, as a `Capture` reports its boundaries and its ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from divergence.sides.patching import patched
from divergence.sides.torch import internals
from divergence.sides.torch.recorded.custom_functions import CustomFunctions
from divergence.sides.torch.recorded.events import Enter, Event, Exit, RecordedOp, Value
from divergence.sides.torch.recorded.known_tensors import KnownTensors, Scope
from divergence.sides.torch.recorded.program import OpSequence
from divergence.sides.torch.recorded.step_writer import MOST_EVENTS, StepWriter
from divergence.sides.torch.recorded.unfused import note_activation
from divergence.sides.torch.subject import Placement
from divergence.terms import Slot
from divergence.trace.schema import Call

# Each is one step. They choose among kernels that have no float64 form, and a replay must choose again.
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell")
_WAYS_OUT_OF_TORCH = ("numpy", "tolist")


class OpRecorder:
    """`is_watching()` says whether the code that asks is the model's, in the thread that is recorded."""

    def __init__(
        self, state: Placement, is_watching: Callable[[], bool], fail: Callable[[Exception], None]
    ) -> None:
        self.known = KnownTensors(state)
        self._is_watching, self._fail = is_watching, fail
        self._writer = StepWriter(self.known, fail)
        self._custom = CustomFunctions(self.known, self._writer, fail)
        self._events: list[Event] = []
        self._running: list[tuple[Scope, nn.Module]] = []
        self._crossing: dict[str, Value] = {}  # the inputs or outputs so far of the call at its boundary
        self._calls = 0
        self._is_in_one_step = self._is_in_reentrant_checkpoint = False
        self._patches = ExitStack()

    @property
    def scope(self) -> Scope:
        """That of the innermost running call."""
        return self._running[-1][0]

    # Boundaries

    def crossed(self, slot: Slot, tensor: torch.Tensor) -> None:
        """Call it for each input before `entered`, and for each output before `left`."""
        self._crossing[slot.path] = self.known.crossed(tensor, slot, self.scope if self._running else None)

    def entered(self, call: Call, layer: nn.Module) -> None:
        self._calls += 1
        self._running.append((Scope(self._events), layer))
        self._events.append(Enter(call, self._handed_over(), internals.has_hooks(layer)))

    def left(self) -> None:
        self._running.pop()
        self._events.append(Exit(self._handed_over()))

    def _handed_over(self) -> dict[str, Value]:
        values, self._crossing = self._crossing, {}
        for value in values.values() if self._running else ():
            self.scope.hold(value)
        return values

    def refuse(self, reason: str) -> None:
        """The running call cannot be replayed."""
        self._events.append(RecordedOp(None, obstacle=reason, is_always_needed=True))

    # Ops

    def run_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_in_one_step:
            return op(*args, **kwargs)
        count = len(self._events)
        result = self._writer.run_op(self.scope, op, args, kwargs)
        self._complete(count)
        return result

    def _complete(self, first: int) -> None:
        """Add to the steps from `first` on what only the running layer can tell."""
        for step in (event for event in self._events[first:] if isinstance(event, RecordedOp)):
            # A replay runs checkpointed code once, with gradients, like any other.
            step.grad |= self._is_in_reentrant_checkpoint
            note_activation(step, self._running[-1][1])

    # What no op shows

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._patches:
            self._patch()
            yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """A compiler would see the patches, and compile again."""
        self._patches.close()
        try:
            yield
        finally:
            self._patch()

    def _patch(self) -> None:
        for name in _RECURRENT:
            self._patches.enter_context(internals.wrapped_function(name, self._as_one_step))
        for name in _WAYS_OUT_OF_TORCH:
            self._patches.enter_context(patched(torch.Tensor, name, self._noted(getattr(torch.Tensor, name))))
        self._patches.enter_context(internals.wrapped_custom_functions(self._custom_function))

    def _as_one_step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if not self._is_watching() or internals.transforms_are_active():
                return function(*args, **kwargs)
            return self.run_function(function, args, kwargs)

        return run

    def run_function(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Record one of torch's functions as one step."""
        count, self._is_in_one_step = len(self._events), True
        try:
            result = self._writer.run_function(self.scope, function, args, kwargs)
        finally:
            self._is_in_one_step = False
        self._complete(count)
        return result

    def _noted(self, way_out: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(way_out)
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._is_watching():
                self.scope.has_left_torch = True
            return way_out(*args, **kwargs)

        return run

    def _custom_function(self, kind: type, args: tuple[Any, ...], apply: Callable[[], Any]) -> Any:
        if not (self._is_watching() and torch.is_grad_enabled()) or internals.transforms_are_active():
            return apply()
        if kind is torch.utils.checkpoint.CheckpointFunction:
            with patched(self, "_is_in_reentrant_checkpoint", True):
                return apply()
        calls = self._calls
        result = apply()
        try:
            with internals.unwatched():
                self._custom.add(self.scope, args, result, calls_layers=self._calls > calls)
        except Exception as error:
            self._fail(error)
        return result

    # The end

    def end_forward(self) -> None:
        if not self._custom.watch_backward():
            self.known.forget()

    def close(self) -> None:
        """Once the backward pass is over, or will not come."""
        self._custom.close()
        self.known.forget()

    def program(self) -> OpSequence:
        too_many = f"the model runs more than {MOST_EVENTS:,} ops in one call"
        return OpSequence(self._events, too_many if self._writer.has_given_up else None)
