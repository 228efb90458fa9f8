"""Runs one layer call again on stored inputs, with its children's results handed in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from divergence.errors import ReplayError
from divergence.numerics.formats import Array
from divergence.sides.sinks import HANDED_ON, Guide, Read
from divergence.sides.torch import internals, pieces, settings, tensors, trees
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.device_parity import device_parity
from divergence.sides.torch.loaders.wrappers import unwrapped
from divergence.sides.torch.passes import Passes
from divergence.sides.torch.quantised import on_a_grid
from divergence.sides.torch.replay.arithmetic import EmulateTf32, InFloat64, NarrowArithmetic, Noise, widen
from divergence.sides.torch.replay.rounding_noise import RoundingNoise
from divergence.sides.torch.subject import Cell, Placement, Subject, cast, convert, for_pass, install, onto
from divergence.spec import LIKE_ITS_MODEL, SideSpec, Variant
from divergence.terms import CHANGED_ARGUMENT, CallKey, Role, Slot
from divergence.trace.schema import COLLECTIVE, COMPILED, Entry, Recording

_REFERENCE = SideSpec.parse("cpu+fastpath=off+sdpa=math+deterministic=off")


@dataclass
class Stage:
    """A finished pass on one side, and the values to replay its calls on."""

    subject: Subject
    side: SideSpec
    passes: Passes
    placement: Placement
    capture: Capture
    guide: Guide
    step: int

    def __post_init__(self) -> None:
        recording = self.capture.recording
        self.positions = {call.key: position for position, call in enumerate(recording.calls)}
        self.places = {entry.slot: place for place, entry in enumerate(recording.entries)}
        self.cells = {cell.name: cell for cell in self.placement}
        self.own_cells: dict[str, list[Cell]] = defaultdict(list)
        for cell in self.placement:
            self.own_cells[cell.layer].append(cell)


class Replay:
    """With `stub` off the children really run, guided; with `dense` off, float64 keeps the strides."""

    def __init__(
        self, stage: Stage, key: CallKey, variant: Variant, stub: bool = True, dense: bool = True
    ) -> None:
        self._stage, self._variant, self._stub = stage, variant, stub
        self._before = stage.capture.recording
        self._position = stage.positions[key]
        self._family = range(self._position, stage.capture.plans[self._position].end)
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
        self.results: dict[Slot, Array] = {}

    def _running(self) -> list[int]:
        """The calls whose code really runs."""
        calls, running = self._before.calls, [self._position]
        for position in self._family[1:]:
            if not self._stub or (
                calls[position].key in self._variant.absorbed and calls[position].parent in running
            ):
                running.append(position)
        return running

    def _converted(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._variant.reference:
            return onto(tensor, SideSpec(self._side.device, self._variant.switches))
        wide = widen(tensor)
        return wide.contiguous() if self._dense and tensors.is_dense(wide) else wide

    def run(
        self, backward: bool, inspector: Callable[[Capture], AbstractContextManager[Any]] | None = None
    ) -> None:
        stage, calls, plans = self._stage, self._before.calls, self._stage.capture.plans
        subject, running = stage.subject, self._running()
        if any(COLLECTIVE in calls[position].ops for position in running):
            raise ReplayError("it talks to other ranks")
        whole = [calls[position].layer for position in running if COMPILED in calls[position].ops]
        if any(name not in stage.passes.compiled for name in whole):
            raise ReplayError("it runs as one piece")
        self._has_parts = bool(whole or len(running) > 1) and self._stub
        compiled = {} if inspector else self._compiled(whole)
        names = {calls[position].layer for position in self._family}
        read = [stage.cells[name] for position in running for name in calls[position].uses]
        read += [cell for position in running for cell in stage.own_cells[calls[position].layer]]
        state = for_pass({cell: stage.placement[cell] for cell in read})
        state = convert(state, self._converted)
        if bits := self._variant.bits:
            state = convert(state, lambda tensor: on_a_grid(tensor, bits[0], is_weight=True))
        nearby = {cell: stage.placement[cell] for name in names for cell in stage.own_cells[name]}
        plan = plans[self._position]
        modules = {*plan.layer.modules(), *(subject.layers[name] for name in names | {c.layer for c in read})}
        device = torch.device(self._side.device)
        self._capture = capture = Capture(self, subject, state, device, backward=backward, draw_key=None)
        for position in reversed(self._family):
            capture.counts[calls[position].layer] = calls[position].call
        watched = {
            calls[p].layer: plans[p].layer for p in self._family if calls[p].key not in self._variant.absorbed
        }
        with ExitStack() as stack:
            stack.enter_context(subject.borrowed(modules, {**nearby, **state}))
            stack.enter_context(settings.applied(self._side, stage.passes.flags))
            stack.enter_context(stage.passes.attention.applied())
            stack.enter_context(settings.seeded(device, 0))
            stack.enter_context(subject.anatomy.scope(device))
            stack.callback(delattr, self, "_capture")  # each holds the other
            stack.callback(capture.close)
            for module in modules:  # also those that a fused kernel never called
                module.training = stage.capture.modes.get(id(module), module.training)
            for position in reversed(running):
                plans[position].attributes.restore()
            install({**nearby, **state}, modules)
            capture.mark_parameters()
            args, kwargs = trees.map_batch(plan.arguments, self._filler(self._position, "input"))
            if self._variant.reference:
                stack.enter_context(InFloat64(self._narrow))
            elif self._side.get("tf32") == "emulate":
                stack.enter_context(EmulateTf32())
            if self._noise:
                stack.enter_context(self._noise)
            if inspector:
                stack.enter_context(inspector(capture))
            capture.sealed = {name: each.run for name, each in compiled.items()}
            zeroes = stage.passes.zeroes_hidden_dropout
            exact = self._variant.reference or "dtype" in self._switched
            with (
                torch.set_grad_enabled(plan.grad),
                settings.autocast(device.type, None if exact else plan.autocast),
                device_parity(self._side, plan.layer.training, (lambda: None) if zeroes else None),
                pieces.uncompiled(not compiled),
                pieces.without_dropout(modules if stage.passes.has_no_dropout else ()),
                internals.compiling_on_this_thread() if compiled else internals.without_checkpointing(),
                capture.watching(watched, self._around),
            ):
                plan.layer(*args, **kwargs)
            self._live.clear()
            self._points.clear()
            if backward:
                self._backward([t for t in state.values() if t.requires_grad])

    def _compiled(self, whole: list[str]) -> dict[str, pieces.Compiled]:
        """What runs compiled in this replay. Nothing does under a reference or under noise."""
        how, own = self._switched.get("compile"), self._stage.passes.compiled
        name, layer = (
            self._before.calls[self._position].layer,
            self._stage.capture.plans[self._position].layer,
        )
        if self._variant.reference or self._variant.noise or how == "off":
            return {}
        if how is None or (how == LIKE_ITS_MODEL and name in own):
            return {each: own[each] for each in ([name] if how else whole)}
        if how == LIKE_ITS_MODEL:
            return {name: next(own[outer] for outer in own if pieces.is_inside(name, [outer])).like(layer)}
        return {name: pieces.Compiled.of(pieces.with_own_cache(unwrapped(layer)), how)}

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
        point, running = self._before.entries[place].point, set(self._running())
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

    def _filler(self, position: int, role: Role) -> Callable[[str, Any], torch.Tensor]:
        def fill(path: str, _: Any) -> torch.Tensor:
            slot = Slot(*self._before.calls[position].key, role, path)
            if slot not in self._stage.places:
                raise ReplayError(f"{role} {path} of {slot.layer!r} could not be recorded")
            return self._tensor(self._stage.places[slot])

        return fill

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

    def _around(self, name: str, layer: nn.Module, run: Callable[..., Any], batch: trees.Batch) -> Any:
        position = self._stage.positions.get(CallKey(name, self._capture.counts[name]))
        if not self._capture.stack or not self._stub:
            return self._capture.around(name, layer, run, batch)
        if position is None:
            raise ReplayError(f"it called {name!r} more often than before")
        self._stubs.add(len(self._capture.plans))
        result = self._capture.around(name, layer, lambda *_, **__: self._hand_in(position, batch), batch)
        for skipped in range(position + 1, self._stage.capture.plans[position].end):
            self._capture.counts[self._before.calls[skipped].layer] += 1
        return result

    def _hand_in(self, position: int, batch: trees.Batch) -> Any:
        """Stand in for a child: give its stored results, and change the arguments that it changed."""
        call, places = self._before.calls[position], self._stage.places
        with internals.unwatched():
            inputs = trees.split(batch, trees.map_batch)[1]
            for path, tensor in inputs:
                if (place := places.get(Slot(call.layer, call.call, "input", path))) is not None:
                    entry = self._before.entries[place]
                    self._remember(entry, place if entry.alias_of is None else entry.alias_of, tensor)
            for path, tensor in inputs:
                if (
                    place := places.get(Slot(call.layer, call.call, "output", CHANGED_ARGUMENT + path))
                ) is not None:
                    entry = self._before.entries[place]
                    if (new := self._tensor(place)) is not tensor:
                        tensor.copy_(new)
                        self._live[place if entry.alias_of is None else entry.alias_of] = tensor
                        self._points.pop(entry.point, None)  # type: ignore[arg-type]
                        self._remember(entry, place if entry.alias_of is None else entry.alias_of, tensor)
            return trees.map_leaves(
                self._stage.capture.plans[position].result, self._filler(position, "output")
            )

    def take(self, entry: Entry, read: Read, recording: Recording) -> Array | None:
        """As the sink: collect what the call's own code makes, and keep it on the guide's values."""
        if entry.role == "draw":
            if (drawn := self._stage.guide.values(entry.slot)) is None and self._has_parts:
                raise ReplayError("it draws random numbers that cannot be shared")
            return drawn
        if entry.role in HANDED_ON:
            seeded = self._stub and entry.role != "whole_grad"
            return None if seeded or entry.owner < 0 else self._stage.guide.values(entry.slot)
        if not entry.is_own_work or entry.owner in self._stubs:
            return None
        if entry.owner == 0:
            self.results[entry.slot] = read() if entry.role == "grad" else read().copy()
            if self._stage.passes.compiled and entry.slot[:3] == (*recording.calls[0].key, "output"):
                return None  # compiled code goes back through its own result, so its reference must too
        return None if entry.role == "grad" else self._stage.guide.values(entry.slot)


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
