"""DataParallel, DistributedDataParallel and torch.compile, which hide a model's layers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from divergence.sides.patching import patched
from divergence.sides.torch import internals
from divergence.sides.torch.pieces import Compiled, compiler_among, is_inside
from divergence.sides.torch.subject import ModelStructure

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def _nesting(module: nn.Module) -> list[nn.Module]:
    """The module's wrappers, outermost first, and last the module inside them."""
    if isinstance(module, torch.jit.ScriptModule):
        return [module]
    inner = module.module if isinstance(module, _PARALLEL) else internals.compiled_original(module)
    return [module] if inner is None else [module, *_nesting(inner)]


def unwrapped(module: nn.Module) -> nn.Module:
    return _nesting(module)[-1]


class UnwrappedAnatomy(ModelStructure):
    """Takes wrappers and compiled code out of a model while it runs. A compiled layer puts its own back."""

    def __init__(self, model: nn.Module) -> None:
        self._changes: list[tuple[nn.Module, str, Any]] = []
        self._compiled: dict[str, Compiled] = {}
        self._visit("", model)
        self._parallel = [
            type(module).__name__ for module in _nesting(model) if isinstance(module, _PARALLEL)
        ]

    def _visit(self, name: str, module: nn.Module) -> nn.Module:
        *wrappers, layer = _nesting(module)
        changes, first = internals.uncompiled_attributes(layer), len(self._changes)
        found = compiler_among([*wrappers, layer])
        children = dict(internals.module_tables(layer)[2].items())
        plain = {k: self._visit(f"{name}.{k}".lstrip("."), c) for k, c in children.items() if c is not None}
        if any(child is not children[key] for key, child in plain.items()):
            changes[internals.CHILDREN] = children | plain
        self._changes += [(layer, attribute, value) for attribute, value in changes.items()]
        if found:
            self._compiled = {inner: c for inner, c in self._compiled.items() if not is_inside(inner, [name])}
            held = tuple((each, key, getattr(each, key)) for each, key, _ in self._changes[first:])
            wrapper = next((each for each in wrappers[::-1] if internals.compiler_of(each)), None)
            self._compiled[name] = Compiled(*found, wrapper, held)
        return layer

    def compiled(self) -> dict[str, Compiled]:
        return self._compiled

    def layers(self, model: nn.Module) -> dict[str, nn.Module]:
        with self.scope(torch.device("cpu")):
            return super().layers(model)

    @contextmanager
    def scope(self, device: torch.device) -> Iterator[None]:
        with ExitStack() as stack:
            for change in self._changes:
                stack.enter_context(patched(*change))
            yield

    def notes(self) -> list[str]:
        return [f"The model was taken out of its {name} wrapper." for name in self._parallel]
