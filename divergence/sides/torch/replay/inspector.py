"""Goes down to the ATen ops of one replayed call, and tests each on the very inputs that it got."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from itertools import permutations
from typing import Any

import torch

from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference
from divergence.sides.torch import internals, tensors
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.capture.writes import storage
from divergence.sides.torch.ops import MOVES, OpFacts, facts, map_tensors, map_values, tensors_in
from divergence.sides.torch.replay.arithmetic import CpuKernels
from divergence.sides.torch.replay.op_checks import (
    Given,
    OpCheck,
    copied,
    differences,
    merges_values,
    results_of,
    run,
)
from divergence.terms import Phase
from divergence.trace.schema import Op, Store, Stored, is_fused

_RERUNS = 6


class Inspector(internals.Mode):
    """Finds the ops that are far from float64 or, with `rerun`, that differ from themselves."""

    _keeps_candidates = True

    def __init__(self, store: Store, rerun: bool, thorough: bool) -> None:
        super().__init__()
        self._store, self._rerun, self._thorough = store, rerun, thorough
        self._merged: list[torch.Tensor] = []  # casts that made distinct values equal, until an op uses them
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

    def _place_of_op(self) -> tuple[Phase, bool, str | None, int]:
        """Its pass, whether it is the call's own, its line of code, and how many children came before it."""
        if node := internals.running_node():
            source, after = self._origins.get(internals.node_number(node), (None, 0))
            return "backward", self._capture.gradients.owner(node) == 0, source, after
        own = self._capture.stack == [0]
        source, after = (self._capture.running_line(), self._capture.children[0]) if own else (None, 0)
        self._origins[internals.next_node_number() - 1] = source, after
        return "forward", own, source, after

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = facts(func), kwargs or {}
        phase, own, source, after = self._place_of_op()
        operands = list(tensors_in((args, kwargs)))
        if not own or not op.computes or op.draws or not all(map(tensors.is_dense, operands)):
            return func(*args, **kwargs)
        with internals.unwatched():
            # Some write to running statistics or a workspace without declaring it.
            given = (
                map_tensors((args, kwargs), copied)
                if op.writes or re.search("batch_norm|rnn", op.name)
                else (args, kwargs)
            )
        result = func(*args, **kwargs)
        again = [run(func, *map_tensors(given, copied)) for _ in range(_RERUNS * self._rerun)]
        with internals.unwatched():
            results = results_of(op, args, kwargs, result)
            found = Op(op.name.rstrip("_") if op.writes else op.name, phase, source=source, after=after)
            if self._rerun:
                found = _varying(found, results, again)
            elif operands:
                with CpuKernels():
                    found = OpCheck(func, given, results).judge(found, self._thorough)
                found = replace(found, overlap=_harmful_overlap(func, (args, kwargs), given, found))
            found = replace(found, merged=self._merged_dtype(operands))
            if phase == "forward" and not self._rerun and merges_values(op, given, result):
                self._merged.append(result)
            if found.merged or (found.error is not None and not (found.limit or Limit()).admits(found.error)):
                self.wrong.append(self._with_arguments(found, op, given))
            elif self._keeps_candidates and operands and op.name not in (*MOVES, *self.candidates[phase]):
                self.candidates[phase][op.name] = self._with_arguments(found, op, given)
        return result

    def _merged_dtype(self, operands: list[torch.Tensor]) -> str | None:
        """The dtype of an operand whose values were merged. Only its first user is named."""
        for position, merged in enumerate(self._merged):
            if storage(merged) in map(storage, operands):
                return tensors.dtype_name(self._merged.pop(position).dtype)
        return None

    def _with_arguments(self, found: Op, op: OpFacts, given: tuple[Any, dict[str, Any]]) -> Op:
        operands: list[Stored] = []

        def plain(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                operands.append(tensors.save(self._store, value, "input"))
                return {"tensor": len(operands) - 1}
            return plain_argument(value)

        named = {**{name: a for (name, _), a in zip(op.parameters, given[0])}, **given[1]}
        arguments = map_values(named, plain)
        return replace(
            found, overload=f"{op.name}.{op.overload}", arguments=arguments, operands=tuple(operands)
        )


def plain_argument(value: Any) -> Any:
    """An argument that is no tensor, as `Op.arguments` holds it."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return {"torch": str(value).removeprefix("torch.")}


def _harmful_overlap(func: Any, original: Given, copies: Given, found: Op) -> tuple[int, int] | None:
    """For a wrong op that is right on separate copies: its target, and an operand in the same memory."""
    operands, written = list(tensors_in(original)), facts(func).written(*original)
    pairs = [
        (target, source)
        for (target, a), (source, b) in permutations(enumerate(operands) if found.limit else (), 2)
        if any(a is each for each in written)
        and a is not b
        and (storage(a), a.dtype) == (storage(b), b.dtype)
    ]
    if not pairs:
        return None
    apart = OpCheck(func, copies, run(func, *map_tensors(copies, copied))).judge(
        Op(found.name, found.phase), False
    )
    return None if apart.limit else pairs[0]


def _varying(found: Op, results: list[torch.Tensor], again: list[list[torch.Tensor]]) -> Op:
    apart = [d for rerun in again for d in differences(results, rerun)]
    widest = max(apart, key=lambda d: d.rel, default=Difference())
    return replace(found, error=widest, varies=widest.rel > 0)
