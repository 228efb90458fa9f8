"""Runs one layer call of a script again from its recorded ops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from divergence.errors import ReplayError
from divergence.numerics.limits import Limit
from divergence.sides.torch import internals, pieces, settings, tensors
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.recorded.compiling import CompiledSteps
from divergence.sides.torch.recorded.events import Enter, Event, Exit, Fetch, RecordedOp, Value
from divergence.sides.torch.recorded.interpreter import Interpreter
from divergence.sides.torch.recorded.program import OpSequence
from divergence.sides.torch.replay.guided_replay import GuidedReplay, Inspecting, StoredPass
from divergence.sides.torch.subject import Placement, Subject
from divergence.spec import LIKE_ITS_MODEL, Variant
from divergence.terms import CHANGED_ARGUMENT, CallKey, Role, Slot
from divergence.trace.schema import COMPILED, Entry


@dataclass
class ScriptCall:
    """All that is kept of one call of a script's model."""

    program: OpSequence
    state: Placement  # copies on the CPU, from before the call
    flags: dict[str, Any]
    compiled: Mapping[str, pieces.Compiled]
    compilations: dict[tuple[CallKey, str], CompiledSteps] = field(default_factory=dict)  # by back end


@dataclass
class RecordedPass(StoredPass):
    script: ScriptCall

    @cached_property
    def first_at_point(self) -> dict[int | None, Entry]:
        return {e.point: e for e in reversed(self.capture.recording.role("input", "output"))}

    @cached_property
    def gradients_of(self) -> dict[int, list[Slot]]:
        """By each call's position, the gradients that its own code made."""
        found: dict[int, list[Slot]] = {}
        for entry in self.capture.recording.role("grad"):
            found.setdefault(entry.owner, []).append(entry.slot)
        return found


