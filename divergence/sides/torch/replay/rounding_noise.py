"""The rounding control: a side's own kernels, with each result moved as other sound kernels might move it."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

import torch

from divergence.numerics.formats import MASK, coarsest
from divergence.numerics.limits import control_noise, kink_noise
from divergence.sides.torch import internals, tensors
from divergence.sides.torch.ops import MOVES, PRODUCTS, facts, tensors_in
from divergence.sides.torch.replay.arithmetic import RandomPool
from divergence.trace.schema import is_fused, is_kink

_KINK_NODE = re.compile(r"relu|hard|clamp|^a?m(ax|in)|maxpool|abs|where|threshold|gridsampler|l1loss")
_PART = 1 << 14  # elements


class RoundingNoise(internals.Mode):
    """`dtype` is the arithmetic to imitate. A tensor of a coarser dtype gets the noise of its own.

    TF32 is the arithmetic of products only.
    """

    def __init__(self, dtype: str | None, seed: int) -> None:
        super().__init__()
        self._dtype, self._pool = dtype, RandomPool(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        node = internals.running_node()
        behind_kink = node is not None and _is_kink_node(node.name())
        if _rounds(func, behind_kink):
            with internals.unwatched():
                for tensor in tensors_in(result):
                    self.jitter(tensor, behind_kink, facts(func).name)
        return result

    def jitter(self, tensor: torch.Tensor, behind_kink: bool = False, op: str = "") -> torch.Tensor:
        """Move a tensor's values, in place."""
        if not (tensors.is_float(tensor) and tensors.is_dense(tensor) and tensor.numel()):
            return tensor
        old = tensor.data  # behind autograd's back
        real = torch.view_as_real(old.resolve_conj()) if old.is_complex() else old
        if real.element_size() == 1 or _is_whole(real):
            return tensor  # positions, counts and masks are exact
        low, high = map(float, real.aminmax())
        is_plain = self._dtype == "tf32" and not (behind_kink or op in PRODUCTS or is_fused(op))
        size = control_noise(
            coarsest(["float32" if is_plain else self._dtype, tensors.dtype_name(old.dtype)])
        )
        if behind_kink:
            size = kink_noise(size, max(-low, high), float(real.float().norm()))
        has_masks = not (old.is_complex() or low > -MASK)
        in_place = old.is_contiguous() and not has_masks
        new = self._pool.scale(old, size) if in_place else self._pool.scaled(old, size)
        if op == "convolution" and not old.is_complex() and not old.all():  # Winograd's leaves no exact zeros
            noise = self._pool.scaled(torch.ones_like(new, dtype=torch.float32), 1.0) - 1
            new.copy_(torch.where(new == 0, noise * size * new.float().square().mean().sqrt(), new))
        if not old.is_complex() and -1 <= low <= high <= 1 and max(-low, high) * (1 + 2 * size) > 1:
            new.clamp_(-1, 1)  # a probability stays one
        if not in_place:
            tensors.overwrite(tensor, torch.where(old > -MASK, new, old) if has_masks else new)
        return tensor


@cache
def _is_kink_node(name: str) -> bool:
    return bool(_KINK_NODE.search(name.lower()))


@cache
def _rounds(func: Any, behind_kink: bool) -> bool:
    op = facts(func)
    selects = op.name in MOVES or op.picks or is_kink(op.name)  # exact, and others may test it with ==
    return op.computes and not op.draws and (behind_kink or not selects)


def _is_whole(tensor: torch.Tensor) -> bool:
    """Part by part, since the first one settles nearly every tensor."""
    if not tensor.is_contiguous():
        return torch.equal(first := tensor[(0,) * (tensor.dim() - 1)], first.round()) and _is_whole(
            tensor.contiguous()
        )
    flat = tensor.view(-1)
    parts = (flat[start : start + _PART] for start in range(0, flat.numel(), _PART))
    return all(torch.equal(part, part.round()) for part in parts)
