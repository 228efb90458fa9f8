"""Sees what a script does between calls: losses, backward passes, clipping and optimizer steps."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from divergence.sides.patching import patched
from divergence.sides.torch import internals
from divergence.sides.torch.observe.rank import own_number
from divergence.trace.schema import Clipping

_LOSSES = [name for name in vars(F) if name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"]


class TrainingListener(Protocol):
    def is_listening(self) -> bool: ...

    def own_work(self) -> AbstractContextManager[None]:
        """Our code runs inside this, so that a failure of ours never reaches the script."""

    def loss(self, name: str, function: Callable[..., Any], arguments: dict[str, Any], result: Any) -> None:
        """`arguments` are by name, with the prediction first."""

    def before_backward(self) -> None: ...

    def backward(self, loss: Any, returned: Sequence[torch.Tensor | None]) -> None: ...

    def scaled(self, scale: float) -> None: ...

    def gradients_are_used(self) -> None: ...

    def clipped(self, clipping: Clipping) -> None: ...

    def optimizer_made(self, optimizer: torch.optim.Optimizer) -> None: ...

    def before_step(self, optimizer: torch.optim.Optimizer) -> None: ...

    def after_step(self, optimizer: torch.optim.Optimizer) -> None: ...


class TrainingCalls:
    def __init__(self, listener: TrainingListener) -> None:
        self._listener = listener
        self._running: set[str] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        def watch(holder: Any, name: str, kind: str, then: Callable[[dict[str, Any], Any], None]) -> None:
            stack.enter_context(patched(holder, name, self._watched(getattr(holder, name), kind, then)))

        listener, clipping = self._listener, torch.nn.utils.clip_grad
        with ExitStack() as stack:
            for name in _LOSSES:
                if inspect.isfunction(getattr(F, name)) and not name.startswith("_"):
                    watch(F, name, "loss", functools.partial(listener.loss, name, getattr(F, name)))
            for name in ("backward", "grad"):
                watch(torch.autograd, name, "backward", self._backward)
            watch(clipping, internals.CLIPS_BY_NORM, "clip", self._clipped_by_norm)
            watch(torch.nn.utils, "clip_grads_with_norm_", "clip", self._clipped_by_norm)
            for holder in (clipping, torch.nn.utils):
                watch(holder, "clip_grad_value_", "clip", self._clipped_by_value)
            watch(
                torch.amp.GradScaler,
                "scale",
                "scale",
                lambda given, _: listener.scaled(given["self"].get_scale()),
            )
            made = torch.optim.Optimizer.__init__

            @functools.wraps(made)
            def make(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
                made(optimizer, *args, **kwargs)
                with listener.own_work():
                    listener.optimizer_made(optimizer)

            stack.enter_context(patched(torch.optim.Optimizer, "__init__", make))
            stack.callback(register_optimizer_step_pre_hook(self._before_step).remove)
            stack.callback(register_optimizer_step_post_hook(self._after_step).remove)
            yield

    def _watched(
        self, real: Callable[..., Any], kind: str, then: Callable[[dict[str, Any], Any], None]
    ) -> Any:
        """`real`, and after its outermost call `then(arguments by name, result)`."""

        @functools.wraps(real)
        def run(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or kind in self._running or not self._listener.is_listening():
                return real(*args, **kwargs)
            if kind == "clip":
                with self._listener.own_work():
                    self._listener.gradients_are_used()
            if kind == "backward":
                with self._listener.own_work():
                    self._listener.before_backward()
            self._running.add(kind)
            try:
                result = real(*args, **kwargs)
            finally:
                self._running.discard(kind)
            with self._listener.own_work():
                then(dict(inspect.signature(real).bind(*args, **kwargs).arguments), result)
            return result

        vars(run)["__prepare_scriptable__"] = lambda: real  # TorchScript must compile torch's own function
        return run

    def _backward(self, given: dict[str, Any], result: Any) -> None:
        returned = result.values() if isinstance(result, dict) else result or ()
        self._listener.backward(next(iter(given.values())), list(returned))

    def _clipped_by_norm(self, given: dict[str, Any], _: Any) -> None:
        threshold, norm = float(given["max_norm"]), own_number(torch.as_tensor(given["total_norm"]))
        self._listener.clipped(Clipping("norm", threshold, norm is None or norm > threshold, norm))

    def _clipped_by_value(self, given: dict[str, Any], _: Any) -> None:
        self._listener.clipped(Clipping("value", float(given["clip_value"]), reached=True))

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        def note() -> None:
            with self._listener.own_work():
                self._listener.before_step(optimizer)

        if torch.compiler.is_compiling():
            return None
        is_first = len(args) > 1 and list(inspect.signature(optimizer.step).parameters)[:1] == ["closure"]
        closure = args[1] if is_first else kwargs.get("closure")
        if not callable(closure):
            return note()

        def then_note(*given: Any, **named: Any) -> Any:  # the gradients exist only once the closure has run
            loss = closure(*given, **named)
            note()
            return loss

        if is_first:
            return (args[0], then_note, *args[2:]), kwargs
        return args, {**kwargs, "closure": then_note}

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            with self._listener.own_work():
                self._listener.after_step(optimizer)
