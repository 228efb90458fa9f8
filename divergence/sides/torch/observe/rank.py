"""What recording a call takes on one rank of a distributed run."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from divergence.sides.launch import rank_and_size
from divergence.sides.placed import Guesser
from divergence.sides.torch import distributed, trees
from divergence.sides.torch.subject import Placement
from divergence.trace.schema import Call, Grid, Recording, SideInfo


def guesser_for(model: nn.Module, given: Any) -> Guesser | None:
    """None in a process that is alone. `given` is the call's arguments."""
    if distributed.world()[1] == 1:
        return None
    # Recurrent and transformer layers take the positions first, unless they are told otherwise.
    leading = 2 if any(getattr(layer, "batch_first", True) is False for layer in model.modules()) else 1
    shapes = (tensor.shape for _, tensor in trees.split(given)[1] if not tensor.is_nested)
    rows = next((shape[:leading] for shape in shapes if shape and shape.numel()), ())
    return Guesser(distributed.grid_of(model), sorted(set(rows)))


def grid_of(model: nn.Module) -> Grid:
    return distributed.grid_of(model) if distributed.world()[1] > 1 else without_a_group()


def without_a_group() -> Grid:
    """A process that is alone, or a rank that does not talk to the others and so has its own rows."""
    rank, size = rank_and_size()
    return Grid(data_size=size, data_place=rank)


def described(info: SideInfo, model: nn.Module, guesser: Guesser) -> SideInfo:
    info.environment["ranks"] = distributed.parallelism(model, guesser.grid)
    with suppress(RuntimeError):  # the rank that keeps the store has ended
        return replace(info, launch=distributed.launch_token())
    return info


def note_sharded_uses(recording: Recording, state: Placement) -> None:
    """FSDP's layers read gathered copies, so no op shows who uses a shard. The nearest call does."""
    calls: dict[str, list[Call]] = {}
    for call in recording.calls:
        calls.setdefault(call.layer, []).append(call)
    for cell in (cell for cell, tensor in state.items() if distributed.is_dtensor(tensor)):
        layer = cell.layer
        while layer and layer not in calls:
            layer = layer.rpartition(".")[0]
        for call in calls.get(layer, ()):
            call.uses += [] if cell.name in call.uses else [cell.name]


def own_number(value: torch.Tensor) -> float | None:
    """A number that every rank has whole. Reading any other would take a collective."""
    shard = distributed.shard_of(value)
    is_whole = shard is None or all(split.kind == "replicate" for split in shard.splits)
    return float(distributed.local(value)) if is_whole else None
