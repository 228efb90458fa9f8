"""Sees the ATen ops of a forward pass: what each layer reads, draws and picks."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from divergence.numerics.formats import coarsest
from divergence.sides.torch import internals, tensors
from divergence.sides.torch.capture import draws
from divergence.sides.torch.ops import Facts, facts, picked, tensors_in
from divergence.sides.torch.subject import Placement
from divergence.terms import Slot
from divergence.trace.schema import COLLECTIVE

if TYPE_CHECKING:
    from divergence.sides.torch.capture.capture import Capture


def _storage(tensor: torch.Tensor) -> int:
    return internals.storage_id(tensor) if tensors.is_dense(tensor) else id(tensor)


class Watch(internals.Mode):
    def __init__(self, capture: Capture, state: Placement, draw_key: str | None) -> None:
        super().__init__()
        self._capture, self._draw_key = weakref.proxy(capture), draw_key
        self._state: dict[int, list[str]] = {}
        for cell, tensor in state.items():
            self._state.setdefault(_storage(tensor), []).append(cell.name)
        self._parameters: dict[int, list[torch.Tensor]] = {}
        for parameter in (t for t in state.values() if isinstance(t, nn.Parameter)):
            self._parameters.setdefault(_storage(parameter), []).append(parameter)
        self.originals: list[tuple[torch.Tensor, torch.Tensor]] = []  # parameters that the pass changed
        self.wrote = False
        self._indices: dict[int, tuple[torch.Tensor, int]] = {}
        self._ordinals: Counter[tuple[int, str]] = Counter()

    def protect(self, tensor: torch.Tensor) -> None:
        """Keep a parameter's values before they are written to: sides share that memory with the model."""
        with internals.unwatched():
            self.originals += [(p, p.detach().clone()) for p in self._parameters.pop(_storage(tensor), [])]

    def undo_writes(self) -> None:
        self.wrote = self.wrote or bool(self.originals)
        while self.originals:
            tensors.overwrite(*self.originals.pop())

    def used(self, tensor: torch.Tensor) -> None:
        if found := self._indices.pop(id(tensor), None):
            self._capture.recording.used_indices.append(found[1])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = facts(func)
        if not self._capture.stack or op.name == "detach":
            return func(*args, **kwargs)
        position = self._capture.stack[-1]
        call = self._capture.recording.calls[position]
        with internals.without_function_modes():
            for tensor in tensors_in((args, kwargs)):
                self.used(tensor)
                for name in self._state.get(_storage(tensor), ()):
                    if name not in call.uses:
                        call.uses.append(name)
                        call.dtype = coarsest([call.dtype, tensors.dtype_name(tensor.dtype)])
            for tensor in op.written(args, kwargs) if op.computes else ():
                self.protect(tensor)
            result = func(*args, **kwargs)
            name = COLLECTIVE if op.collective else op.name
            if (op.computes or op.name == "lift_fresh") and name not in call.ops:
                call.ops.append(name)
            if op.computes:
                call.inner = coarsest(
                    [call.inner, *(tensors.dtype_name(t.dtype) for t in tensors_in(result))]
                )
        if op.draws or op.picks:
            with internals.unwatched():
                (self._draw if op.draws else self._pick)(position, func, op, op.bind(args, kwargs), result)
        return result

    def _slot(self, position: int, role: str, kind: str = "") -> Slot:
        call = self._capture.recording.calls[position]
        self._ordinals[position, kind] += 1
        return Slot(call.layer, call.call, role, f"{kind} {self._ordinals[position, kind] - 1}".strip())

    def _draw(self, position: int, func: Any, op: Facts, bound: dict[str, Any], result: Any) -> None:
        drawn = draws.drawn_part(op, bound, result)
        if (
            not tensors.is_dense(drawn)
            or not tensors.is_readable(drawn)
            or bound.get("training", bound.get("train")) is False
        ):
            return
        slot = self._slot(position, "draw")
        own = drawn.bool() if draws.is_mask(op) else drawn
        values = own.clone()
        if self._draw_key is not None:
            values.copy_(
                draws.shared(f"{self._draw_key}/{slot.layer}/{slot.call}/{slot.path}", func, op, bound, drawn)
            )
        self._capture.emit(slot, values, position)
        if not torch.equal(values, own):
            drawn.copy_(values)
            draws.recompute(op, bound, result, drawn)

    def _pick(self, position: int, _: Any, op: Facts, bound: dict[str, Any], result: Any) -> None:
        """Share the indices, so that a tie that breaks the other way is one finding and not many."""
        *values, indices = tensors_in(result)
        if not tensors.is_dense(bound["self"]) or not indices.numel():
            return
        slot, own = self._slot(position, "index", op.name), indices.clone()
        self._capture.emit(slot._replace(role="picked"), picked(bound, indices), position)
        self._capture.emit(slot, indices, position)
        self._indices[id(indices)] = indices, len(self._capture.recording.entries) - 1
        if values and not torch.equal(own, indices):
            values[0].copy_(picked(bound, indices))
