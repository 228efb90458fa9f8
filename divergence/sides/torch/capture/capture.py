"""Watches one pass: every tensor that crosses a layer boundary goes to a sink, which may replace it."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import GradientEdge

from divergence.errors import summary
from divergence.numerics.formats import Array, coarsest, format_of
from divergence.sides.layers import plain_arguments
from divergence.sides.patching import patched
from divergence.sides.sinks import Sink
from divergence.sides.torch import internals, pieces, quantised, tensors, trees
from divergence.sides.torch.attributes import Snapshot
from divergence.sides.torch.capture import attention_masks, counting, sources, values
from divergence.sides.torch.capture.boundaries import intercepted
from divergence.sides.torch.capture.gradients import Gradients
from divergence.sides.torch.capture.watch import Watch
from divergence.sides.torch.capture.writes import Writes, is_lazy
from divergence.sides.torch.fixed_devices import with_lengths_as_lists
from divergence.sides.torch.on_demand import OnDemand
from divergence.sides.torch.on_device import PassingTensor
from divergence.sides.torch.ops import map_values
from divergence.sides.torch.subject import Placement, Subject
from divergence.sides.torch.trees import Batch, Leaves
from divergence.terms import ADDED_ARGUMENT, CHANGED_ARGUMENT, WRITTEN_BUFFER, WRITTEN_STATE, Role, Slot
from divergence.trace.schema import (
    COMPILED,
    ON_QUANTISED_TENSORS,
    READS_NUMBER,
    Call,
    Entry,
    Recording,
    Unchecked,
)

if TYPE_CHECKING:
    from divergence.sides.torch.recorded.recorder import OpRecorder

_HIDDEN_DROPOUT = (
    "dropout inside an attention or RNN kernel cannot be shared, so it was set to zero on both sides"
)


@dataclass
class CallPlan:
    """What it takes to make one call again, less the values of its tensors."""

    layer: nn.Module
    attributes: Snapshot
    arguments: Batch
    grad: bool
    autocast: str | None
    result: Any = None
    end: int = 0  # the position after its last descendant in `calls`


class _Plain(NamedTuple):
    """A result that is no tensor."""

    value: Any
    made: torch.Tensor  # as the call returned it
    recorded: torch.Tensor  # as the sink left it


class Capture:
    """`draw_key` seeds the shared random draws; with None, the model's own draws stand."""

    def __init__(
        self,
        sink: Sink,
        subject: Subject,
        state: Placement,
        device: torch.device,
        *,
        backward: bool,
        draw_key: str | None,
        keep_parameter_grads: bool = False,
    ) -> None:
        self.recording = Recording(holds_state=True)
        self.plans: list[CallPlan] = []
        self.traits: dict[int, tuple[torch.device, bool]] = {}  # a forward entry's device and requires_grad
        self.modes: dict[int, bool] = {}  # whether each module, by id, was in train mode
        self.counts: Counter[str] = Counter()
        self.children: list[int] = []  # how many of each call's children have ended
        self.stack: list[int] = []
        self.written_parameters: list[tuple[torch.Tensor, torch.Tensor]] = []  # with their values, now undone
        self.failed: tuple[str, list[tuple[int, ...]]] | None = None  # the layer that raised, its inputs
        self.sealed: dict[str, pieces.Run] = {}  # layers that run as one piece, unwatched
        self.most_calls = counting.MOST_CALLS
        self.survives_failure = self.has_failed = self.has_too_many_calls = False
        self.op_recorder: OpRecorder | None = None  # for a script's call, which only its ops can repeat
        self.running_line: Callable[[], str | None] = sources.caller  # of the user's code
        self.gradients = Gradients(self, keep_parameter_grads)
        self.writes = Writes(subject, state)
        self.watch = Watch(self, state, draw_key)
        self._sink, self._state, self.device, self._backward = sink, state, device, backward
        self._suspended: Callable[[], AbstractContextManager[None]] = nullcontext
        self._families = subject.families
        # Cached for this pass only, since `forward` can be replaced.
        self._definition: Callable[[type, bool], str | None] = cache(sources.definition)
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], int | None, int]] = {}
        self._plain: dict[int, _Plain] = {}  # by the value's id

    def mark_parameters(self, layers: Mapping[str, nn.Module] | None = None) -> None:
        for cell, tensor in self._state.items():
            if self._backward and (layers is None or cell.layer in layers):
                self.gradients.mark(tensor, Slot(cell.layer, 0, "param_grad", cell.path), {})

    @contextmanager
    def watching(self, layers: Mapping[str, nn.Module], around: Any = None) -> Iterator[None]:
        def elsewhere(name: str) -> None:
            self.skip(name, "it runs on another thread; it was compared as part of its caller")
            if self.op_recorder:
                self.op_recorder.refuse("a part of it runs on another thread")

        with (
            intercepted(layers, around or self.around, elsewhere) as self._suspended,
            self.op_recorder.installed() if self.op_recorder else nullcontext(),
            patched(torch, "ctc_loss", with_lengths_as_lists(torch.ctc_loss)),
            self.watch,
        ):
            yield

    def is_watching(self) -> bool:
        """Whether the code that asks is the model's own, in the thread whose ops are seen."""
        return bool(self.stack) and not self.has_failed and internals.is_active(self.watch)

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Our own code runs inside this. If it `survives_failure`, the model goes on unrecorded."""
        try:
            with internals.unwatched():
                yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        if not self.survives_failure:
            raise error
        if not self.has_failed:
            layer = self.recording.calls[self.stack[-1]].layer if self.stack else ""
            what = f"a call of {self.recording.model}, from {self.recording.named(layer) or 'its start'} on"
            self.skip(what, f"recording failed: {summary(error)}", essential=True)
        self.has_failed = True

    def skip(self, what: str, reason: str, essential: bool = False) -> None:
        if (item := Unchecked(what, reason, essential)) not in self.recording.unchecked:
            self.recording.unchecked.append(item)

    def dropout_zeroed(self) -> None:
        layer = self.recording.calls[self.stack[-1]].layer if self.stack else ""
        self.skip(f"dropout in {layer or 'the model'}", _HIDDEN_DROPOUT)

    def around(self, name: str, layer: nn.Module, run: Callable[..., Any], batch: Batch) -> Any:
        if self.has_failed:
            return self._run(name, run, batch)
        position, inputs, versions = -1, Leaves(), {}
        with self.own_work():
            skeleton, inputs = trees.split(batch, trees.map_batch)
            if self.stack and not all(tensors.is_readable(tensor) for _, tensor in inputs):
                self.skip(
                    name,
                    "its inputs are nested or transformed tensors; it was compared as part of its parent",
                )
            elif self.survives_failure and len(self.plans) >= self.most_calls:
                self.has_failed = self.has_too_many_calls = True
            else:
                position = self._enter(name, layer, batch, skeleton, inputs)
                versions = {path: (tensor, self.writes.version(tensor)) for path, tensor in inputs}
        if position < 0:
            return self._run(name, run, batch)
        call = self.recording.calls[position]
        try:
            result = self._run(name, run, batch)
            with self.own_work():
                if name in self.sealed:
                    self._note_sealed(call, layer)
                result = result if self.has_failed else self._exit(position, layer, batch, versions, result)
        except Exception:
            self.failed = self.failed or (name, [tuple(t.shape) for _, t in inputs if not t.is_nested])
            raise
        finally:
            self.plans[position].end = len(self.plans)
            self._end_call()
        return result

    def _end_call(self) -> None:
        call = self.recording.calls[self.stack.pop()]
        call.stop = len(self.recording.entries)
        self.gradients.now_running(call.parent)
        if call.parent >= 0:
            self.children[call.parent] += 1
        if self.op_recorder:
            self.op_recorder.left()

    def enter_recorded(self, like: Call, inputs: Leaves) -> None:
        """Begin a call that is made of recorded ops. `inputs` has the state that its caller wrote too."""
        position, parent = len(self.recording.calls), self.stack[-1] if self.stack else -1
        call = Call(like.layer, like.call, like.type, parent, len(self.recording.entries))
        call.training, call.builtin, call.source = like.training, like.builtin, like.source
        self.recording.calls.append(call)
        self.children.append(0)
        self._cross_recorded(position, "input", inputs, parent)
        self.stack.append(position)
        self.gradients.now_running(position)

    def exit_recorded(self, outputs: Leaves) -> None:
        self._cross_recorded(self.stack[-1], "output", outputs, self.stack[-1])
        self._end_call()

    def _cross_recorded(self, position: int, role: Role, leaves: Leaves, owner: int) -> None:
        for path, tensor in leaves:
            if path.startswith((WRITTEN_BUFFER, WRITTEN_STATE)):
                self._cross_written(position, role, path, tensor, owner)
            else:
                self._cross(position, role, [(path, tensor)], owner)

    def _run(self, name: str, run: Callable[..., Any], batch: Batch) -> Any:
        if name not in self.sealed:
            return run(*batch[0], **batch[1])
        # A script's own parameters are not copied: nothing is taken back there, and they may fill its memory.
        family, is_scripts = set(self._families[name]), self.survives_failure
        state = [
            t
            for cell, t in self._state.items()
            if cell.layer in family and not (is_scripts and isinstance(t, nn.Parameter))
        ]
        with self.writes.unseen(state), internals.without_mode(self.watch), self._suspended():
            return self.sealed[name](run, *batch)

    def _note_sealed(self, call: Call, layer: nn.Module) -> None:
        family = set(self._families[call.layer])
        call.ops, call.uses = [COMPILED], [cell.name for cell in self._state if cell.layer in family]
        call.quantisation = next(filter(None, map(quantised.quantisation_of, layer.modules())), None)
        if not quantised.quantisation_of(layer):
            what = f"the inside of {self.recording.named(call.layer) or 'the model'}"
            self.skip(what, "it is compiled or scripted, so it was recorded as one piece")

    def _enter(self, name: str, layer: nn.Module, batch: Batch, skeleton: Batch, inputs: Leaves) -> int:
        position, parent = len(self.plans), self.stack[-1] if self.stack else -1
        if position >= self.most_calls:
            raise counting.too_many() if position >= counting.MOST_CALLS else counting.ManyCalls()
        if parent < 0:
            self.modes = {id(module): module.training for module in layer.modules()}
        kind = self.device.type
        on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        autocast = tensors.dtype_name(torch.get_autocast_dtype(kind)) if on else None
        call = Call(
            name,
            self.counts[name],
            internals.class_name(layer),
            parent,
            len(self.recording.entries),
            len(self.recording.entries),
            training=layer.training,
            builtin=internals.own_class(layer).__module__.startswith("torch.nn.modules"),
            arguments=plain_arguments(vars(layer), *batch),
            source=self._source_of(layer),
        )
        self.recording.padding = self.recording.padding or attention_masks.padding_of(layer, batch)
        call.signature = sources.parameter_names(layer) if parent < 0 else ()
        self.counts[name] += 1
        self.recording.calls.append(call)
        self.children.append(0)
        self.plans.append(CallPlan(layer, Snapshot(layer), skeleton, torch.is_grad_enabled(), autocast))
        self._cross(position, "input", inputs, parent)
        if parent < 0:
            self.writes.since_last_look(self._families[name])
        else:  # what its caller wrote into it
            self._cross_state(position, "input", [name], parent)
        if self.op_recorder:
            self.op_recorder.entered(call, layer)
        self.stack.append(position)
        self.gradients.now_running(position)
        return position

    def _source_of(self, layer: nn.Module) -> str | None:
        """Under a script, a line of the user's own says more than one of a library."""
        own = self.recording.script_line and (self._definition(type(layer), True) or sources.own_line())
        return own or self._definition(type(layer), False) or sources.caller()

    def _exit(
        self,
        position: int,
        layer: nn.Module,
        batch: Batch,
        versions: dict[str, tuple[torch.Tensor, int | None]],
        result: Any,
    ) -> Any:
        call, plan = self.recording.calls[position], self.plans[position]
        others: list[tuple[str, Any]] = []
        plan.result, outputs = trees.split(result, other=lambda *found: others.append(found))
        # What it did to its arguments is its work too: in-place changes, a cache that grew.
        for path, tensor in trees.split(batch, trees.map_batch)[1]:
            before = versions.get(path)
            if before is None or before[0] is not tensor:
                outputs.append((ADDED_ARGUMENT + path, tensor))
            elif before[1] != self.writes.version(tensor):
                outputs.append((CHANGED_ARGUMENT + path, tensor))
        self._cross(position, "output", outputs, position)
        guided = self._cross_plain(position, others)
        self._cross_state(position, "output", self._families[call.layer], position)
        if plan.autocast and call.inner == plan.autocast:
            call.dtype = coarsest([call.dtype, plan.autocast])
        return map_values(result, lambda value: guided.get(id(value), value)) if guided else result

    def _cross_plain(self, position: int, results: list[tuple[str, Any]]) -> dict[int, float]:
        """Record results that are no tensors. Gives the floats that the sink replaced, by their ids."""
        call, guided = self.recording.calls[position], {}
        for path, value in results:
            if values.carries_no_result(value):
                continue
            if (tensor := values.as_tensor(value)) is None:
                if call.parent < 0:
                    self.skip(f"output {path}".strip(), f"a {type(value).__name__} cannot be compared", True)
                continue
            made = tensor.clone()
            if (
                (known := self._plain.get(id(value)))
                and known.made.shape == made.shape
                and known.made.equal(made)
            ):
                tensor = known.recorded  # a caller that hands it on unchanged has made nothing
            entry = self._record(Slot(call.layer, call.call, "output", path), tensor, position)
            self._note_made_by_python(entry)
            if type(value) is float and float(tensor) != value:
                guided[id(value)] = float(tensor)
                value, made = guided[id(value)], tensor
            self._plain[id(value)] = _Plain(value, made, tensor)
        return guided

    def _cross_state(self, position: int, role: Role, layers: list[str], owner: int) -> None:
        """Record the state of these layers that the call `owner` wrote."""
        call = self.recording.calls[position]
        # A number that came from no tensor, such as a timing, is no result.
        read_a_number = READS_NUMBER in self.recording.calls[owner].ops
        for name, value, has_same_values in self.writes.since_last_look(layers, read_a_number):
            path = name.removeprefix(f"{call.layer}.")
            own_buffers = dict(self.plans[position].layer.named_buffers(recurse=False))
            path = (WRITTEN_BUFFER if path in own_buffers else WRITTEN_STATE) + path
            if isinstance(value, torch.Tensor):
                self._cross_written(position, role, path, value, owner).same_values = has_same_values
            elif (tensor := values.as_tensor(value)) is not None:
                self._note_made_by_python(self._record(Slot(*call.key, role, path), tensor, owner))

    def _cross_written(self, position: int, role: Role, path: str, tensor: torch.Tensor, owner: int) -> Entry:
        entry = self._record(Slot(*self.recording.calls[position].key, role, path), tensor, owner)
        if is_lazy(tensor):  # the sink may have replaced its values
            self.writes.take_as_they_are([tensor])
        if self.op_recorder:
            self.op_recorder.crossed(entry.slot, tensor)
        if not tensor.is_leaf:
            self._mark(entry, tensor, position)
        return entry

    def _note_made_by_python(self, entry: Entry) -> None:
        """Recorded ops cannot make a number or an array again."""
        if self.op_recorder and entry.is_own_work and format_of(entry.tensor.dtype):
            layer = self.recording.named(self.recording.calls[entry.owner].layer) or "the model"
            note = f"No float64 check for the numbers and arrays that {layer} makes outside torch."
            self.recording.notes += [] if note in self.recording.notes else [note]

    def _cross(self, position: int, role: Role, leaves: Leaves, owner: int) -> None:
        calls = self.recording.calls
        call = calls[position]
        for path, tensor in leaves:
            if not tensors.is_readable(tensor):
                kind = "nested" if tensor.is_nested else tensors.dtype_name(tensor.dtype)
                what = f"{role} {path} of {call.layer or 'the model'}".replace("  ", " ")
                self.skip(what, f"{kind} tensors cannot be recorded", call.parent < 0 and role == "output")
                continue
            for user in (call, calls[owner]) if tensor.is_quantized and owner >= 0 else ():
                user.quantisation = user.quantisation or ON_QUANTISED_TENSORS
            entry = self._record(Slot(call.layer, call.call, role, path), tensor, owner)
            if self.op_recorder:
                self.op_recorder.crossed(entry.slot, tensor)
            for member in (call, calls[call.parent]) if call.parent >= 0 else (call,):
                member.dtype = coarsest([member.dtype, entry.tensor.dtype])
            self._mark(entry, tensor, position)

    def _record(self, slot: Slot, tensor: torch.Tensor, owner: int) -> Entry:
        """Emit a tensor at a boundary, as an alias if it has crossed one before and not changed since."""
        known, version = self._seen.get(id(tensor)), self.writes.version(tensor)
        unchanged = known and known[0]() is tensor and version is not None and known[1] == version
        entry = self.emit(slot, tensor, owner, known[2] if known and unchanged else None)
        place = len(self.recording.entries) - 1
        if entry.alias_of is None:
            self._seen[id(tensor)] = weakref.ref(tensor), version, place
        self.traits[place] = tensor.device, tensor.requires_grad
        self.watch.used(tensor, self.recording.calls[owner] if owner >= 0 else None)
        return entry

    def _mark(self, entry: Entry, tensor: torch.Tensor, position: int) -> None:
        """Have the tensor's gradient recorded, under the names that the call and its caller know it by."""
        parent, names = self.recording.calls[position].parent, {position: f"{entry.role}:{entry.path}"}
        if parent >= 0:
            names[parent] = f"child {self.children[parent]} {names[position]}"
        if self._backward:
            total = entry.slot.with_role("input_grad" if entry.role == "input" else "output_grad")
            entry.point = self.gradients.mark(tensor, total, names)

    def _note(
        self, slot: Slot, tensor: torch.Tensor, owner: int, alias_of: int | None, point: int | None = None
    ) -> tuple[Entry, Array | None]:
        entries = self.recording.entries
        stored = tensors.layout_of(tensor) if alias_of is None else entries[alias_of].tensor
        entry = Entry(*slot, stored, owner, alias_of, point)
        given = self._sink.take(entry, PassingTensor(tensor), self.recording)
        entries.append(entry)
        fits = (
            given is not None
            and given.shape == tuple(tensor.shape)
            and (tensors.is_dense(tensor) or tensor.is_quantized)
            and not isinstance(tensor, OnDemand)  # a weight that a layer is handed
        )
        return entry, given if fits else None

    def emit(self, slot: Slot, tensor: torch.Tensor, owner: int, alias_of: int | None = None) -> Entry:
        """Record a forward tensor. A replacement goes into its own memory, so that aliases agree."""
        entry, given = self._note(slot, tensor, owner, alias_of)
        if given is not None:
            self.writes.protect(tensor)
            new = tensors.from_array(given)
            if tensor.is_quantized or not tensor.is_cpu:  # otherwise the copy casts, with no temporary
                new = new.to(torch.float32 if tensor.is_quantized else tensor.dtype)
            tensors.overwrite(tensor, new)
        return entry

    def emit_gradient(
        self, slot: Slot, gradient: torch.Tensor, owner: int, point: int, alias_of: int | None
    ) -> tuple[int, torch.Tensor | None]:
        """Record a gradient. Gives its entry's position, and any replacement."""
        _, given = self._note(slot, gradient, owner, alias_of, point)
        return len(self.recording.entries) - 1, None if given is None else tensors.like(given, gradient)

    def note_upstream(self, path: str, gradient: torch.Tensor) -> None:
        self._note(Slot("", 0, "upstream", path), gradient, -1, None)

    def last_differentiable(
        self,
    ) -> tuple[GradientEdge, tuple[str, tuple[int, ...], torch.dtype, torch.device]] | None:
        """Where to start a backward pass when no output has a gradient, as after an argmax."""
        points = {point.number: point for point in self.gradients.points if point.producer >= 0}
        entry = next(
            (
                e
                for e in reversed(self.recording.role("output"))
                if e.point in points and not e.slot.is_effect
            ),
            None,
        )
        if entry is None or entry.point is None:
            return None
        self.recording.notes.append(
            f"No output has a gradient, so the backward pass starts at {entry.layer}."
        )
        point = points[entry.point]
        return point.edge, (f"@{entry.layer}", entry.tensor.shape, point.dtype, point.device)

    def let_go(self) -> None:
        """After the forward pass of a script, hold nothing that would keep its tensors alive."""
        self.gradients.release()
        self.writes.forget()
        self.watch.forget()
        self._plain.clear()
        self.plans = []

    def close(self) -> None:
        self.gradients.close()
        self.written_parameters += self.writes.undo()
        self.writes.forget()
        self._seen.clear()
        # With no cycle left, its tensors go as soon as it does.
        self.gradients.forget_capture()
        self._suspended = nullcontext
