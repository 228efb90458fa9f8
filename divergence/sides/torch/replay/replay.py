"""Runs one layer call again on stored inputs, with its children's results handed in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from divergence.errors import ReplayError
from divergence.sides.torch import internals, pieces, settings, trees
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.device_parity import device_parity
from divergence.sides.torch.loaders.wrappers import unwrapped
from divergence.sides.torch.passes import Passes
from divergence.sides.torch.quantised import on_a_grid
from divergence.sides.torch.replay.guided_replay import GuidedReplay, Inspecting, StoredPass
from divergence.sides.torch.subject import Cell, Placement, Subject, convert, for_pass, install
from divergence.spec import LIKE_ITS_MODEL, Variant
from divergence.terms import CHANGED_ARGUMENT, CallKey, Role, Slot
from divergence.trace.schema import COLLECTIVE, COMPILED


@dataclass
class PassWithModel(StoredPass):
    """A pass whose model is at hand."""

    subject: Subject
    passes: Passes
    placement: Placement
    step: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cells = {cell.name: cell for cell in self.placement}
        self.own_cells: dict[str, list[Cell]] = defaultdict(list)
        for cell in self.placement:
            self.own_cells[cell.layer].append(cell)


class Replay(GuidedReplay):
    """It calls the layer itself."""

    _stage: PassWithModel

    def __init__(
        self, stage: PassWithModel, key: CallKey, variant: Variant, stub: bool = True, dense: bool = True
    ) -> None:
        super().__init__(stage, key, variant, stub, dense)
        self._family = range(self._position, stage.capture.plans[self._position].end)
        self._model_is_compiled = bool(stage.passes.compiled)
        calls, running = self._before.calls, self._running
        for position in self._family[1:]:
            if not self._stub or (
                calls[position].key in self._variant.absorbed and calls[position].parent in running
            ):
                running.append(position)

    def run(self, backward: bool, inspector: Inspecting | None = None) -> None:
        stage, calls, plans = self._stage, self._before.calls, self._stage.capture.plans
        subject, running = stage.subject, self._running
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
        # A kernel of the layer's own may read the weights of a child that is never called.
        inside = [name for position in running for name in subject.families[calls[position].layer]]
        parents = {calls[position].layer for position in running}
        unseen = (name for name in inside if name not in names and name.rpartition(".")[0] in parents)
        is_custom = not all(calls[position].builtin for position in running)
        read += [cell for name in (unseen if is_custom else ()) for cell in stage.own_cells[name]]
        state = self._placed(for_pass({cell: stage.placement[cell] for cell in read}))
        state = convert(state, lambda tensor: self._converted(tensor, tensor.device))
        if bits := self._variant.bits:
            state = convert(state, lambda tensor: on_a_grid(tensor, bits[0], is_weight=True))
        others = (cell for name in {*names, *inside} for cell in stage.own_cells[name] if cell not in state)
        nearby = self._placed({cell: stage.placement[cell] for cell in others})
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
            self._enter_arithmetic(stack, inspector)
            capture.sealed = {name: each.run for name, each in compiled.items()}
            zeroes = stage.passes.zeroes_hidden_dropout
            exact = self._variant.reference or "dtype" in self._switched
            with (
                torch.set_grad_enabled(plan.grad),
                settings.autocast(device.type, None if exact else plan.autocast),
                device_parity(self._side, plan.layer.training, (lambda: None) if zeroes else None),
                stage.passes.concessions.applied(device),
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

    def _placed(self, state: Placement) -> Placement:
        return state if self._variant.reference else self._stage.passes.on_device(state)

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

    def _filler(self, position: int, role: Role) -> Callable[[str, Any], torch.Tensor]:
        def fill(path: str, _: Any) -> torch.Tensor:
            slot = Slot(*self._before.calls[position].key, role, path)
            if slot not in self._stage.places:
                raise ReplayError(f"{role} {path} of {slot.layer!r} could not be recorded")
            return self._tensor(self._stage.places[slot])

        return fill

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
