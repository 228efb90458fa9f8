"""Facts about ATen ops, read from their schemas."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from divergence.sides.torch import internals
from divergence.trace.schema import is_fused

# The operands that tensor cores round, by position. Biases are added in full precision.
PRODUCTS = {
    "convolution": (0, 1), "_convolution": (0, 1), "convolution_backward": (0, 1, 2),
    "mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "addmm_": (1, 2), "baddbmm": (1, 2), "addbmm": (1, 2),
    "_addmm_activation": (1, 2),
    "linear": (0, 1), "linear_backward": (0, 1, 2),  # kernels of their own on MPS
}  # fmt: skip
MOVES = ("clone", "copy_", "_to_copy", "cat", "stack", "fill_", "zero_", "zeros", "zeros_like", "ones_like")
_INDEXING = {"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "median", "nanmedian", "mode"}
_CONTAINERS, _SCALARS = (list, tuple, dict), frozenset({type(None), bool, int, float})
_NO_VALUES = re.compile(
    r"(new_)?empty.*|detach|alias|_unsafe_view|set_|resize_|lift_fresh|record_stream"
    r"|_cudnn_rnn_flatten_weight|_propagate_xla_data"
)


@dataclass(frozen=True)
class OpFacts:
    name: str
    overload: str = "default"
    parameters: tuple[tuple[str, Any], ...] = ()  # names and defaults
    writes: tuple[str, ...] = ()  # the parameters that it changes in place
    computes: bool = False  # gives new values, unlike a view or an allocation
    pointwise: bool = False
    draws: bool = False
    picks: bool = False  # returns indices, chosen by comparing values
    collective: bool = False
    is_aten: bool = False

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(self.parameters), **{name: a for (name, _), a in zip(self.parameters, args)}, **kwargs}

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        bound = self.bind(args, kwargs) if self.writes else {}
        return list(tensors_in([bound[name] for name in self.writes]))

    def written_undeclared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """Batch norm's schemas do not say that it updates its running statistics."""
        bound = self.bind(args, kwargs) if "batch_norm" in self.name and "backward" not in self.name else {}
        statistics = [bound.get("running_mean"), bound.get("running_var")] if bound.get("training") else []
        return list(tensors_in(statistics))


@cache
def facts(op: Any) -> OpFacts:
    if not isinstance(op, internals.OpOverload):
        return OpFacts(str(op))
    schema, name = internals.op_schema(op), op.overloadpacket.__name__
    parameters = tuple((a.name, a.default_value) for a in schema.arguments)
    gives_indices = name.startswith("arg") or len(schema.returns) == 2
    return OpFacts(
        name,
        internals.overload_name(op),
        parameters,
        writes=tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write),
        computes=not (op.is_view or torch.Tag.inplace_view in op.tags or _NO_VALUES.fullmatch(name)),
        pointwise=torch.Tag.pointwise in op.tags,
        draws=torch.Tag.nondeterministic_seeded in op.tags and not is_fused(name) and "cudnn" not in name,
        picks=op.namespace == "aten" and name in _INDEXING and gives_indices,
        collective="c10d" in op.namespace,
        is_aten=op.namespace == "aten",
    )


@cache
def falls_back(op: Any, device_type: str) -> bool:
    return isinstance(op, internals.OpOverload) and not internals.has_own_kernel(op, device_type)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors among an op's arguments or results."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in _SCALARS:
                yield from tensors_in(item)


def map_values(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: map_values(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_values(item, change) for item in value)
    return change(value)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return map_values(value, lambda item: change(item) if isinstance(item, torch.Tensor) else item)


def picked(bound: dict[str, Any], indices: torch.Tensor) -> torch.Tensor:
    """The scores that an indexing op's indices point at."""
    scores, dim = bound["self"], bound.get("dim")
    if dim is None or scores.dim() == 0:
        return scores.reshape(-1)[indices]
    spread = indices if indices.dim() == scores.dim() else indices.unsqueeze(dim)
    return scores.gather(dim, spread.clamp(0, scores.shape[dim] - 1)).reshape(indices.shape)
