"""torch's own random functions, which layers on that back end may call past Keras, in terms of Keras's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

# Is given the name of a distribution, a function that draws from it, and its arguments by Keras's names.
Recorded = Callable[[str, Callable[..., torch.Tensor], dict[str, Any]], torch.Tensor]
_STANDARD = {"normal": {"mean": 0.0, "stddev": 1.0}, "uniform": {"minval": 0.0, "maxval": 1.0}}


def stand_ins(recorded: Recorded) -> Iterator[tuple[Any, str, Callable[..., torch.Tensor]]]:
    """Where each function is, its name, and what to put in its place."""
    for name, distribution in (("rand", "uniform"), ("randn", "normal")):
        for each in (name, f"{name}_like"):
            yield torch, each, functools.partial(_standard, recorded, distribution, getattr(torch, each))
    yield torch, "normal", functools.partial(_normal, torch.normal)
    yield functional, "dropout", functools.partial(_dropout, recorded, functional.dropout)


def _standard(
    recorded: Recorded, distribution: str, real: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any
) -> torch.Tensor:
    own = real(*args, **kwargs)
    if own.is_meta or own.is_complex() or own.requires_grad or "out" in kwargs:
        return own
    given = {"shape": own.shape, "dtype": str(own.dtype).removeprefix("torch."), **_STANDARD[distribution]}
    return recorded(distribution, lambda **_: own, given).to(own.device)


def _normal(real: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """By way of `randn`, which takes the same numbers from the generator."""
    options = {**dict(zip(("mean", "std", "size"), args)), **kwargs}
    mean, deviation = options.pop("mean", 0.0), options.pop("std", 1.0)
    if "out" in options:
        return real(*args, **kwargs)
    if tensors := [part for part in (mean, deviation) if isinstance(part, torch.Tensor)]:
        shape = torch.broadcast_shapes(*(part.shape for part in tensors))
        options.update(size=shape, dtype=tensors[0].dtype, device=tensors[0].device)
    return (torch.randn(**options) * deviation + mean).detach()


def _dropout(
    recorded: Recorded,
    real: Callable[..., torch.Tensor],
    /,
    input: torch.Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> torch.Tensor:
    if input.is_meta or not training:
        return real(input, p, training, inplace)
    given = {"inputs": input, "rate": p, "noise_shape": None}
    dropped = recorded("dropout", lambda inputs, **_: real(inputs, p), given)
    return input.copy_(dropped) if inplace else dropped
