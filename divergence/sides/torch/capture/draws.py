"""What a torch op draws when the draws are shared: numbers that depend on a key alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from divergence.numerics import seeded
from divergence.numerics.sketch import stream
from divergence.sides.torch.ops import OpFacts, map_tensors, tensors_in


def uniform(key: str, shape: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(seeded.uniform(key, shape))


def normal(key: str, shape: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(seeded.normal(key, shape))


def integers(key: str, shape: Sequence[int], low: int, high: int) -> torch.Tensor:
    return torch.from_numpy(seeded.integers(key, shape, low, high))


def upstream(path: str, shape: Sequence[int], is_complex: bool) -> torch.Tensor:
    return torch.from_numpy(seeded.upstream(path, shape, is_complex))


def drawn_part(facts: OpFacts, bound: dict[str, Any], result: Any) -> torch.Tensor:
    """The tensor that holds an op's randomness."""
    if facts.name == "native_dropout":
        return result[1]
    return bound["noise"] if "noise" in facts.writes else next(tensors_in(result))


def is_mask(facts: OpFacts) -> bool:
    return facts.name.startswith(("bernoulli", "native_dropout"))


def shared(key: str, op: Any, facts: OpFacts, bound: dict[str, Any], drawn: torch.Tensor) -> torch.Tensor:
    """What the op draws on every device. Dropout's mask is the same however a device spells dropout."""
    name, shape = facts.name.rstrip("_").removesuffix("_like"), drawn.shape
    if name == "native_dropout":
        return uniform(key, shape) < 1 - bound["p"]
    given = map_tensors(bound, lambda tensor: tensor.detach().cpu())
    if name == "bernoulli":
        return uniform(key, shape) < given.get("p", given["self"])
    if name in ("rand", "uniform") and not drawn.is_complex():
        return (
            given.get("from", 0) + (given.get("to", 1) - given.get("from", 0)) * uniform(key, shape).double()
        )
    if name in ("randn", "normal") and not drawn.is_complex():
        return given.get("mean", 0) + given.get("std", 1) * normal(key, shape).double()
    if name == "exponential":
        return -uniform(key, shape).double().log() / given["lambd"]
    if name == "randint":
        return integers(key, shape, given.get("low", 0), int(given["high"]))
    if name == "randperm":
        return uniform(key, shape).argsort(stable=True)
    # Any other distribution: the CPU's own sampler, in float64, from a generator seeded by the key.
    given = map_tensors(given, lambda t: t.double().contiguous().clone() if t.is_floating_point() else t)
    given.update({name: None for name in ("device", "generator") if name in given})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(stream(key).random_raw()) >> 1)
        return drawn_part(facts, given, op(**given))


def recompute(facts: OpFacts, bound: dict[str, Any], result: Any, drawn: torch.Tensor) -> None:
    """Bring the rest of an op's result in line with a changed draw."""
    if facts.name == "native_dropout":
        result[0].copy_(bound["input"] * drawn * (1 / (1 - bound["p"]) if bound["p"] < 1 else 0.0))
    elif "noise" in facts.writes and bound.get("training") and result is not bound["self"]:
        result.copy_(bound["self"] * drawn)
