"""One entry of the catalogue, and the operands that many entries share."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from divergence.spec import Job

DTYPES = ("float32", "float16", "bfloat16")
Function = Callable[..., Any]


class CatalogueCase(NamedTuple):
    """`function` may be a layer. Every floating operand gets a gradient, unless it is `constant`."""

    function: Function
    operands: tuple[Tensor, ...]


def case(function: Function, *operands: Tensor) -> CatalogueCase:
    return CatalogueCase(function, operands)


class Constant(torch.Tensor):
    """Marks an operand that gets no gradient, such as a mask."""


def constant(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Constant)


def transposed(x: Tensor) -> Tensor:
    """The same values, with the last two dimensions swapped in memory."""
    return x.mT.contiguous().mT


def strided(x: Tensor) -> Tensor:
    """The same values, with gaps between them in memory and an offset before them."""
    return torch.stack([x, x], -1)[..., 1]


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def laid_out(layout: Callable[[Tensor], Tensor], function: Function, *operands: Tensor) -> CatalogueCase:
    """With its floating operands and its result's gradient in that layout, which is made on the device."""

    def run(*given: Tensor) -> Any:
        result = function(*(layout(x) if x.is_floating_point() and x.dim() > 1 else x for x in given))
        if not isinstance(result, Tensor) or result.dim() < 2:
            return result
        # A contiguous gradient reaches the function through this view, and so has the other layout.
        return result.movedim(1, -1) if layout is channels_last else result.mT

    return CatalogueCase(run, operands)


def in_each_layout(function: Function, *operands: Tensor) -> dict[str, CatalogueCase]:
    layouts = {"transposed": transposed, "strided": strided}
    layouts |= {"channels last": channels_last} if operands[0].dim() > 3 else {}
    others = {name: laid_out(layout, function, *operands) for name, layout in layouts.items()}
    return {"plain": CatalogueCase(function, operands), **others}


class OpLayer(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self._function = function

    def forward(self, *operands: Tensor) -> Any:
        return self._function(*operands)


class Cases(nn.Module):
    """Runs each of its layers on operands of its own."""

    def forward(self, *operands: Sequence[Tensor]) -> list[Any]:
        return [layer(*own) for layer, own in zip(self.children(), operands)]


@dataclass(frozen=True)
class CatalogueEntry:
    name: str
    cases: dict[str, CatalogueCase]
    job: Job = field(default_factory=lambda: Job(train=True))
    dtypes: tuple[str, ...] = DTYPES

    def built(self, names: Sequence[str]) -> tuple[nn.Module, tuple[Any, ...]]:
        """A model with a layer for each of these cases, and its batch."""
        model, batch = Cases(), []
        for name in names:
            function, operands = self.cases[name]
            model.add_module(
                name, copy.deepcopy(function) if isinstance(function, nn.Module) else OpLayer(function)
            )
            batch.append([_as_input(operand) for operand in operands])
        return model, tuple(batch)


def _as_input(operand: Tensor) -> Tensor:
    has_gradient = operand.is_floating_point() and not isinstance(operand, Constant)
    return operand.as_subclass(Tensor).detach().clone().requires_grad_(has_gradient)
