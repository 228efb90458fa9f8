"""An op's tensors as script text: seeded stand-ins with coarse statistics, or the real bytes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from divergence.numerics.formats import Array, format_of

_MAX_PADDING = 1 << 26  # elements of a tensor's memory that may belong to no element
_MASKED = -9999.0  # an attention mask's "never", in any dtype


def number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def _coarse(value: float) -> float:
    """Two digits: enough to provoke a kernel, too few to tell anything about the data."""
    return float(f"{value:.2g}")


@dataclass(frozen=True)
class OperandLayout:
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # None when contiguous
    offset: int = 0

    @property
    def steps(self) -> tuple[int, ...]:
        return self.strides or tuple(math.prod(self.shape[d + 1 :]) for d in range(len(self.shape)))

    @property
    def span(self) -> int:
        """How many elements of memory it takes."""
        if 0 in self.shape:
            return 0
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.steps))

    def packed(self, shape: tuple[int, ...]) -> OperandLayout:
        """Another shape with no gaps, and with this layout's stride order and broadcast dimensions."""
        strides, step = [0] * len(shape), 1
        for d in sorted(range(len(shape)), key=lambda d: (self.steps[d], -d)):
            if self.steps[d]:
                strides[d], step = step, step * shape[d]
        return OperandLayout(shape, None if tuple(strides) == OperandLayout(shape).steps else tuple(strides))

    def bounded(self) -> OperandLayout:
        return self.packed(self.shape) if self.span > math.prod(self.shape) + _MAX_PADDING else self


@dataclass(frozen=True)
class Operand:
    """`spread` and `bounds` are two ways to draw its values, as expressions with `{n}` for the size."""

    name: str
    array: Array
    layout: OperandLayout
    spread: str
    bounds: str
    diagonal: str | None = None  # a square mask's constant diagonal, which keeps every row open
    view_of: str | None = None  # the earlier operand in whose memory it lies
    view: Operand | None = None  # the later one that lies in its memory

    @classmethod
    def of(cls, name: str, array: Array, layout: OperandLayout) -> Operand:
        values = array.values()
        return cls(name, array, layout.bounded(), *_draws(array.dtype, values), _diagonal(name, values))

    @property
    def is_index(self) -> bool:
        return "int" in self.array.dtype

    @property
    def span(self) -> int:
        return max(self.layout.span, self.view.span if self.view else 0)

    def resized(self, sizes: dict[int, int]) -> Operand:
        shape = tuple(sizes.get(size, size) for size in self.layout.shape)
        return self if shape == self.layout.shape else replace(self, layout=self.layout.packed(shape))

    def memory(self) -> bytes:
        """The real values, where the strides put them."""
        if self.view_of:
            return b""
        memory = np.zeros(self.span, self.array.data.dtype)
        for each in filter(None, [self, self.view]):
            data, layout = each.array.data, each.layout
            steps = [step * data.itemsize for step in layout.steps]
            if data.size:
                np.lib.stride_tricks.as_strided(memory[layout.offset :], layout.shape, steps)[...] = data
        return memory.tobytes()

    def drawn(self, within_bounds: bool) -> list[str]:
        layout = self.layout
        strided = layout.strides is not None or layout.offset > 0 or self.view is not None
        size = (self.span,) if strided else layout.shape
        lines = self._placed((self.bounds if within_bounds else self.spread).format(n=size), strided)
        if self.diagonal:
            lines.append(f"{self.name}.diagonal(0, -2, -1).fill_({self.diagonal})")
        return lines

    def loaded(self, start: int) -> list[str]:
        """Reads `memory()` from position `start` of the bytes `raw`."""
        if not self.layout.span:
            return self._placed(f"torch.zeros({self.layout.shape})", False)
        stop = start + self.span * self.array.data.itemsize
        return self._placed(f"torch.frombuffer(raw[{start}:{stop}], dtype=torch.{self.array.dtype})", True)

    def _placed(self, values: str, strided: bool) -> list[str]:
        name, layout = self.name, self.layout
        if self.view_of:
            view = (
                f"{self.view_of}.as_strided({layout.shape}, {layout.steps}, storage_offset={layout.offset})"
            )
            return [f"{name} = {view}  # it overlaps {self.view_of}"]
        lines = [f"{name} = {values}.to(DEVICE, torch.{self.array.dtype})"]
        if strided:
            offset = f", storage_offset={layout.offset}" if layout.offset else ""
            lines.append(f"{name} = {name}.as_strided({layout.shape}, {layout.steps}{offset})")
        return lines


def _diagonal(name: str, values: np.ndarray) -> str | None:
    square = values.ndim > 1 and values.size > 1 and values.shape[-1] == values.shape[-2]
    if not square or not ("mask" in name or name == "attn_bias"):
        return None
    return next((str(value) for value in (0, 1) if (values.diagonal(0, -2, -1) == value).all()), None)


def _draws(dtype: str, values: np.ndarray) -> tuple[str, str]:
    if not values.size:
        return "torch.zeros({n})", "torch.zeros({n})"
    if dtype == "bool":
        draw = f"(torch.rand({{n}}) < {_coarse(values.mean())})"
    elif format_of(dtype) is None:
        # The bounds are exact, so that every index is one that the op can take.
        draw = f"torch.randint({int(values.min())}, {int(values.max()) + 1}, {{n}})"
        if values.ndim == 1 and (values[:-1] <= values[1:]).all():
            draw += ".sort().values"
    elif values.dtype.kind == "c":
        draw = f"({number(_coarse(np.abs(values).mean()))} * torch.randn({{n}}, dtype=torch.{dtype}))"
    else:
        return _real_draws(dtype, values.astype(np.float64))
    return draw, draw


def _real_draws(dtype: str, values: np.ndarray) -> tuple[str, str]:
    ordinary = np.isfinite(values) & (values > _MASKED)
    lowest = values[values <= _MASKED]
    if lowest.size and lowest.min() < lowest.max():  # no mask, just large numbers
        ordinary, lowest = np.isfinite(values), lowest[np.isinf(lowest)]
    kept = values[ordinary] if ordinary.any() else np.zeros(1)
    with np.errstate(all="ignore"):
        mean, deviation, low, high = map(_coarse, (kept.mean(), kept.std(), kept.min(), kept.max()))
        width = _coarse(kept.max() - kept.min())
    size = "{n}, dtype=torch.float64" if dtype == "float64" else "{n}"
    if not width:
        spread = bounds = f"torch.full({{n}}, {number(mean)}{size.removeprefix('{n}')})"
    else:
        centre = f"{number(mean)} + " if abs(mean) > deviation / 4 else ""
        spread = f"({centre}{number(deviation)} * torch.randn({size}))"
        if abs(mean) < 8 * deviation and (low >= 0 or high <= 0):  # a variance, say, must keep its sign
            spread += f".clamp(min={number(low)})" if low >= 0 else f".clamp(max={number(high)})"
        bounds = f"({number(low)} + {number(width)} * torch.rand({size}))"
    if not lowest.size:
        return spread, bounds
    share = _coarse(lowest.size / values.size)
    mask = f".masked_fill(torch.rand({{n}}) < {share}, {number(float(lowest[0]))})"
    return spread + mask, bounds + mask
