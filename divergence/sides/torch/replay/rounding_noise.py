"""The rounding control: a side's own kernels, with each result moved as other sound kernels might move it."""

from __future__ import annotations

import re
from typing import Any

import torch

from divergence.numerics.formats import MASK, coarsest
from divergence.numerics.limits import control_noise, kink_noise
from divergence.sides.torch import internals, tensors
from divergence.sides.torch.ops import MOVES, facts, tensors_in
from divergence.sides.torch.replay.arithmetic import RandomPool
from divergence.trace.schema import is_kink

_KINK_NODE = re.compile(r"relu|hard|clamp|^a?m(ax|in)|maxpool|abs|where|threshold|gridsampler|l1loss")


class RoundingNoise(internals.Mode):
    """`dtype` is the arithmetic to imitate. A tensor of a coarser dtype gets the noise of its own."""

    def __init__(self, dtype: str | None, seed: int) -> None:
        super().__init__()
        self._dtype, self._pool = dtype, RandomPool(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, result = facts(func), func(*args, **(kwargs or {}))
        node = internals.running_node()
        behind_kink = node is not None and bool(_KINK_NODE.search(node.name().lower()))
        selects = op.name in MOVES or op.picks or is_kink(op.name)  # exact, and others may test it with ==
        if op.computes and not op.draws and (behind_kink or not selects):
            with internals.unwatched():
                for tensor in tensors_in(result):
                    self.jitter(tensor, behind_kink)
        return result

    def jitter(self, tensor: torch.Tensor, behind_kink: bool = False) -> torch.Tensor:
        """Move a tensor's values, in place."""
        if not (tensors.is_float(tensor) and tensors.is_dense(tensor) and tensor.numel()):
            return tensor
        old = tensor.detach()
        real = torch.view_as_real(old.resolve_conj()) if old.is_complex() else old
        if real.element_size() == 1 or _is_whole(real):
            return tensor  # positions, counts and masks are exact
        low, high = map(float, real.aminmax())
        size = control_noise(coarsest([self._dtype, tensors.dtype_name(old.dtype)]))
        if behind_kink:
            size = kink_noise(size, max(-low, high), float(real.float().norm()))
        wide = torch.float64 if real.dtype == torch.float64 else torch.float32
        new = old * self._pool.factors(old.shape, size, wide, old.device)
        if not old.is_complex():
            new = new.clamp_(-1, 1) if -1 <= low <= high <= 1 else new  # a probability stays one
            new = new if low > -MASK else torch.where(old > -MASK, new, old)
        tensors.overwrite(tensor, new)
        return tensor


def _is_whole(tensor: torch.Tensor) -> bool:
    first_row = tensor[(0,) * (tensor.dim() - 1)] if tensor.dim() else tensor  # settles nearly every tensor
    return all(torch.equal(part, part.round()) for part in (first_row, tensor))
