"""Checks an optimizer's step, parameter by parameter, against the same step in float64."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from divergence.sides.placed import as_declared
from divergence.sides.state import check_update
from divergence.sides.torch import internals, tensors
from divergence.sides.torch.distributed import local, shard_of
from divergence.sides.torch.ops import map_tensors
from divergence.sides.torch.replay.arithmetic import widen
from divergence.sides.torch.subject import Placement
from divergence.trace.schema import IMPLEMENTATION, Entry, Store

_TORCH = os.path.dirname(torch.__file__) + os.sep
_WHOLE_TENSOR_OPTIMIZERS = ("Adafactor", "Muon")


def options(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    found = {"type": type(optimizer).__name__}
    for number, group in enumerate(optimizer.param_groups):
        for name, value in group.items():
            if name not in ("params", "param_names"):
                plain = float(value) if isinstance(value, torch.Tensor) else value
                if plain is None or isinstance(plain, bool | int | float | tuple):
                    found[f"{name} of group {number}" if number else name] = repr(plain)
    return found


def _is_torchs_own(optimizer: torch.optim.Optimizer) -> bool:
    """Its class, and all the code of its step. A script may have replaced or wrapped that in the class."""
    step: Any = type(optimizer).step
    while hasattr(step, "__code__") and step.__code__.co_filename.startswith(_TORCH):
        if (step := getattr(step, "__wrapped__", None)) is None:
            return type(optimizer).__module__.startswith("torch.optim")
    return False


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return local(tensor).detach().to("cpu", copy=True)


class Update:
    """Make one just before `optimizer.step()`, and call `entries` just after."""

    def __init__(self, optimizer: torch.optim.Optimizer, state: Placement, check: bool = True) -> None:
        self._optimizer = optimizer
        cells = {id(tensor): cell for cell, tensor in reversed(state.items())}
        self._before = [
            (
                cells[id(p)],
                p,
                dict(group),
                _copied(p),
                _copied(p.grad),
                map_tensors(dict(optimizer.state.get(p, {})), _copied),
            )
            for group in optimizer.param_groups
            for p in group["params"]
            if id(p) in cells and p.grad is not None
        ]
        # Only torch's own optimizers are known to treat each parameter alone, with no closure or scaler.
        own = _is_torchs_own(optimizer) and not isinstance(optimizer, torch.optim.LBFGS)
        self.checkable = check and own and getattr(optimizer, "grad_scale", None) is None
        # A shard's step can be made alone if it goes element by element, with the gradient of that shard.
        by_element = type(optimizer).__name__ not in _WHOLE_TENSOR_OPTIMIZERS
        shards = ((shard_of(p), shard_of(p.grad)) for _, p, *_ in self._before)
        self.checkable &= all(own is None or (by_element and own == gradient) for own, gradient in shards)

    def entries(self, store: Store) -> list[Entry]:
        entries = []
        while self._before:
            cell, parameter, group, old, gradient, state = self._before.pop(0)
            update = widen(local(parameter).detach()) - widen(old)
            array = tensors.to_array(update)
            stored = as_declared(replace(store.put(array, "update"), shard=shard_of(parameter)), array)
            entries.append(Entry(cell.layer, 0, "update", cell.path, stored))
            if self.checkable and parameter.is_floating_point() and old.numel():
                expected = self._in_float64(group, old, gradient, state)
                decays = bool(group.get("weight_decay"))
                entries[-1].check = check_update(
                    tensors.to_array(old), update.numpy(), expected.numpy(), 1 + decays
                )
        return entries

    def _in_float64(
        self, group: dict[str, Any], old: torch.Tensor, gradient: torch.Tensor, state: dict[str, Any]
    ) -> torch.Tensor:
        parameter = torch.nn.Parameter(widen(old).clone())
        parameter.grad = widen(gradient)
        plain = {name: False for name in IMPLEMENTATION if name in group}
        shadow = object.__new__(type(self._optimizer))  # `copy` would drop the attributes that are not saved
        vars(shadow).update(vars(self._optimizer))
        shadow.param_groups = [
            {**map_tensors({**group, "params": []}, widen), **plain, "params": [parameter]}
        ]
        shadow.state = defaultdict(dict, {parameter: map_tensors(state, widen)})
        internals.drop_step_hooks(shadow)
        step: Any = type(shadow).step
        getattr(step, "__wrapped__", step)(shadow)  # below the wrapper that runs everyone's hooks
        return parameter.detach() - widen(old)
