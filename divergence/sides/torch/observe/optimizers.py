"""The optimizers of a script, and whether one of them trains a model."""

from __future__ import annotations

import weakref

import torch
from torch import nn

from divergence.sides.torch.observe.models import alive
from divergence.sides.torch.ops import tensors_in


class Optimizers:
    def __init__(self) -> None:
        self._known: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._has_searched = False

    def add(self, optimizer: torch.optim.Optimizer) -> None:
        self._known.add(optimizer)

    def state(self) -> list[torch.Tensor]:
        return [tensor for each in self._known for tensor in tensors_in(dict(each.state))]

    def of(self, module: nn.Module) -> torch.optim.Optimizer | None:
        if not self._has_searched:  # for those that are older than the recording
            self._has_searched = True
            self._known.update(each for each in alive(torch.optim.Optimizer) if "state" in vars(each))
        own = set(map(id, module.parameters())) if self._known else set()
        return next((each for each in self._known if not own.isdisjoint(parameter_ids(each))), None)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameter_ids(optimizer: torch.optim.Optimizer) -> set[int]:
    return set(map(id, parameters_of(optimizer)))


def steps_taken(optimizer: torch.optim.Optimizer) -> int | None:
    """None for an optimizer that has stepped but keeps no count, as SGD with momentum."""
    counts = [int(state["step"]) for state in optimizer.state.values() if "step" in state]
    return max(counts) if counts else None if any(optimizer.state.values()) else 0


def only_shares_out(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it leaves the step to an optimizer inside it, which has this rank's share of the weights."""
    return type(optimizer).__name__ == "ZeroRedundancyOptimizer"
