"""What every replay of one layer call does: it takes stored tensors in, and collects what the call makes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from divergence.errors import ReplayError
from divergence.numerics.formats import Array
from divergence.sides.sinks import HANDED_ON, Guide, Passing
from divergence.sides.torch import internals, tensors
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.quantised import on_a_grid
from divergence.sides.torch.replay.arithmetic import EmulateTf32, InFloat64, NarrowArithmetic, Noise, widen
from divergence.sides.torch.replay.rounding_noise import RoundingNoise
from divergence.sides.torch.subject import cast, onto
from divergence.spec import SideSpec, Variant
from divergence.terms import CallKey, Slot
from divergence.trace.schema import Entry, Recording

_REFERENCE = SideSpec.parse("cpu+fastpath=off+sdpa=math+deterministic=off")
Inspecting = Callable[[Capture], AbstractContextManager[Any]]  # gives a mode that looks at a replay's ops


@dataclass
class StoredPass:
    """A finished pass on one side, and the values to replay its calls on."""

    side: SideSpec
    capture: Capture
    guide: Guide

    def __post_init__(self) -> None:
        recording = self.capture.recording
        self.positions = {call.key: position for position, call in enumerate(recording.calls)}
        self.places = {entry.slot: place for place, entry in enumerate(recording.entries)}


class GuidedReplay(ABC):
    """With `stub` off the children really run, guided; with `dense` off, float64 keeps the strides."""

    _capture: Capture  # while it runs

    def __init__(self, stage: StoredPass, key: CallKey, variant: Variant, stub: bool, dense: bool) -> None:
        self._stage, self._variant, self._stub = stage, variant, stub
        self._before = stage.capture.recording
        self._position = stage.positions[key]
        self._running = [self._position]  # the calls whose code really runs
        self._side = _REFERENCE if variant.reference else stage.side
        for name, value in variant.switches:
            self._side = self._side.changed(name, value)
        self._switched = dict(variant.switches)
        self._dense = (variant.reference and dense) or "layout" in self._switched
        noise = Noise(variant.noise, variant.amplitude, variant.seed) if variant.noise else None
        self._narrow = NarrowArithmetic(noise) if noise and variant.reference else None
        self._noise = RoundingNoise(variant.noise, variant.seed) if noise and not variant.reference else None
        self._anchor = torch.zeros((), requires_grad=True)
        self._live: dict[int, torch.Tensor] = {}  # by the position of the first entry that held it
        self._points: dict[int, torch.Tensor] = {}
        self._stubs: set[int] = set()
        self._has_parts = False  # layers that run as its own code
        self._model_is_compiled = False  # in whole or in part
        self.results: dict[Slot, Array] = {}

    @abstractmethod
    def run(self, backward: bool, inspector: Inspecting | None = None) -> None:
        """Fill in `results`."""

    def _converted(self, tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
        """A weight as this replay wants it. `device` is where the side has it."""
        if not self._variant.reference:
            return onto(tensor, SideSpec(str(device), self._variant.switches))
        wide = widen(tensor)
        return wide.contiguous() if self._dense and tensors.is_dense(wide) else wide

    def _enter_arithmetic(self, stack: ExitStack, inspector: Inspecting | None) -> None:
        if self._variant.reference:
            stack.enter_context(InFloat64(self._narrow, self._variant.mantissa))
        elif self._side.get("tf32") == "emulate":
            stack.enter_context(EmulateTf32())
        if self._noise:
            stack.enter_context(self._noise)
        if inspector:
            stack.enter_context(inspector(self._capture))

    def _backward(self, parameters: list[torch.Tensor]) -> None:
        edges, seeds = [], []
        with internals.unwatched():
            for point in self._capture.gradients.points:
                if point.producer >= 0 and point.producer not in self._stubs:
                    given = (self._from_outside(slot) for slot in point.slots)
                    if (values := next((v for v in given if v is not None), None)) is not None:
                        edges.append(point.edge)
                        seeds.append(self._seed(point.slots[0], values, point.dtype, point.device))
        if edges:
            self._capture.gradients.attach(edges)
            torch.autograd.backward(edges, seeds, inputs=[self._anchor, *parameters])

    def _from_outside(self, total: Slot) -> Array | None:
        """A result's gradient, less what the calls that run here will add to it again."""
        guide, place = self._stage.guide, self._stage.places.get(total)
        if (values := guide.values(total)) is None or place is None or not self._has_parts:
            return values
        point, running = self._before.entries[place].point, set(self._running)
        inside = (
            guide.values(e.slot) for e in self._before.role("grad") if e.point == point and e.owner in running
        )
        parts = [part.wide() for part in inside if part is not None]
        return Array.rounded(values.wide() - sum(parts), values.dtype) if parts else values

    def _seed(self, slot: Slot, values: Array, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        tensor, place = tensors.from_array(values), self._stage.places.get(slot)
        if place is None or self._dense:
            return tensor.to(device, dtype)
        return tensors.laid_out(tensor, self._before.entries[place].tensor, dtype, device)

    def _tensor(self, place: int) -> torch.Tensor:
        """A forward entry as a tensor: the guide's values, with this side's dtype, strides and aliasing."""
        entry = self._before.entries[place]
        first = place if entry.alias_of is None else entry.alias_of
        if first in self._live:
            return self._live[first]
        values = self._stage.guide.values(entry.slot)
        if values is None:
            raise ReplayError(f"{entry.role} {entry.path} of {entry.layer!r} is not stored")
        device, requires_grad = self._stage.capture.traits[place]
        like = torch.empty(0, dtype=getattr(torch, entry.tensor.dtype))
        dtype = (
            widen(like.dtype) if self._variant.reference else cast(like, self._switched.get("dtype")).dtype
        )
        layout = tensors.layout_of(like) if self._dense else entry.tensor
        tensor = tensors.laid_out(
            tensors.from_array(values), layout, dtype, widen(device) if self._variant.reference else device
        )
        if self._narrow and tensors.is_float(tensor):
            moved = self._narrow.round(tensor)
            tensors.overwrite(tensor, torch.where(tensor == tensor.real.round(), tensor, moved))
        if self._variant.bits and (input_bits := self._variant.bits[1]):
            tensors.overwrite(tensor, on_a_grid(tensor, input_bits, is_weight=False))
        if self._noise:
            self._noise.jitter(tensor)
        if requires_grad:
            with torch.enable_grad():
                if entry.point in self._points and self._points[entry.point].shape == tensor.shape:
                    copy = self._points[entry.point].to(tensor.device, tensor.dtype, copy=True)
                    tensor = copy if copy.stride() == tensor.stride() else _restrided(copy, tensor)
                else:
                    tensor = tensors.differentiable(self._anchor, tensor)
        self._remember(entry, first, tensor)
        return tensor

    def _remember(self, entry: Entry, first: int, tensor: torch.Tensor) -> None:
        self._live[first] = tensor
        if entry.point is not None:
            self._points.setdefault(entry.point, tensor)

    def take(self, entry: Entry, tensor: Passing, recording: Recording) -> Array | None:
        """As the sink: collect what the call's own code makes, and keep it on the guide's values."""
        if entry.role == "draw":
            if (drawn := self._stage.guide.values(entry.slot)) is None and self._has_parts:
                raise ReplayError("it draws random numbers that cannot be shared")
            return drawn
        if entry.role in HANDED_ON:
            seeded = self._stub and entry.role != "whole_grad"
            return None if seeded or entry.owner < 0 else self._stage.guide.values(entry.slot)
        if not (entry.is_own_work or self._was_own_work(entry)) or entry.owner in self._stubs:
            return None
        if entry.owner == 0:
            self.results[entry.slot] = tensor.host() if entry.role == "grad" else tensor.host().copy()
            if not entry.is_own_work:
                return None
            if self._model_is_compiled and entry.slot[:3] == (*recording.calls[0].key, "output"):
                return None  # compiled code goes back through its own result, so its reference must too
        return None if entry.role == "grad" else self._stage.guide.values(entry.slot)

    def _was_own_work(self, entry: Entry) -> bool:
        """The code may hand a tensor on as it is here, and have made a new one on its own device."""
        place = self._stage.places.get(entry.slot)
        return entry.owner == 0 and place is not None and self._before.entries[place].is_own_work


def _restrided(copy: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Give a copy the strides that it had in the pass, where a dense layout allows that."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    if wanted.is_contiguous():
        return copy.contiguous()
    layout = formats.get(wanted.dim())
    return (
        copy.contiguous(memory_format=layout)
        if layout and wanted.is_contiguous(memory_format=layout)
        else copy
    )
