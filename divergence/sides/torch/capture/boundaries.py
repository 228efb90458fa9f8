"""Stands between a model and its layers without using hooks, which would turn off fused kernels."""

from __future__ import annotations

import functools
import hashlib
import re
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from divergence.errors import DivergenceError
from divergence.sides.torch import internals
from divergence.sides.torch.capture.values import names_a_side
from divergence.sides.torch.trees import Batch

# Called as around(name, layer, run, batch); `run(*args, **kwargs)` runs the layer itself.
Around = Callable[[str, nn.Module, Callable[..., Any], Batch], Any]
_CHOICE = re.compile(r"act|approx|mode$|type|pad|norm|pool|reduction|impl|nonlinear|style|method")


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
        for kind in {type(layer) for layer in layers.values()}:
            if isinstance(forward := vars(kind).get("forward"), types.FunctionType):
                stack.enter_context(internals.patched(kind, "forward", wrap(forward, True)))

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


def select(
    layers: Mapping[str, nn.Module], patterns: tuple[str, ...], depth: int | None
) -> dict[str, nn.Module]:
    """The model itself, and the layers within `depth` that match a pattern or lie inside one that does."""

    def matches(name: str) -> bool:
        parts = name.split(".")
        lineage = (".".join(parts[: end + 1]) for end in range(len(parts)))
        return not patterns or any(n == p or fnmatchcase(n, p) for n in lineage for p in patterns)

    chosen = {
        name: layer
        for name, layer in layers.items()
        if not name or (matches(name) and (depth is None or name.count(".") < depth))
    }
    if patterns and len(chosen) == 1:
        some = ", ".join(list(layers)[1:9])
        raise DivergenceError(f"No layer matches --layers {' '.join(patterns)}. The names start: {some}.")
    return chosen


def _word(value: Any, is_choice: bool) -> str | None:
    if value is None or isinstance(value, bool | int | float):
        return repr(value)
    if isinstance(value, str):
        if not re.fullmatch(r"\w{1,24}", value) or names_a_side(value):
            return None
        # Any text but a choice such as "tanh" may be private, and a short digest shows a change as well.
        return repr(value) if is_choice else f"text {hashlib.sha256(value.encode()).hexdigest()[:4]}"
    if isinstance(value, tuple) and len(value) <= 8:
        words = [_word(item, is_choice) for item in value]
        return None if None in words else f"({', '.join(filter(None, words))})"
    return value.__name__ if isinstance(value, types.FunctionType | types.BuiltinFunctionType) else None


def plain_arguments(layer: nn.Module, batch: Batch) -> dict[str, str]:
    """A layer's simple attributes and the simple arguments of one call, as text."""
    given = {
        **{
            k: v for k, v in vars(layer).items() if not k.startswith("_") and k not in ("training", "inplace")
        },
        **{f"argument {position}": value for position, value in enumerate(batch[0])},
        **{f"argument {name}": value for name, value in batch[1].items()},
    }
    return {
        name: word
        for name, value in given.items()
        if (word := _word(value, bool(_CHOICE.search(name)))) is not None
    }
