"""Tests one ATen op on the very operands that it got: is it wrong, and in what way?"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from divergence.numerics.formats import FORMATS, MASK, coarsest
from divergence.numerics.limits import Limit, noise_samples
from divergence.numerics.measure import Difference, measure
from divergence.numerics.sketch import narrowest
from divergence.sides.torch import internals, tensors
from divergence.sides.torch.capture import draws
from divergence.sides.torch.ops import PRODUCTS, SIGNED_VECTORS, Facts, facts, map_tensors, picked, tensors_in
from divergence.sides.torch.replay.arithmetic import NarrowArithmetic, Noise, shorten, summed_terms, widened
from divergence.sides.torch.replay.spelled_out import spelled_out
from divergence.trace.schema import Op, is_fused

Given = tuple[Any, dict[str, Any]]
_SHORTER = [
    ("tf32", 10, "away"), ("tf32", 10, "even"), ("tf32", 10, "truncation"),
    ("bfloat16", 7, "even"), ("bfloat16", 7, "truncation"),
]  # fmt: skip
_LONG_SUM, _SHORT_SUM = 32, 3


def results_of(op: Facts, args: Any, kwargs: dict[str, Any], result: Any) -> list[torch.Tensor]:
    """The results that are well defined. Indices are judged by the values that they pick."""
    outputs = list(tensors_in(result)) or op.written(args, kwargs)
    if op.picks:
        return [*outputs[:-1], picked(op.bind(args, kwargs), outputs[-1])]
    outputs = [t.abs() if op.name in SIGNED_VECTORS else t for t in outputs if tensors.is_readable(t)]
    if is_fused(op.name) and "backward" not in op.name:
        return outputs[:1]  # the rest are workspaces
    return [t for t in outputs if tensors.is_float(t)] or outputs


def differences(a: list[torch.Tensor], b: list[torch.Tensor]) -> list[Difference]:
    found = (measure(tensors.to_array(x), tensors.to_array(y)) for x, y in zip(a, b))
    return [Difference() if d.mismatched and not x.numel() * y.numel() else d for d, x, y in zip(found, a, b)]


def copied(tensor: torch.Tensor) -> torch.Tensor:
    with internals.unwatched():
        return tensors.laid_out(tensor.detach(), tensors.layout_of(tensor), tensor.dtype, tensor.device)


def run(
    func: Any, args: Any, kwargs: dict[str, Any], narrow: NarrowArithmetic | None = None
) -> list[torch.Tensor]:
    result = narrow.run(func, args, kwargs) if narrow else func(*args, **kwargs)
    with internals.unwatched():
        return results_of(facts(func), args, kwargs, result)


class OpCheck:
    """One op's results against float64."""

    def __init__(self, func: Any, given: Given, results: list[torch.Tensor]) -> None:
        self._func, self._op, self._given, self._results = func, facts(func), given, results
        involved = [*results[:1], *(t for t in [*tensors_in(given), *results] if t.dim())]  # not scalars
        self._dtype = coarsest(tensors.dtype_name(t.dtype) for t in involved) or "float32"

    def _wide(self) -> Given:
        return map_tensors(
            widened(self._func, *self._given), lambda t: t.clone(memory_format=torch.contiguous_format)
        )

    def _shortened(self, bits: int, rounding: str) -> list[torch.Tensor]:
        """In float64, on operands that keep `bits` of their mantissa."""
        args, kwargs = self._wide()
        args = list(args)
        for i in PRODUCTS.get(self._op.name, range(len(args))):
            if isinstance(args[i], torch.Tensor) and args[i].is_floating_point():
                args[i] = shorten(args[i], bits, rounding)
        return run(self._func, args, kwargs)

    def _limits(self, truth: list[torch.Tensor], errors: list[Difference], dtype: str) -> list[Limit]:
        limits = [Limit.nominal(dtype)] * len(errors)
        for seed in range(noise_samples(min((t.numel() for t in truth), default=0))):
            if not all(map(Limit.admits, limits, errors)):
                noisy = run(self._func, *self._wide(), NarrowArithmetic(Noise(dtype, seed=seed)))
                limits = [
                    old | Limit.of_floor(floor, dtype)
                    for old, floor in zip(limits, differences(truth, noisy))
                ]
        return limits

    def _independent(self, truth: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """The results by a reference that shares no kernel with the op, if there is one."""
        args, kwargs = self._wide()
        if (result := spelled_out(self._func, args, kwargs)) is None:
            return None
        found = results_of(self._op, args, kwargs, result)
        return found if [t.shape for t in found] == [t.shape for t in truth] else None

    def judge(self, found: Op, thorough: bool) -> Op:
        """The op's `error` stays None if it has no float64 CPU kernel.

        An independent reference is asked when float64 calls the op wrong, or always if `thorough`.
        """
        try:
            truth = run(self._func, *self._wide())
        except (RuntimeError, TypeError):
            return found
        errors = differences(truth, self._results)
        limits = self._limits(truth, errors, self._dtype)
        if (thorough or not all(map(Limit.admits, limits, errors))) and (other := self._independent(truth)):
            errors, found = differences(other, self._results), replace(found, independent=True)
            limits, truth = self._limits(truth, errors, self._dtype), other
        bad = [i for i, (limit, error) in enumerate(zip(limits, errors)) if not limit.admits(error)]
        if not bad:
            return replace(found, error=Difference())
        found, result = replace(found, error=errors[bad[0]], limit=limits[bad[0]]), self._results[bad[0]]
        if errors[bad[0]].nonfinite:
            lost, largest = ~result.cpu().isfinite() & truth[bad[0]].isfinite(), FORMATS[self._dtype].max
            peak = max((float(t[t.isfinite()].abs().max()) for t in truth if t.isfinite().any()), default=0.0)
            return replace(
                found,
                overflow=bool(lost.any())
                and (peak > largest or (largest < 1e5 and bool(result.isinf().any()))),
            )
        load = max(errors[i].rel / limits[i].rel for i in bad)
        for name, bits, rounding in _SHORTER if FORMATS[self._dtype].mantissa >= 23 else ():
            if load <= 2.0 ** (23 - bits):  # no more than this format could lose
                left = differences(self._shortened(bits, rounding), self._results)
                if all(limits[i].admits(left[i]) for i in bad):
                    return replace(found, shortened=name)
        short = narrowest(tensors.to_array(result)) if FORMATS[self._dtype].mantissa >= 23 else None
        if short and load <= FORMATS[short].unit / FORMATS[self._dtype].unit / 32:
            return replace(found, shortened=short)  # the result itself has passed through a narrower dtype
        return replace(
            found, accumulator=self._narrow_accumulator(short or self._dtype, errors[bad[0]], result)
        )

    def _narrow_accumulator(self, dtype: str, error: Difference, result: torch.Tensor) -> str | None:
        """`dtype`, if the op sums in it: the same kernel is then right when nearly all its terms are zero."""
        operands = [t for t in tensors_in(self._given) if t.is_floating_point()]
        terms = summed_terms(self._op.name, operands, result) if operands else 0
        if (
            FORMATS[dtype].mantissa >= 23
            or terms < _LONG_SUM
            or error.rel > min(1.0, terms * FORMATS[dtype].unit)
        ):
            return None
        largest = max(operands, key=torch.Tensor.numel)
        kept = (draws.uniform("short sums", largest.shape) < _SHORT_SUM / terms).to(largest.device)
        thinned = map_tensors(self._given, lambda t: copied(t).mul_(kept) if t is largest else copied(t))
        check = OpCheck(self._func, thinned, run(self._func, *map_tensors(thinned, copied)))
        truth = run(self._func, *check._wide())
        errors = differences(truth, check._results)
        return dtype if all(map(Limit.admits, check._limits(truth, errors, dtype), errors)) else None


def merges_values(op: Facts, given: Given, result: Any) -> bool:
    """Whether whole numbers that differed, such as positions, have become equal in a 16-bit dtype."""
    if op.name not in ("_to_copy", "arange") or not (
        result.is_floating_point() and result.element_size() == 2
    ):
        return False
    if op.name == "arange":
        return result.unique().numel() < result.numel()
    source = given[0][0]
    if (
        source.is_complex()
        or not result.isfinite().all()
        or not torch.equal(source, source.long().to(source.dtype))
    ):
        return False
    return result.unique().numel() < source.unique().numel() and bool(source.min() > -MASK)
