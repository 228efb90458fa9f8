"""Sees the ATen ops of a forward pass: what each layer reads, draws and picks."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch

from divergence.numerics.formats import MASK, coarsest
from divergence.sides.torch import internals, signs, tensors
from divergence.sides.torch.capture import draws
from divergence.sides.torch.capture.writes import storage
from divergence.sides.torch.ops import OpFacts, facts, falls_back, picked, tensors_in
from divergence.sides.torch.subject import Placement
from divergence.terms import Role, Slot
from divergence.trace.schema import COLLECTIVE, OWN_KERNEL, Call, is_jump

if TYPE_CHECKING:
    from divergence.sides.torch.capture.capture import Capture


def _is_mask(tensor: torch.Tensor) -> bool:
    """Whether a 16-bit result is only 0, 1 and masks. It has lost nothing, so it must not widen a limit."""
    with internals.unwatched():
        if tensor.element_size() != 2 or not (tensors.is_dense(tensor) and tensors.is_readable(tensor)):
            return False
        values = tensor.detach()
        return bool(((values == 0) | (values.abs() == 1) | (values <= -MASK)).all())


def _is_exact_test(name: str, args: Any) -> bool:
    """Comparing whole numbers, as when a mask is made, is no jump that rounding could trip."""
    return is_jump(name) and not any(map(tensors.is_float, tensors_in(args)))


def _names_by_storage(state: Placement) -> dict[int, list[str]]:
    names: dict[int, list[str]] = {}
    for cell, tensor in state.items():
        names.setdefault(storage(tensor), []).append(cell.name)
    return names


class Watch(internals.Mode):
    def __init__(self, capture: Capture, state: Placement, draw_key: str | None) -> None:
        super().__init__()
        self._capture, self._draw_key = weakref.proxy(capture), draw_key
        self._placement, self._state = state, _names_by_storage(state)
        self._fallbacks: list[str] = []
        self._unfilled: set[int] = set()  # storages that were allocated, and that no op has written to
        self._indices: dict[int, tuple[torch.Tensor, int]] = {}
        self._ordinals: Counter[tuple[int, str]] = Counter()

    def used(self, tensor: torch.Tensor, reader: Call | None) -> None:
        """`reader` reads the tensor's values, or hands them on as its own work."""
        if reader and self._unfilled and storage(tensor) in self._unfilled:
            self._unfilled.discard(storage(tensor))
            reader.ops += [] if OWN_KERNEL in reader.ops else [OWN_KERNEL]
        if found := self._indices.pop(id(tensor), None):
            self._capture.recording.used_indices.append(found[1])

    def forget(self) -> None:
        self._indices.clear()
        self._placement = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op, capture = kwargs or {}, facts(func), self._capture
        if not capture.stack or capture.has_failed:
            return func(*args, **kwargs)
        if op.name == "detach":
            return self._run(func, args, kwargs)
        position = capture.stack[-1]
        try:
            with internals.without_function_modes():
                self._before(capture.recording.calls[position], op, args, kwargs)
        except Exception as error:
            capture.fail(error)
        with internals.without_function_modes():
            result = self._run(func, args, kwargs)
        try:
            with internals.without_function_modes():
                self._after(capture.recording.calls[position], op, args, result)
                self._note_storages(func, op, args, result)
        except Exception as error:
            capture.fail(error)
        if op.name in signs.IN_ANY_ORDER:
            with capture.own_work():
                self._share_order(position, op, result)
        if op.draws or op.picks or op.name in signs.SIGNED_VECTORS:
            with capture.own_work():
                if op.draws or op.picks:
                    (self._draw if op.draws else self._pick)(
                        position, func, op, op.bind(args, kwargs), result
                    )
                else:
                    self._share_signs(position, op, result)
        return result

    def note(self, function: OpFacts, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """For a function whose ops were not seen."""
        call = self._capture.recording.calls[self._capture.stack[-1]]
        self._before(call, function, args, kwargs)
        self._after(call, function, args, result)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ops = self._capture.op_recorder
        return ops.run_op(func, args, kwargs) if ops else func(*args, **kwargs)

    def _before(self, call: Call, op: OpFacts, args: Any, kwargs: dict[str, Any]) -> None:
        self._unfilled.difference_update(map(storage, op.written(args, kwargs) if self._unfilled else ()))
        for tensor in tensors_in((args, kwargs)):
            self.used(
                tensor, call if op.computes and "_like" not in op.name and "new_" not in op.name else None
            )
            for name in self._state.get(storage(tensor), ()):
                if name not in call.uses:
                    call.uses.append(name)
                    call.dtype = coarsest([call.dtype, tensors.dtype_name(tensor.dtype)])
        for tensor in op.written(args, kwargs) + op.written_undeclared(args, kwargs) if op.computes else ():
            self._capture.writes.in_place(tensor)

    def _after(self, call: Call, op: OpFacts, args: Any, result: Any) -> None:
        name = COLLECTIVE if op.collective else op.name
        if (
            (op.computes or op.name == "lift_fresh")
            and name not in call.ops
            and not _is_exact_test(name, args)
        ):
            call.ops.append(name)
            if internals.inside_compiled_function():
                self._capture.skip(f"the compiled code in {call.layer or 'the model'}", "it ran uncompiled")
        for tensor in tensors_in(result) if op.computes else ():
            dtype = coarsest([call.inner, tensors.dtype_name(tensor.dtype)])
            if dtype != call.inner and not _is_mask(tensor):
                call.inner = dtype
                call.under_autocast = (
                    tensor.element_size() == 2 and op.is_aten and internals.was_under_autocast(tensor)
                )

    def _note_storages(self, func: Any, op: OpFacts, args: Any, result: Any) -> None:
        if "empty" in op.name and isinstance(result, torch.Tensor) and result.numel():
            self._unfilled.add(storage(result))
        elif op.computes and self._unfilled:
            self._unfilled.difference_update(map(storage, tensors_in(result)))
        if op.name == "_cudnn_rnn_flatten_weight":  # it moves the weights, and changes no value
            self._state = _names_by_storage(self._placement)
            self._capture.writes.take_as_they_are(args[0])
        device = self._capture.device
        may_fall_back = op.computes and device.type not in ("cpu", "cuda") and falls_back(func, device.type)
        if may_fall_back and any(tensor.device.type == device.type for tensor in tensors_in(args)):
            self._note_fallback(op.name, device.type)

    def _note_fallback(self, name: str, device_type: str) -> None:
        notes, start = (
            self._capture.recording.notes,
            f"These ops have no kernel on {device_type}, and ran on the CPU: ",
        )
        if name not in self._fallbacks:
            self._fallbacks.append(name)
            notes[:] = [note for note in notes if not note.startswith(start)]
            notes.append(f"{start}{', '.join(self._fallbacks)}.")

    def _share_order(self, position: int, op: OpFacts, result: Any) -> None:
        """The order of eigenvalues is a choice too."""
        slot, (order, keys) = self._slot(position, "index", op.name), signs.order(result)
        places = order.argsort()
        self._capture.emit(slot.with_role("picked"), keys, position)
        self._capture.emit(slot, places, position)
        self._capture.recording.used_indices.append(len(self._capture.recording.entries) - 1)
        signs.reorder(result, order.gather(-1, places))

    def _share_signs(self, position: int, op: OpFacts, result: Any) -> None:
        """Each vector's sign is a choice, like an index among equal values, and is shared in the same way."""
        if (along := signs.leanings(op.name, result)) is None:
            return
        slot, negative = self._slot(position, "index", op.name), along < 0
        self._capture.emit(slot.with_role("picked"), along.abs(), position)
        self._capture.emit(slot, negative, position)
        self._capture.recording.used_indices.append(len(self._capture.recording.entries) - 1)
        signs.flip(op.name, result, negative != (along < 0))

    def _slot(self, position: int, role: Role, kind: str = "") -> Slot:
        call = self._capture.recording.calls[position]
        self._ordinals[position, kind] += 1
        return Slot(call.layer, call.call, role, f"{kind} {self._ordinals[position, kind] - 1}".strip())

    def _draw(self, position: int, func: Any, op: OpFacts, bound: dict[str, Any], result: Any) -> None:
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

    def _pick(self, position: int, _: Any, op: OpFacts, bound: dict[str, Any], result: Any) -> None:
        """Share the indices, so that a tie that breaks the other way is one finding and not many."""
        *values, indices = tensors_in(result)
        if not tensors.is_dense(bound["self"]) or not indices.numel():
            return
        slot, own = self._slot(position, "index", op.name), indices.clone()
        self._capture.emit(slot.with_role("picked"), picked(bound, indices), position)
        self._capture.emit(slot, indices, position)
        self._indices[id(indices)] = indices, len(self._capture.recording.entries) - 1
        if values and not torch.equal(own, indices):
            values[0].copy_(picked(bound, indices))
