"""`--method`: a model whose entry point is not `forward`."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import nn

from divergence.errors import DivergenceError


def _own_methods(model: nn.Module) -> list[str]:
    return [key for key, value in vars(type(model)).items() if inspect.isfunction(value) and key[0] != "_"]


def require_forward(model: nn.Module, name: str) -> None:
    """Lightning's base class has a `forward` that only raises, as torch's does."""
    owner = next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
    if (owner is nn.Module or owner.__name__ == "LightningModule") and "forward" not in vars(model):
        own = [method for method in _own_methods(model) if not method.startswith(("configure_", "on_"))]
        choices = f": {', '.join(own)}" if own else ""
        raise DivergenceError(f"{name} has no forward method. Name the one to call with --method{choices}.")


def entered_by(model: nn.Module, name: str) -> nn.Module:
    """A twin that shares all of the model's attributes, and whose `forward` is that method of the model."""
    method = getattr(model, name, None)
    if not inspect.ismethod(method):
        own = _own_methods(model)
        raise DivergenceError(
            f"{type(model).__name__} has no method {name!r}. "
            f"Give --method one of: {', '.join(own) or 'forward'}."
        )
    parameters = list(inspect.signature(method).parameters)

    @functools.wraps(method.__func__)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    def step(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Lightning's `training_step(batch, batch_idx)` and its kin take the whole batch as one argument."""
        if len(args) == 2 and isinstance(args[1], int):
            return method(*args)
        batch = kwargs or (args[0] if len(args) == 1 else args)
        takes_an_index = len(parameters) > 1
        return method(batch, 0) if takes_an_index else method(batch)

    is_step = (
        name.endswith("_step") and len(parameters) <= 2 and all("idx" in each for each in parameters[1:])
    )
    kind = type(
        type(model).__name__,
        (type(model),),
        {"forward": step if is_step else forward, "__module__": type(model).__module__},
    )
    twin: nn.Module = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(model))
    return twin
