"""Weights that are cast each time an op reads them, so that a large model is never held in a second dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from divergence.errors import DivergenceError
from divergence.sides.torch import internals
from divergence.sides.torch.ops import facts, map_tensors

Change = Callable[[torch.Tensor], torch.Tensor]


class OnDemand(internals.Wrapper):
    """Stands for `change(source)`, which has that dtype. It has no gradient, and cannot be written to."""

    source: torch.Tensor
    change: Change

    @staticmethod
    def __new__(cls: Any, source: torch.Tensor, change: Change, dtype: torch.dtype) -> OnDemand:
        made = internals.wrapper_like(cls, source, dtype)
        made.source, made.change = source.detach(), change
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        op, kwargs = facts(func), kwargs or {}
        if op.name in ("detach", "alias"):
            return cls(args[0].source, args[0].change, args[0].dtype)
        if any(isinstance(tensor, cls) for tensor in op.written(args, kwargs)):
            raise DivergenceError(
                "The model writes to its weights, which for a large one are cast as they are read. "
                "Cast it in your own code, and compare the two models."
            )
        args, kwargs = map_tensors((args, kwargs), made_real)
        return func(*args, **kwargs)


def made_real(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.change(made_real(tensor.source)) if isinstance(tensor, OnDemand) else tensor


def origin(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor whose memory it is made from."""
    return origin(tensor.source) if isinstance(tensor, OnDemand) else tensor
