"""Stands between a model and its layers without using hooks, which would turn off fused kernels."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from divergence.sides.patching import patched
from divergence.sides.torch import internals
from divergence.sides.torch.pieces import plain_cond
from divergence.sides.torch.trees import Batch

# Called as around(name, layer, run, batch); `run(*args, **kwargs)` runs the layer itself.
Around = Callable[[str, nn.Module, Callable[..., Any], Batch], Any]


@contextmanager
def intercepted(
    layers: Mapping[str, nn.Module], around: Around, elsewhere: Callable[[str], None]
) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Route this thread's `layer(x)` and `layer.forward(x)` through `around`; name others' to `elsewhere`.

    The classes are patched, not the instances, so the model can still be copied and pickled. It gives a
    function that takes the patches away for a while, since the compiler would see them and compile again.
    """
    names = {id(layer): name for name, layer in layers.items()}
    thread = threading.get_ident()
    running: list[nn.Module] = []

    def wrap(method: Callable[..., Any], direct: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or id(module) not in names:
                return method(module, *args, **kwargs)
            if threading.get_ident() != thread:
                elsewhere(names[id(module)])
                return method(module, *args, **kwargs)
            if direct and running and running[-1] is module:
                return method(module, *args, **kwargs)
            running.append(module)
            try:
                return around(names[id(module)], module, functools.partial(method, module), (args, kwargs))
            finally:
                running.pop()

        return wrapper

    def patch() -> None:
        stack.enter_context(internals.wrapped_module_call(lambda call: wrap(call, False)))
        stack.enter_context(plain_cond())
        for kind in {type(layer) for layer in layers.values()}:
            if isinstance(forward := vars(kind).get("forward"), types.FunctionType):
                stack.enter_context(patched(kind, "forward", wrap(forward, True)))

    @contextmanager
    def suspended() -> Iterator[None]:
        stack.close()
        try:
            yield
        finally:
            patch()

    with ExitStack() as stack:
        patch()
        yield suspended
