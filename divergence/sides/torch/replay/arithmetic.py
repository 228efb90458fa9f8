"""Other arithmetics for the same ops: float64, float64 with rounding noise, and TF32."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from divergence.numerics.formats import FORMATS, MASK
from divergence.sides.torch import internals, tensors
from divergence.sides.torch.ops import PRODUCTS, OpFacts, facts, map_tensors, map_values, tensors_in

_CPU = torch.device("cpu")
_PROBE = 2.0**-30
_LEAST_NORMAL, _FLUSHED = torch.finfo(torch.float32).tiny, ("float32", "tf32", "bfloat16")
_POOL = 100_003  # random numbers are reused with this prime period; drawing them all costs more than the op


def shorten(tensor: torch.Tensor, bits: int, rounding: str = "away") -> torch.Tensor:
    """Keep `bits` of the mantissa, with ties "away" from zero or to "even", or by "truncation"."""
    word = torch.int32 if tensor.dtype == torch.float32 else torch.int64
    dropped = (23 if tensor.dtype == torch.float32 else 52) - bits
    pattern, half = tensor.view(word), 1 << (dropped - 1)
    if rounding == "even":
        pattern = pattern + (half - 1) + ((pattern >> dropped) & 1)
    elif rounding == "away":
        pattern = pattern + half
    return torch.where(tensor.isfinite(), (pattern & -(1 << dropped)).view(tensor.dtype), tensor)


class EmulateTf32(internals.Mode):
    """Rounds the float32 operands of convolutions and matmuls, forward and backward, as tensor cores do."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = PRODUCTS.get(facts(func).name, ())
        rounded = [
            shorten(a, 10) if i in operands and a.dtype == torch.float32 and tensors.is_dense(a) else a
            for i, a in enumerate(args)
        ]
        result = func(*rounded, **(kwargs or {}))
        if facts(func).name == "linear_backward" and args[3][2] and tensors.is_dense(args[1]):
            return *result[:2], _rows(args[1]).sum(0)  # beside addmm too, the bias's gradient is a plain sum
        return result


class CpuKernels(internals.Mode):
    """Supplies `linear_backward`, which MPS has and the CPU lacks, so that float64 can judge it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if facts(func).name != "linear_backward" or not args[0].is_cpu:
            return func(*args, **(kwargs or {}))
        x, gradient, weight, wanted = args
        results = gradient @ weight, _rows(gradient).T @ _rows(x), _rows(gradient).sum(0)
        return tuple(result if needed else None for result, needed in zip(results, wanted))


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def widen(value: Any) -> Any:
    """A tensor, dtype or device as its float64 CPU counterpart."""
    if isinstance(value, torch.Tensor):
        return value.cpu().to(widen(value.dtype))
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return _CPU if isinstance(value, torch.device) else value


def widened(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    args, kwargs = map_values((args, kwargs), widen)
    if facts(func).name in ("_softmax", "_log_softmax"):
        args = (*args[:2], False)  # half_to_float
    return args, kwargs


def with_rounded_threshold(
    op: OpFacts, given: tuple[Any, dict[str, Any]], dtype: str
) -> tuple[Any, dict[str, Any]]:
    """Torch compares a tensor with a number in the tensor's dtype, so 0.6 is not quite 0.6."""
    args, kwargs = given
    if op.name.rstrip("_") in ("gt", "ge", "lt", "le", "eq", "ne") and type(args[1]) is float:
        return (args[0], float(FORMATS[dtype].round(np.array(args[1]))), *args[2:]), kwargs
    return given


@dataclass(frozen=True)
class Noise:
    """Rounding as `dtype` would do it, times `amplitude`. A negative amplitude mirrors the noise."""

    dtype: str
    amplitude: float = 1.0
    seed: int = 0


