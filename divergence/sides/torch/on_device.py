"""Measures a tensor on its GPU, so that only a few numbers travel to the host.

It takes only ordinary values. Masks, inf, NaN and all that a finding shows are left to NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch

from divergence.numerics import rows
from divergence.numerics.formats import MASK, Array
from divergence.numerics.measure import IDENTICAL, Difference, Sums, figures, fits_float32
from divergence.sides.torch import tensors

_DTYPES = ("float32", "float16", "bfloat16")
_FEWEST = 1 << 14  # elements. Fewer are copied in less time than the kernels take to start
_PARTS = 16  # a tensor is measured in so many parts, which keeps the temporaries small beside it


class PassingTensor:
    """A torch tensor as a sink is handed it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def host(self) -> Array:
        return self._on_host

    @cached_property
    def _on_host(self) -> Array:
        return tensors.to_array(self._tensor)

    def measure_on_device(self, other: Array, screen: float, row_screen: float) -> Difference | None:
        """Only on CUDA: the kernels of other devices are too often what is in doubt."""
        tensor = self._tensor
        is_plain = type(tensor) is torch.Tensor and tensor.is_cuda and tensors.is_dense(tensor)
        return measure(other, tensor, screen, row_screen) if is_plain and tensor.numel() >= _FEWEST else None


def measure(a: Array, b: torch.Tensor, screen: float, row_screen: float) -> Difference | None:
    """As `numerics.measure.measure`, by the kernels of b's device. None leaves it to that."""
    dtypes = a.dtype, tensors.dtype_name(b.dtype)
    if a.shape != tuple(b.shape) or any(dtype not in _DTYPES for dtype in dtypes):
        return None
    if b.numel() % rows.width_of(a.shape) or b.is_neg() or 0 in b.stride():  # expanded, it may not fit there
        return None
    pair = _DevicePair(a, b)
    sums, largest, has_other_bits = pair.sums()
    x, y = pair.samples
    if not (
        largest < min(MASK, pair.scale().masks) and fits_float32(sums.scale**2, sums.other**2, sums.peak)
    ):
        return None
    seen = np.abs(y - x)
    if sums.peak < seen.max() / 2 or sums.distance < sums.peak / 2 or has_other_bits != bool(sums.peak):
        return None  # the device's figures contradict each other, or what the host sees in a sample
    return figures(pair, sums, screen, row_screen) if has_other_bits or dtypes[0] != dtypes[1] else IDENTICAL


class _DevicePair:
    """The `Elements` of a stored tensor and one on a device. The stored one goes there part by part."""

    def __init__(self, a: Array, b: torch.Tensor) -> None:
        self._b = b.detach().reshape(-1)
        self._a, self._width = tensors.from_array(a).reshape(-1), rows.width_of(a.shape)

    def _parts(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        step = math.ceil(len(self._b) / _PARTS / self._width) * self._width
        for start in range(0, len(self._b), step):
            yield self._a[start : start + step].to(self._b.device), self._b[start : start + step]

    @cached_property
    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        stride = rows.sample_stride(len(self._b))
        return self._a[::stride].double().numpy(), self._b[::stride].contiguous().cpu().double().numpy()

    def sums(self) -> tuple[Sums, float, bool]:
        """Also the largest magnitude, and whether any bits differ in float32."""
        found = []
        for a, b in self._parts():
            x, y = a.float(), b.float()
            d = y - x
            squares = [values.square().sum() for values in (d, x, y)]
            peaks = [values.abs().max() for values in (d, x, y)]
            has_other_bits = (x.view(torch.int32) != y.view(torch.int32)).any()
            found.append(torch.stack([*squares, *peaks, has_other_bits.float()]))
        table = torch.stack(found).cpu().double().numpy()
        distance, scale, other = np.sqrt(table[:, :3].sum(0)).tolist()
        peak, largest = float(table[:, 3].max()), float(table[:, 4:6].max())
        return Sums(distance, scale, other, peak, len(self._b)), largest, bool(table[:, 6].any())

    def scale(self) -> rows.Scale:
        return rows.scale_of_samples(*self.samples)

    def worst(self, rms: float) -> float:
        errors = (((b.float() - a.float()).abs() / (a.float().abs() + rms)).max() for a, b in self._parts())
        return float(torch.stack(list(errors)).max())

    def row_and_lean(self, scale: rows.Scale) -> tuple[float, float]:
        sums = []
        for a, b in self._parts():
            x, y = a.float().view(-1, self._width), b.float().view(-1, self._width)
            unit = (torch.maximum(x.abs(), y.abs()) / rows.TOWERING).clamp(min=scale.typical)
            x, d = x / unit, (y - x) / unit
            sums.append(torch.stack([(p * q).sum(1) for p, q in ((x, x), (d, x), (d, d))]))
        return rows.of_sums(torch.cat(sums, 1).double(), self._width)
