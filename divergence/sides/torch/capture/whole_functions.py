"""Functions that torch computes in another way under a dispatch mode. A script's run whole, outside it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from divergence.sides.patching import patched
from divergence.sides.torch import internals
from divergence.sides.torch.ops import OpFacts

if TYPE_CHECKING:
    from divergence.sides.torch.capture.capture import Capture

_OF_LINEAR_ALGEBRA = ("svdvals", "eigvals", "eigvalsh", "cond", "pinv")


def _is_weighted_and_smoothed(args: tuple[Any, ...]) -> bool:
    return len(args) == 6 and args[2] is not None and args[5] > 0


@contextmanager
def installed(capture: Capture) -> Iterator[None]:
    def whole(function: Any, is_due: Callable[[tuple[Any, ...]], bool] = bool) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            is_seen = not torch.compiler.is_compiling() and capture.is_watching()
            if not (is_seen and is_due(args)) or internals.transforms_are_active():
                return function(*args, **kwargs)
            with internals.without_mode(capture.watch):
                recorder = capture.op_recorder
                result = (
                    recorder.run_function(function, args, kwargs) if recorder else function(*args, **kwargs)
                )
            with capture.own_work():
                capture.watch.note(OpFacts(function.__name__, computes=True), args, kwargs, result)
            return result

        return run

    with ExitStack() as stack:
        stack.enter_context(
            internals.wrapped_cross_entropy(lambda real: whole(real, _is_weighted_and_smoothed))
        )
        for name in _OF_LINEAR_ALGEBRA:
            stack.enter_context(patched(torch.linalg, name, whole(getattr(torch.linalg, name))))
        yield
