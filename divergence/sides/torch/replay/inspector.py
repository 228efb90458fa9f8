"""Goes down to the ATen ops of one replayed call, and tests each on the very inputs that it got."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

import torch

from divergence.numerics.formats import FORMATS, coarsest
from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference, measure
from divergence.numerics.sketch import narrowest
from divergence.sides.torch import internals, tensors
from divergence.sides.torch.capture import sources
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.ops import (
    MOVES,
    PRODUCTS,
    Facts,
    facts,
    map_tensors,
    map_values,
    picked,
    tensors_in,
)
from divergence.sides.torch.replay.arithmetic import NarrowArithmetic, Noise, shorten, widened
from divergence.terms import Phase
from divergence.trace.schema import Op, Store, Stored, is_fused

_SHORTER = [
    ("tf32", 10, "away"), ("tf32", 10, "even"), ("tf32", 10, "truncation"),
    ("bfloat16", 7, "even"), ("bfloat16", 7, "truncation"),
]  # fmt: skip
_RERUNS = 6


def _results(op: Facts, args: Any, kwargs: dict[str, Any], result: Any) -> list[torch.Tensor]:
    """The results that are well defined. Indices are judged by the values that they pick."""
    outputs = list(tensors_in(result)) or op.written(args, kwargs)
    if op.picks:
        return [*outputs[:-1], picked(op.bind(args, kwargs), outputs[-1])]
    outputs = [t for t in outputs if tensors.is_readable(t)]
    if is_fused(op.name) and "backward" not in op.name:
        return outputs[:1]  # the rest are workspaces
    return [t for t in outputs if tensors.is_float(t)] or outputs


def _differences(a: list[torch.Tensor], b: list[torch.Tensor]) -> list[Difference]:
    found = (measure(tensors.to_array(x), tensors.to_array(y)) for x, y in zip(a, b))
    return [Difference() if d.mismatched and not x.numel() * y.numel() else d for d, x, y in zip(found, a, b)]


class Inspector(internals.Mode):
    """Finds the ops that are far from float64 or, with `rerun`, that differ from themselves."""

    def __init__(self, store: Store, rerun: bool) -> None:
        super().__init__()
        self._store, self._rerun = store, rerun
        self._origins: dict[int, tuple[str | None, int]] = {}  # by autograd node: source line, children done
        self.wrong: list[Op] = []
        self.candidates: dict[str, dict[str, Op]] = {"forward": {}, "backward": {}}

    def on(self, capture: Capture) -> Inspector:
        self._capture = capture
        self.wrong.clear()
        return self

    def suspect(self, phase: Phase) -> Op | None:
        """Where no op is wrong by itself: a fused op, which float64 may lack or share, or the only op."""
        ops = list(self.candidates[phase].values())
        fused = [op for op in ops if is_fused(op.name) or op.error is None]
        return fused[0] if fused else ops[0] if len(ops) == 1 else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = facts(func), kwargs or {}
        phase: Phase
        if node := internals.running_node():
            phase, own = "backward", self._capture.gradients.owner(node) == 0
            source, after = self._origins.get(internals.node_number(node), (None, 0))
        else:
            phase, own = "forward", self._capture.stack == [0]
            source, after = (sources.caller(), self._capture.children[0]) if own else (None, 0)
            self._origins[internals.next_node_number() - 1] = source, after
        operands = list(tensors_in((args, kwargs)))
        if not own or not op.computes or op.draws or not operands or not all(map(tensors.is_dense, operands)):
            return func(*args, **kwargs)
        with internals.unwatched():
            # Some write to running statistics or a workspace without declaring it.
            given = (
                map_tensors((args, kwargs), _copy)
                if op.writes or re.search("batch_norm|rnn", op.name)
                else (args, kwargs)
            )
        result = func(*args, **kwargs)
        again = [_run(func, *map_tensors(given, _copy)) for _ in range(_RERUNS * self._rerun)]
        with internals.unwatched():
            results = _results(op, args, kwargs, result)
            found = Op(op.name.rstrip("_") if op.writes else op.name, phase, source=source, after=after)
            found = _varying(found, results, again) if self._rerun else _tested(found, func, given, results)
            if found.error is not None and not (found.limit or Limit()).admits(found.error):
                self.wrong.append(self._with_arguments(found, op, given))
            elif op.name not in MOVES and op.name not in self.candidates[phase]:
                self.candidates[phase][op.name] = self._with_arguments(found, op, given)
        return result

    def _with_arguments(self, found: Op, op: Facts, given: tuple[Any, dict[str, Any]]) -> Op:
        operands: list[Stored] = []

        def plain(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                operands.append(tensors.save(self._store, value, "input"))
                return {"tensor": len(operands) - 1}
            if isinstance(value, float) and not math.isfinite(value):
                return {"float": str(value)}
            if value is None or isinstance(value, bool | int | float | str):
                return value
            return {"torch": str(value).removeprefix("torch.")}

        named = {**{name: a for (name, _), a in zip(op.parameters, given[0])}, **given[1]}
        arguments = map_values(named, plain)
        return replace(
            found, overload=f"{op.name}.{op.overload}", arguments=arguments, operands=tuple(operands)
        )


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    with internals.unwatched():
        return tensors.laid_out(tensor.detach(), tensors.layout_of(tensor), tensor.dtype, tensor.device)


def _run(
    func: Any, args: Any, kwargs: dict[str, Any], narrow: NarrowArithmetic | None = None
) -> list[torch.Tensor]:
    result = narrow.run(func, args, kwargs) if narrow else func(*args, **kwargs)
    with internals.unwatched():
        return _results(facts(func), args, kwargs, result)


def _varying(found: Op, results: list[torch.Tensor], again: list[list[torch.Tensor]]) -> Op:
    differences = [d for rerun in again for d in _differences(results, rerun)]
    widest = max(differences, key=lambda d: d.rel, default=Difference())
    return replace(found, error=widest, varies=widest.rel > 0)


def _tested(found: Op, func: Any, given: tuple[Any, dict[str, Any]], results: list[torch.Tensor]) -> Op:
    """Compare with float64. The op's `error` stays None if it has no float64 CPU kernel."""
    involved = [*results[:1], *(t for t in [*tensors_in(given), *results] if t.dim())]  # not scalars
    dtype = coarsest(tensors.dtype_name(t.dtype) for t in involved) or "float32"

    def exact(
        narrow: NarrowArithmetic | None = None, bits: int = 0, rounding: str = ""
    ) -> list[torch.Tensor]:
        args, kwargs = map_tensors(
            widened(func, *given), lambda t: t.clone(memory_format=torch.contiguous_format)
        )
        rounded = PRODUCTS.get(facts(func).name, range(len(args))) if bits else ()
        args = [
            shorten(a, bits, rounding)
            if i in rounded and isinstance(a, torch.Tensor) and a.is_floating_point()
            else a
            for i, a in enumerate(args)
        ]
        return _run(func, args, kwargs, narrow)

    try:
        truth = exact()
    except (RuntimeError, TypeError):
        return found
    errors, limits = _differences(truth, results), [Limit.nominal(dtype)] * len(results)
    if not all(map(Limit.admits, limits, errors)):
        noise = _differences(truth, exact(NarrowArithmetic(Noise(dtype))))
        limits = [limit | Limit.of_floor(floor, dtype) for limit, floor in zip(limits, noise)]
    bad = [i for i, (limit, error) in enumerate(zip(limits, errors)) if not limit.admits(error)]
    if not bad:
        return replace(found, error=Difference())
    first = bad[0]
    found = replace(found, error=errors[first], limit=limits[first])
    if errors[first].nonfinite:
        lost = ~results[first].cpu().isfinite() & truth[first].isfinite()
        peak = max(float(t[t.isfinite()].abs().max()) for t in truth if t.isfinite().any())
        large = peak > FORMATS[dtype].max or (FORMATS[dtype].max < 1e5 and bool(results[first].isinf().any()))
        return replace(found, overflow=bool(lost.any()) and large)
    if FORMATS[dtype].mantissa < 23:
        return found
    for name, bits, rounding in _SHORTER:
        if max(errors[i].rel / limits[i].rel for i in bad) > 2.0 ** (23 - bits):
            continue  # far more than this format would lose
        left = _differences(exact(None, bits, rounding), results)
        if all(limits[i].admits(left[i]) for i in bad):
            return replace(found, shortened=name)
    short = narrowest(tensors.to_array(results[first]))
    if short and errors[first].rel <= limits[first].rel * FORMATS[short].unit / FORMATS[dtype].unit / 32:
        return replace(found, shortened=short)  # the result itself has passed through a narrower dtype
    return found