@lru_cache(8)
def _pool(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Two periods of numbers between -1 and 1, and the state that they left their generator in."""
    generator = torch.Generator().manual_seed(seed)
    with internals.unwatched(), torch.inference_mode(False):
        numbers = 2 * torch.rand(_POOL, generator=generator, dtype=torch.float64, device=_CPU) - 1
        return numbers.repeat(2), generator.get_state()


class RandomPool:
    """Multiplies by factors near 1, at random."""

    def __init__(self, seed: int) -> None:
        self._numbers, state = _pool(seed)
        self._generator = torch.Generator().set_state(state)

    def scale(self, tensor: torch.Tensor, size: float) -> torch.Tensor:
        """Move each element of a contiguous tensor by up to this share of itself, in place."""
        start = int(torch.randint(_POOL, (), generator=self._generator, device=_CPU))
        count, is_double = tensor.numel(), tensor.dtype in (torch.float64, torch.complex128)
        factors = 1 + self._numbers[start : start + min(count, _POOL)] * size
        factors = factors.to(torch.float64 if is_double else torch.float32).to(tensor.device)
        if count <= _POOL:
            return tensor.mul_(factors.view(tensor.shape))
        flat, rest = tensor.view(-1), count % _POOL
        flat[: count - rest].view(-1, _POOL).mul_(factors)
        flat[count - rest :].mul_(factors[:rest])
        return tensor

    def scaled(self, tensor: torch.Tensor, size: float) -> torch.Tensor:
        """The same in a copy, which has the layout that a product would."""
        moved = self.scale(tensor.clone(memory_format=torch.contiguous_format), size)
        return moved if tensor.is_contiguous() else torch.empty_like(tensor).copy_(moved)


class NarrowArithmetic:
    """Runs one float64 op as a sound kernel of a narrower dtype might."""

    def __init__(self, noise: Noise) -> None:
        self._name = noise.dtype
        self._dtype = None if noise.dtype == "tf32" else getattr(torch, noise.dtype)
        self._size = noise.amplitude * max(FORMATS[noise.dtype].unit, 2.0**-52)
        self._accumulator = min(1.0, FORMATS["float32"].unit / FORMATS[noise.dtype].unit)
        self._sign = (-1) ** noise.seed  # two seeds must differ in their summation errors too
        self._pool = RandomPool(noise.seed)

    def jitter(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensors.is_float(tensor) or not tensors.is_dense(tensor):
            return tensor.clone()
        moved = self._pool.scaled(tensor, self._size)
        # An attention mask is the same number everywhere; jitter would make a winner among masked scores.
        return self._flushed(torch.where(moved.isfinite() & (tensor.real > -MASK), moved, tensor))

    def _flushed(self, tensor: torch.Tensor) -> torch.Tensor:
        """Some devices take float32's subnormal numbers for zero. Every other seed does."""
        flushes = self._sign > 0 and self._name in _FLUSHED
        return torch.where(tensor.abs() < _LEAST_NORMAL, 0, tensor) if flushes else tensor

    def round(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_complex():
            return tensor if self._dtype == torch.float64 else tensor.to(torch.complex64).to(tensor.dtype)
        rounded = tensor.to(self._dtype).to(tensor.dtype) if self._dtype else shorten(tensor, 10)
        return self._flushed(torch.where(rounded.isfinite(), rounded, tensor))

    def _exact(self, tensor: torch.Tensor) -> torch.Tensor:
        # Nothing wider than float64 can tell, so there only the integers count as exact.
        short = tensor.real.round() if self._dtype == torch.float64 else self.round(tensor)
        return (short == tensor) | tensor.isnan()

    def _magnified(self, before: torch.Tensor, after: torch.Tensor) -> bool:
        if before.shape != after.shape:
            return False
        change, size = (tensor.nan_to_num(0, 0, 0).norm() for tensor in (after - before, before))
        return bool(change > 4 * abs(self._size) * size)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        op = facts(func)
        args, kwargs = with_rounded_threshold(op, (args, kwargs), self._name)
        if _divides_by_a_number(
            op, args, kwargs
        ):  # as a product with the reciprocal, even 41 / 41 is inexact
            result = func(*args, **kwargs).to(
                torch.float64 if not args[0].is_floating_point() else args[0].dtype
            )
            tensors.overwrite(result, self.round(self.jitter(self.jitter(result))))
            return result
        operands = [t for t in tensors_in((args, kwargs)) if tensors.is_float(t)]
        if not op.computes or op.draws or not operands or not all(map(tensors.is_dense, operands)):
            return func(*args, **kwargs)
        certain = op.name in PRODUCTS and not op.writes  # a sum of products is all but never exact
        statistics = op.written_undeclared(args, kwargs)
        shaken = map_tensors((args, kwargs), self.jitter) if op.writes or certain or statistics else None
        result = func(*shaken[0], **shaken[1]) if certain and shaken else func(*args, **kwargs)
        outputs = list(tensors_in(result))
        floats = [
            i for i, t in enumerate(outputs) if tensors.is_float(t) and tensors.is_dense(t) and t.numel()
        ]
        moved = outputs
        if not certain:
            exact = {i: self._exact(outputs[i]) for i in floats}
            is_exact = all(mask.all() for mask in exact.values())
            if is_exact and (op.pointwise or not floats):
                return result
            shaken = shaken or map_tensors((args, kwargs), self.jitter)
            moved = list(tensors_in(func(*shaken[0], **shaken[1])))
            # An op that only selects or moves values is exact, and noise there would break its ties.
            # A sum that cancels can be exact too, by luck; it gives itself away by how far it moves.
            if is_exact and not any(self._magnified(outputs[i], moved[i]) for i in floats):
                return result
        for kept, new in zip(statistics, op.written_undeclared(*shaken) if shaken else ()):
            # A running mean may be zero in truth. It then holds the error of a sum of all the elements.
            spread = operands[0].std() * self._size * self._accumulator / 8
            tensors.overwrite(kept, self.round(new + spread * self._sign))
        terms = {
            i: summed_terms(op.name, operands, moved[i]) for i in floats if moved[i].shape == outputs[i].shape
        }
        summing = {} if op.writes else self._summation_errors(func, shaken, moved, terms)
        for i in terms:
            new = self.round(
                moved[i] + summing.get(i, 0.0) + self._coordinate_errors(op, operands[0], moved[i])
            )
            if (
                not op.pointwise and self._name in _FLUSHED
            ):  # a term or a partial sum may be subnormal, and lost
                new = new + new.sgn() * (self._sign * _LEAST_NORMAL)
            if not certain:
                new = torch.where(~new.isfinite() | (exact[i] & op.pointwise), outputs[i], new)
            tensors.overwrite(outputs[i], new)
        return result

    def _coordinate_errors(self, op: OpFacts, given: torch.Tensor, result: torch.Tensor) -> Any:
        """A resize rounds its coordinates, which costs more the further they are from the origin."""
        if not re.search("upsample.*(linear|cubic)|grid_sampler", op.name):
            return 0.0
        size = (
            self._size * self._accumulator * min(max(given.shape[2:]), max(result.shape[2:], default=1)) / 32
        )
        noise = self._pool.scaled(torch.ones_like(result), size) - 1
        return noise * result.nan_to_num(0, 0, 0).square().mean().sqrt()

    def _summation_errors(
        self, func: Any, given: Any, results: list[torch.Tensor], terms: dict[int, float]
    ) -> dict[int, torch.Tensor]:
        """What adding up many terms costs. It follows the partial sums, which can dwarf the total."""
        long = {i: count for i, count in terms.items() if count >= 64}
        partial = _partial_sums(func, given, results) if long else {}
        # Terms of one sign round the same way again and again, so there the error grows with the count.
        drifts = max([0, *long.values()]) >= 8192
        bounds = list(tensors_in(func(*map_tensors(given[0], _magnitude), **given[1]))) if drifts else []
        errors = {}
        for i, count in long.items():
            alike = (
                float((partial[i].norm() / bounds[i].norm()).nan_to_num(0, 0).clamp(max=1)) if drifts else 0
            )
            growth = math.sqrt(count) / 64 + alike * count / 2048
            errors[i] = partial[i] * (self._sign * self._size * (0.5 + self._accumulator * growth))
        return errors


def _divides_by_a_number(op: OpFacts, args: Any, kwargs: dict[str, Any]) -> bool:
    if op.name not in ("div", "div_") or kwargs.get("rounding_mode") or not isinstance(args[1], int | float):
        return False
    is_real = isinstance(args[0], torch.Tensor) and tensors.is_dense(args[0]) and not args[0].is_complex()
    return is_real and math.frexp(abs(args[1]))[0] not in (0.0, 0.5)


def _magnitude(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.abs() if tensor.is_floating_point() else tensor


def _partial_sums(func: Any, given: Any, results: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """How far each result moves, per unit, when whole blocks of the op's first matrix are scaled."""
    floats = [t for t in tensors_in(given) if tensors.is_float(t)]
    target = next((t for t in floats if t.dim() > 1), floats[0])
    levels = torch.tensor([1.25, -0.5, 0.75, -1.5], dtype=torch.float64, device=_CPU)
    factors = torch.ones((), dtype=torch.float64, device=_CPU)
    for dimension, size in enumerate(target.shape):
        blocks = levels[torch.arange(size, device=_CPU) * 4 // size] * _PROBE
        factors = factors + blocks.reshape(-1, *[1] * (target.dim() - dimension - 1))
    args, kwargs = map_tensors(given, lambda t: t * factors if t is target else t)
    return {
        i: ((probed - result) / _PROBE).nan_to_num(0.0, 0.0, 0.0)
        for i, (probed, result) in enumerate(zip(tensors_in(func(*args, **kwargs)), results))
        if tensors.is_float(result) and tensors.is_dense(result)
    }


def summed_terms(name: str, operands: list[torch.Tensor], output: torch.Tensor) -> float:
    """About how many terms each element of the output sums. A long sum gathers more error."""
    sizes = sorted((t.numel() for t in operands), reverse=True)
    if name in PRODUCTS and output.dim() > 1:
        return math.sqrt(sizes[0] * sizes[1] / output.numel())
    return sizes[0] / output.numel()


class InFloat64(internals.Mode):
    """Runs every op in float64 on the CPU, whatever dtype or device the layer's code asks for."""

    def __init__(self, narrow: NarrowArithmetic | None, mantissa: tuple[int, str] | None = None) -> None:
        """With a `mantissa`, the operands of products keep so many bits, by that way of rounding."""
        super().__init__()
        self._narrow, self._mantissa = narrow, mantissa

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = facts(func), kwargs or {}
        with internals.unwatched():
            is_view = not op.computes and op.name != "lift_fresh" and "empty" not in op.name
            if is_view or any(t.dtype != widen(t.dtype) or not t.is_cpu for t in op.written(args, kwargs)):
                return func(*args, **kwargs)  # these must act on the very tensor that they were given
            args, kwargs = widened(func, args, kwargs)
            if self._mantissa:
                operands = PRODUCTS.get(op.name, ())
                args = [shorten(a, *self._mantissa) if i in operands else a for i, a in enumerate(args)]
            result = self._narrow.run(func, args, kwargs) if self._narrow else func(*args, **kwargs)
            return map_tensors(result, widen)  # a factory gives the default dtype