class OpReplay(GuidedReplay):
    """The children's results are handed in, unless the variant absorbs them."""

    def __init__(self, stage: RecordedPass, key: CallKey, variant: Variant, dense: bool = True) -> None:
        super().__init__(stage, key, variant, stub=True, dense=dense)
        self._pass, self._script, self._key = stage, stage.script, key
        self._model_is_compiled = bool(stage.script.compiled)
        self._interpreter = Interpreter(variant, self._fetch)
        self._wants_gradients = False
        self._parameters: list[torch.Tensor] = []
        self._open: list[tuple[CallKey, bool]] = []  # the running calls, and whether each is handed in
        self._first_places: dict[Value, int] = {}  # the entry whose values each one last had at a boundary

    def run(self, backward: bool, inspector: Inspecting | None = None) -> None:
        if self._script.program.obstacle:
            raise ReplayError(self._script.program.obstacle)
        events, device = list(self._events()), torch.device(self._side.device)
        compiled = None if inspector else self._compiled(events)
        self._wants_gradients = backward
        self._capture = capture = Capture(
            self, Subject(nn.Module()), {}, device, backward=backward, draw_key=None
        )
        capture.running_line = lambda: self._interpreter.source
        with ExitStack() as stack:
            stack.enter_context(settings.applied(self._side, self._script.flags))
            stack.callback(self._let_go)
            self._enter_arithmetic(stack, inspector)
            if compiled:
                self._play_compiled(events, compiled)
            else:
                with capture.watch:
                    self._play(events)
            self._forget_tensors()
            if backward:
                self._backward(self._parameters)
        self._require_faithful(events, is_inspected=inspector is not None)

    def _forget_tensors(self) -> None:
        self._interpreter.tensors.clear()
        self._live.clear()
        self._points.clear()

    def _let_go(self) -> None:
        """It and its capture hold each other, as do it and its interpreter."""
        self._capture.close()
        self._forget_tensors()
        self._parameters.clear()
        del self._capture, self._interpreter

    # Which events run

    def _runs(self, key: CallKey) -> bool:
        """Whether a call inside this one really runs. One that a compiled graph hides always does."""
        return key in self._variant.absorbed or key not in self._stage.positions

    def _has_boundary(self, key: CallKey) -> bool:
        return key == self._key or not self._runs(key)

    def _events(self) -> Iterator[Event]:
        """Of a child that is handed in, only the `Enter` and `Exit` are left. An absorbed one loses those."""
        program, entered = self._script.program, list[CallKey]()
        position, stop = program.spans[self._key].start, program.spans[self._key].stop
        while position < stop:
            event, position = program.events[position], position + 1
            if isinstance(event, Enter):
                entered.append(key := event.call.key)
                if key != self._key and not self._runs(key):
                    position = program.spans[key].stop - 1
                elif key != self._key:
                    self._has_parts = True
                    self._running += [self._stage.positions[key]] if key in self._stage.positions else []
                if not self._has_boundary(key):
                    continue
            elif isinstance(event, Exit) and not self._has_boundary(entered.pop()):
                continue
            yield event

    def _compiled(self, events: list[Event]) -> CompiledSteps | None:
        """The call's steps, if they are to run compiled. They never do under a reference or under noise."""
        how, own, name = self._switched.get("compile"), self._script.compiled, self._key.layer
        is_piece = COMPILED in self._before.calls[self._position].ops
        self._has_parts |= is_piece
        if self._variant.reference or self._variant.noise or how == "off" or not (how or is_piece):
            return None
        if how in (None, LIKE_ITS_MODEL):
            around = (each for outer, each in own.items() if outer == name or pieces.is_inside(name, [outer]))
            if (like := next(around, None)) is None:
                raise ReplayError("it runs as one piece")
            how, compiler = LIKE_ITS_MODEL, like.compiler
        else:
            compiler = partial(torch.compile, backend=how, dynamic=False)
        last = events[-1]
        assert isinstance(last, Exit) and how
        if (self._key, how) not in self._script.compilations:
            steps = [event for event in events if isinstance(event, RecordedOp)]
            self._script.compilations[self._key, how] = CompiledSteps(
                steps, [*last.outputs.values()], compiler
            )
        return self._script.compilations[self._key, how]

    # Running them

    def _play(self, events: list[Event]) -> None:
        last_uses = self._script.program.last_uses
        for event in events:
            self._play_one(event)
            for value in last_uses.get(event, ()):
                self._interpreter.tensors.pop(value, None)

    def _play_compiled(self, events: list[Event], compiled: CompiledSteps) -> None:
        for event in (event for event in events[:-1] if not isinstance(event, RecordedOp)):
            self._play_one(event)
        with internals.without_recompile_limit(), internals.compiling_on_this_thread(), torch.enable_grad():
            results = compiled.function(*map(self._interpreter.get, compiled.inputs))
        self._interpreter.tensors.update(zip(compiled.outputs, results))
        self._play_one(events[-1])

    def _play_one(self, event: Event) -> None:
        if isinstance(event, Enter):
            with internals.unwatched():
                self._enter(event)
        elif isinstance(event, Exit):
            with internals.unwatched():
                self._exit(event)
        else:
            self._interpreter.run(event)

    def _enter(self, event: Enter) -> None:
        key, is_first = event.call.key, not self._open
        is_handed_in = not is_first and not self._runs(key)
        if is_first:
            self._hand_in(key, "input", event.inputs)
        if is_handed_in:
            self._stubs.add(len(self._capture.recording.calls))
        self._capture.enter_recorded(event.call, self._crossing(key, "input", event.inputs))
        self._open.append((key, is_handed_in))

    def _exit(self, event: Exit) -> None:
        key, is_handed_in = self._open.pop()
        if is_handed_in:
            self._hand_in(key, "output", event.outputs)
        self._capture.exit_recorded(self._crossing(key, "output", event.outputs))

    def _place(self, slot: Slot) -> tuple[int, int]:
        """The positions of a slot's entry, and of the first entry that held its tensor."""
        alias_of = self._before.entries[place := self._stage.places[slot]].alias_of
        return place, place if alias_of is None else alias_of

    def _crossing(self, key: CallKey, role: Role, values: dict[str, Value]) -> list[tuple[str, torch.Tensor]]:
        made = self._interpreter.tensors
        for path, value in values.items():
            tensor = self._interpreter.get(value)
            if (slot := Slot(*key, role, path)) not in self._stage.places:
                continue  # inside a compiled graph
            place, first = self._place(slot)
            if self._before.entries[place].point is not None and not tensor.requires_grad:
                made[value] = tensors.differentiable(self._anchor, tensor.detach())  # by `requires_grad_()`
            self._crossed(value, place, first)
        return [(path, made[value]) for path, value in values.items()]

    def _crossed(self, value: Value, place: int, first: int) -> None:
        self._first_places[value] = first
        self._remember(self._before.entries[place], first, self._interpreter.tensors[value])

    def _hand_in(self, key: CallKey, role: Role, values: dict[str, Value]) -> None:
        """Take these tensors from the store. One that is at hand is changed in place, as the child did."""
        made = self._interpreter.tensors
        for path, value in values.items():
            place, first = self._place(Slot(*key, role, path))
            if value not in made:
                made[value] = self._tensor(place)
            elif self._first_places.get(value) != first and (new := self._tensor(place)) is not made[value]:
                if new.requires_grad and made[value].grad_fn is not None:
                    made[value].copy_(new)
                else:
                    tensors.overwrite(made[value], new.detach())
                self._points.pop(self._before.entries[place].point, None)  # type: ignore[arg-type]
            self._crossed(value, place, first)

    def _fetch(self, fetch: Fetch) -> torch.Tensor:
        stored = None if fetch.slot is None else self._tensor(self._stage.places[fetch.slot])
        if fetch.slot and stored is not None and not fetch.cells:
            if (point := self._before.entries[self._stage.places[fetch.slot]].point) is not None:
                total = self._pass.first_at_point[point].slot
                self._mark(stored, total.with_role("input_grad" if total.role == "input" else "output_grad"))
            return stored
        original = self._script.state[fetch.cells[0]] if fetch.cells else fetch.copy
        assert original is not None
        tensor = self._converted(original.detach(), fetch.device).clone()
        if fetch.cells and (newer := fetch.copy if stored is None else stored) is not None:
            tensors.overwrite(tensor, newer.detach())
        if self._noise:
            self._noise.jitter(tensor)
        if original.requires_grad:
            self._parameters += [tensor.requires_grad_()] if self._wants_gradients else []
            for cell in fetch.cells:
                self._mark(tensor, Slot(cell.layer, 0, "param_grad", cell.path))
        return tensor

    def _mark(self, tensor: torch.Tensor, total: Slot) -> None:
        if self._wants_gradients and internals.running_node() is None:
            self._capture.gradients.mark(tensor, total, {})

    # Whether the ops were all that happened

    def _require_faithful(self, events: list[Event], is_inspected: bool) -> None:
        first, last = events[0], events[-1]
        assert isinstance(first, Enter) and isinstance(last, Exit)
        if self._wants_gradients and not self._variant.absorbed:
            # A write to a view sends the gradient to the view's base, which no call alone has.
            writes_to_arguments = any(path.startswith(CHANGED_ARGUMENT) for path in last.outputs)
            for slot in self._pass.gradients_of.get(self._position, ()):
                if slot not in self.results and not (writes_to_arguments and slot.path.startswith("/")):
                    raise ReplayError("its gradients pass through code that no op shows")
        # Otherwise one of torch's own layers that did not repeat would be called nondeterministic.
        if first.has_hooks and first.call.builtin and self._variant == Variant() and not is_inspected:
            for slot, result in self.results.items():
                limit, stored = Limit.nominal(result.dtype), self._stage.guide.values(slot)
                if stored is not None and not limit.admits(limit.measure(stored, result)):
                    raise ReplayError("its hooks change it in a way that no op shows")
