"""Compiled and quantised layers run as one piece, because watching their insides would change them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from divergence.errors import DivergenceError
from divergence.sides.layers import Layer
from divergence.sides.patching import patched
from divergence.sides.torch import internals
from divergence.sides.torch.attributes import Snapshot
from divergence.spec import SideSpec

# Is given the function that runs a layer, and the call's arguments.
Run = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
Change = tuple[nn.Module, str, Any]


@dataclass(frozen=True)
class Compiled:
    """How one layer is compiled."""

    backend: str
    compiler: Callable[[Any], Callable[..., Any]]  # compiles any module or function in the same way
    wrapper: Callable[..., Any] | None = None  # what is called in the layer's place
    attributes: tuple[Change, ...] = ()  # the compiled code that it holds, where that was taken out

    @classmethod
    def of(cls, layer: Callable[..., Any], backend: str) -> Compiled:
        # Static shapes are what a first call gets. Later ones would inherit from our other compilations.
        compiler = partial(torch.compile, backend=backend, dynamic=False)
        return cls(backend, compiler, compiler(layer))

    def like(self, layer: nn.Module) -> Compiled:
        return Compiled(self.backend, self.compiler, self.compiler(with_own_cache(layer)))

    def run(self, plain: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with ExitStack() as stack:
            stack.enter_context(internals.without_recompile_limit())  # past it, torch would run eagerly
            for change in self.attributes:
                stack.enter_context(patched(*change))
            return (plain if self.wrapper is None else self.wrapper)(*args, **kwargs)


def with_own_cache(layer: nn.Module) -> Callable[..., Any]:
    """A function that calls the layer, for our own trials.

    Compilations are cached by code object. Once that cache is full, the caller's models would run eagerly.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return layer(*args, **kwargs)

    return FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)


def compiler_among(modules: list[nn.Module]) -> tuple[str, Callable[..., Any]] | None:
    """How a layer, its wrappers or the functions that they hold are compiled, if any is."""
    held = [getattr(each, name) for each in modules for name in internals.uncompiled_attributes(each)]
    candidates = (getattr(value, "__func__", value) for value in (*modules, *held, *_called_by(modules[-1])))
    return next(filter(None, map(internals.compiler_of, candidates)), None)


def calls_compiled_function(layer: nn.Module) -> bool:
    return bool(_called_by(layer))


def _called_by(layer: nn.Module) -> list[Any]:
    """The compiled functions that a layer's `forward` names, in its own module or in one that it imports."""
    forward = inspect.unwrap(inspect.getattr_static(type(layer), "forward"))
    if not isinstance(forward, FunctionType) or forward.__module__.startswith("torch."):
        return []
    names = forward.__code__.co_names
    named = [forward.__globals__.get(name) for name in names]
    named += [vars(each).get(name) for each in named if isinstance(each, ModuleType) for name in names]
    return [each for each in named if isinstance(each, FunctionType) and internals.is_compiled(each)]


def as_it_is(plain: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return plain(*args, **kwargs)


def backend_named(word: str) -> str:
    if word != "on" and word not in (known := torch.compiler.list_backends(exclude_tags=())):
        usual = [name for name in ("eager", "aot_eager", "inductor") if name in known]
        raise DivergenceError(
            f"torch.compile has no back end {word!r}. Use on, off, {', '.join(usual)}, "
            "or one that the model's code registers."
        )
    return "inductor" if word == "on" else word


def compiled_on(side: SideSpec, model: nn.Module, arrived: Mapping[str, Compiled]) -> dict[str, Compiled]:
    """The layers that run compiled on a side. With no setting, they are those that `arrived` so."""
    if (word := side.get("compile")) is None:
        return dict(arrived)
    if word == "off":
        return {}
    before = Snapshot(model)  # torch.compile marks the module
    compiled = Compiled.of(model, backend_named(word))
    before.restore()
    return {"": compiled}


def plain_cond() -> AbstractContextManager[None]:
    """`torch.cond` as the `if` that it means. Its own form starts the compiler, which cannot be watched."""

    def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
        return true_fn(*operands) if pred else false_fn(*operands)

    return patched(torch, "cond", cond)


@contextmanager
def uncompiled(is_wanted: bool = True) -> Iterator[None]:
    """Compiled code runs eagerly. If it met our modes, the compiler would give it up for good."""
    with ExitStack() as stack:
        if is_wanted:
            stack.enter_context(plain_cond())
        if is_wanted and "torch._dynamo" in sys.modules:  # it takes a second to import
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def is_inside(name: str, outer: Iterable[str]) -> bool:
    return any(name != each and (not each or name.startswith(f"{each}.")) for each in outer)


def outside(layers: Mapping[str, Layer], outer: Iterable[str]) -> dict[str, Layer]:
    """The layers that are not inside one of those."""
    names = list(outer)
    return {name: layer for name, layer in layers.items() if not is_inside(name, names)}


@contextmanager
def without_dropout(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Compiled code draws its own random numbers, which no other side can share."""
    with ExitStack() as stack:
        for module in modules:
            for name in dropout_rates(module):
                stack.enter_context(patched(module, name, 0.0))
        yield


def dropout_rates(module: nn.Module) -> dict[str, float]:
    """By the names of its attributes."""
    names = (
        name
        for name in vars(module)
        if "drop" in name or (name == "p" and "Dropout" in type(module).__name__)
    )
    return {name: rate for name in names if type(rate := vars(module)[name]) is float and 0 < rate < 1}
