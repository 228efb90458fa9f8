"""What a rank knows of its own place, and of its pieces of tensors. Nothing here waits for another rank."""

from __future__ import annotations

import math
import secrets
import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from divergence.numerics import shards
from divergence.numerics.shards import Shard, Split
from divergence.sides.torch import internals
from divergence.trace.schema import Grid

_DTENSORS = "torch.distributed.tensor"
_REDUCTIONS = {"sum": Split("sum"), "avg": Split("mean")}


def world() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )


def launch_token() -> str:
    """A word that all ranks of this launch get alike: the first to ask leaves it in their store."""
    return internals.default_store().compare_set("divergence launch", "", secrets.token_hex(8)).decode()


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get(_DTENSORS)
    return type(tensor) is not torch.Tensor and isinstance(tensor, getattr(module, "DTensor", ()))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's own piece, as a plain tensor."""
    return internals.arrived(internals.local_piece(tensor) if is_dtensor(tensor) else tensor)


def added(a: Any, b: Any, sign: int = 1) -> torch.Tensor:
    """a + b, or a - b. DTensors that lie differently would need a collective, so their sum is unreadable."""
    if not is_dtensor(a):
        return torch.add(a, b, alpha=sign)
    piece, placements = local(a), [sys.modules[_DTENSORS].Partial("max")] * a.device_mesh.ndim
    if a.placements == b.placements:
        piece, placements = torch.add(piece, local(b), alpha=sign), a.placements
    return a.from_local(piece, a.device_mesh, placements, run_check=False, shape=a.shape, stride=a.stride())


def _split(placement: Any, dimensions: int) -> Split:
    if placement.is_replicate():
        return Split()
    if placement.is_partial():
        return _REDUCTIONS.get(
            placement.reduce_op if internals.is_plain_partial(placement) else "", Split("unknown")
        )
    if not isinstance(getattr(placement, "dim", None), int) or not dimensions:
        return Split("unknown")
    return Split("shard", placement.dim % dimensions, int(getattr(placement, "split_factor", 1)))


def shard_of(tensor: Any) -> Shard | None:
    """None for a plain tensor."""
    if not is_dtensor(tensor):
        return None
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    splits = tuple(_split(placement, len(shape)) for placement in tensor.placements)
    coordinate = tuple(mesh.get_coordinate() or (0,) * mesh.ndim)
    shard = Shard(shape, tuple(mesh.shape), coordinate, splits)
    if tuple(map(len, shards.positions(shape, shard.axes))) != internals.local_piece(tensor).shape:
        return Shard(shape, shard.mesh, coordinate, (Split("unknown"),) * mesh.ndim)
    return shard


def fsdp_shards(modules: Iterable[nn.Module]) -> dict[int, dict[str, torch.Tensor]]:
    """By each layer's id, the shards that FSDP keeps of its parameters, whichever the layer holds now."""
    found: dict[int, dict[str, torch.Tensor]] = {}
    for module in modules:
        for layer, name, shard in internals.fsdp_parameters(module):
            found.setdefault(id(layer), {})[name] = shard
    return found


def grid_of(model: nn.Module) -> Grid:
    """Ranks share the model along the mesh dimensions that FSDP does not use, and else the batch."""
    (rank, size), ranks = world(), [world()[0]]
    by_fsdp = [found for module in model.modules() for found in internals.fsdp_mesh_dimensions(module)]
    managed = {id(tensor) for tensor, _ in by_fsdp}
    others = [(tensor, 0) for tensor in model.parameters() if id(tensor) not in managed]
    dtensors: list[tuple[Any, int]] = [each for each in (*by_fsdp, *others) if is_dtensor(each[0])]
    # FSDP's dimensions come first in a mesh.
    layouts = {(id(tensor.device_mesh), skipped): tensor.device_mesh for tensor, skipped in dtensors}
    for (_, skipped), mesh in layouts.items():
        if (coordinate := mesh.get_coordinate()) and math.prod(mesh.shape[skipped:]) > len(ranks):
            ranks = mesh.mesh[tuple(coordinate[:skipped])].flatten().tolist()
    stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    data_place = rank // (stride * len(ranks)) * stride + rank % stride
    return Grid(size // len(ranks), data_place, len(ranks), ranks.index(rank))


def parallelism(model: nn.Module, grid: Grid) -> str:
    """The layout in words."""
    data = "FSDP" if fsdp_shards(model.modules()) else "data parallel"
    sizes = {data: grid.data_size, "tensor parallel": grid.model_size}
    return ", ".join(f"{kind} over {size}" for kind, size in sizes.items() if size > 1)
