"""Tests one ATen op on the very operands that it got: is it wrong, and in what way?"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from divergence.numerics import thresholds
from divergence.numerics.formats import FORMATS, MASK, SHORT_MANTISSAS, coarsest
from divergence.numerics.limits import Limit, noise_samples
from divergence.numerics.measure import Difference, measure
from divergence.numerics.sketch import narrowest
from divergence.sides.torch import internals, signs, tensors
from divergence.sides.torch.capture import draws
from divergence.sides.torch.ops import PRODUCTS, OpFacts, facts, map_tensors, picked, tensors_in
from divergence.sides.torch.replay.arithmetic import (
    NarrowArithmetic,
    Noise,
    RandomPool,
    shorten,
    summed_terms,
    widened,
    with_rounded_threshold,
)
from divergence.sides.torch.replay.spelled_out import spelled_out
from divergence.trace.schema import Op, is_fused

Given = tuple[Any, dict[str, Any]]

_LONG_SUM, _SHORT_SUM, _PROBES = 32, 3, 6


def results_of(op: OpFacts, args: Any, kwargs: dict[str, Any], result: Any) -> list[torch.Tensor]:
    """The results that are well defined. Indices are judged by the values that they pick."""
    outputs = list(tensors_in(result)) or op.written(args, kwargs)
    if op.picks:
        return [*outputs[:-1], picked(op.bind(args, kwargs), outputs[-1])]
    if "max_pool" in op.name and "backward" not in op.name and len(outputs) == 2:
        rank = int(op.name.partition("pool")[2][0])
        return [
            outputs[0],
            args[0]
            .flatten(-rank)
            .gather(-1, outputs[1].flatten(-rank).clamp(0, args[0].shape[-rank:].numel() - 1)),
        ]
    if op.name in signs.IN_ANY_ORDER:
        signs.reorder(outputs := [tensor.clone() for tensor in outputs], signs.order(outputs)[0])
    if op.name in signs.SIGNED_VECTORS and (along := signs.leanings(op.name, outputs)) is not None:
        signs.flip(op.name, outputs := [tensor.clone() for tensor in outputs], along < 0)
    outputs = [t for t in (*outputs, *op.written_undeclared(args, kwargs)) if tensors.is_readable(t)]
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
        self._func, self._op, self._given, self.results = func, facts(func), given, results
        involved = [*results[:1], *(t for t in [*tensors_in(given), *results] if t.dim())]  # not scalars
        self._dtype = coarsest(tensors.dtype_name(t.dtype) for t in involved) or "float32"

    def wide(self) -> Given:
        return map_tensors(
            with_rounded_threshold(self._op, widened(self._func, *self._given), self._dtype),
            lambda t: t.clone(memory_format=torch.contiguous_format),
        )

    def _shortened(self, bits: int, rounding: str) -> list[torch.Tensor]:
        """In float64, on operands that keep `bits` of their mantissa."""
        args, kwargs = self.wide()
        args = list(args)
        for i in PRODUCTS.get(self._op.name, range(len(args))):
            if isinstance(args[i], torch.Tensor) and args[i].is_floating_point():
                args[i] = shorten(args[i], bits, rounding)
        return run(self._func, args, kwargs)

    def _limits(self, truth: list[torch.Tensor], errors: list[Difference], dtype: str) -> list[Limit]:
        limits = [Limit.nominal(dtype)] * len(errors)
        for seed in range(noise_samples(min((t.numel() for t in truth), default=0))):
            if not all(map(Limit.admits, limits, errors)):
                noisy = run(self._func, *self.wide(), NarrowArithmetic(Noise(dtype, seed=seed)))
                limits = [
                    old | Limit.of_floor(floor, dtype)
                    for old, floor in zip(limits, differences(truth, noisy))
                ]
        return limits

    def _independent(self, truth: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """The results by a reference that shares no kernel with the op, if there is one."""
        args, kwargs = self.wide()
        if (result := spelled_out(self._func, args, kwargs)) is None:
            return None
        found = results_of(self._op, args, kwargs, result)
        return found if [t.dim() for t in found] == [t.dim() for t in truth] else None

    def judge(self, found: Op, thorough: bool) -> Op:
        """The op's `error` stays None if it has no float64 CPU kernel.

        An independent reference is asked when float64 calls the op wrong, or always if `thorough`.
        """
        try:
            truth = run(self._func, *self.wide())
        except (RuntimeError, TypeError):
            return found
        errors = differences(truth, self.results)
        limits = self._limits(truth, errors, self._dtype)
        if (thorough or not all(map(Limit.admits, limits, errors))) and (other := self._independent(truth)):
            errors, found = differences(other, self.results), replace(found, independent=True)
            limits, truth = self._limits(truth, errors, self._dtype), other
        bad = [i for i, (limit, error) in enumerate(zip(limits, errors)) if not limit.admits(error)]
        if not bad:
            return replace(found, error=Difference())
        found, result = replace(found, error=errors[bad[0]], limit=limits[bad[0]]), self.results[bad[0]]
        if errors[bad[0]].nonfinite:
            lost, largest = ~result.cpu().isfinite() & truth[bad[0]].isfinite(), FORMATS[self._dtype].max
            peak = max((float(t[t.isfinite()].abs().max()) for t in truth if t.isfinite().any()), default=0.0)
            return replace(
                found,
                overflow=bool(lost.any())
                and (peak > largest or (largest < 1e5 and bool(result.isinf().any()))),
            )
        load = max(errors[i].rel / limits[i].rel for i in bad)
        for name, bits, rounding in SHORT_MANTISSAS if FORMATS[self._dtype].mantissa >= 23 else ():
            if load <= 2.0 ** (23 - bits):  # no more than this format could lose
                left = differences(self._shortened(bits, rounding), self.results)
                if all(limits[i].admits(left[i]) for i in bad):
                    return replace(found, shortened=name)
        short = narrowest(tensors.to_array(result)) if FORMATS[self._dtype].mantissa >= 23 else None
        if short and load <= FORMATS[short].unit / FORMATS[self._dtype].unit / 32:
            return replace(found, shortened=short)  # the result itself has passed through a narrower dtype
        if accumulator := self._narrow_accumulator(short or self._dtype, errors[bad[0]], result):
            return replace(found, accumulator=accumulator)
        is_slight = all(
            errors[i].rel <= thresholds.INEXACT_ALGORITHM * math.sqrt(FORMATS[self._dtype].unit) for i in bad
        )
        is_inexact = "convolution" in self._op.name and is_slight and self._errs_anew(truth, bad[0])
        return replace(found, inexact=is_inexact)

    def _errs_anew(self, truth: list[torch.Tensor], position: int) -> bool:
        """Whether operands that are a little different get an unrelated error, as rounding gives them."""
        pool, size = (
            RandomPool(0),
            16 * FORMATS[self._dtype].unit ** (1 if FORMATS[self._dtype].mantissa < 23 else 0.6),
        )
        given = map_tensors(self._given, lambda t: pool.scaled(t, size) if t.is_floating_point() else t)
        again = OpCheck(self._func, given, run(self._func, *given))
        first = self.results[position].cpu().double() - truth[position]
        second = again.results[position].cpu().double() - run(self._func, *again.wide())[position]
        return abs(float(torch.cosine_similarity(first.flatten(), second.flatten(), 0))) < 0.5

    def _narrow_accumulator(self, dtype: str, error: Difference, result: torch.Tensor) -> str | None:
        """`dtype`, if the op sums in it: the same kernel is then right when nearly all its terms are zero."""
        operands, unit = [t for t in tensors_in(self._given) if t.is_floating_point()], FORMATS[dtype].unit
        if not operands or FORMATS[dtype].mantissa >= 23:
            return None
        largest = max(operands, key=torch.Tensor.numel)
        indices = [
            t.numel() / len(result)
            for t in tensors_in(self._given)
            if t.dtype == torch.int64 and result.dim()
        ]
        running = max(largest.shape) if self._op.name.startswith("cum") else 0
        terms = max(summed_terms(self._op.name, operands, result), running, *indices)
        # Its errors add up like a random walk, until the sum is so large that it swallows whole terms.
        if terms < _LONG_SUM or error.rel > (1.0 if terms * unit > 0.5 else unit * math.sqrt(terms)):
            return None
        probes = (self._is_right_when_short(largest, terms, dtype, probe) for probe in range(_PROBES))
        return dtype if all(probes) else None

    def _is_right_when_short(self, operand: torch.Tensor, terms: float, dtype: str, probe: int) -> bool:
        kept = (draws.uniform(f"short sums {probe}", operand.shape) < _SHORT_SUM / terms).to(operand.device)

        def thinned(factor: float) -> OpCheck:
            given = map_tensors(
                self._given, lambda t: copied(t).mul_(kept * factor) if t is operand else copied(t)
            )
            return OpCheck(self._func, given, run(self._func, *map_tensors(given, copied)))

        # Its results are made as large as before, so that a fault that needs large values still shows.
        sizes = [float(check.results[0].float().norm()) for check in (self, thinned(1))]
        return thinned(2.0 ** round(math.log2(sizes[0] / sizes[1])) if all(sizes) else 1).is_right(dtype)

    def is_right(self, dtype: str) -> bool:
        truth = run(self._func, *self.wide())
        errors = differences(truth, self.results)
        return all(map(Limit.admits, self._limits(truth, errors, dtype), errors))


def merges_values(op: OpFacts, given: Given, result: Any) -> bool:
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
