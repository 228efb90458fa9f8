"""One call that a script makes of a model, with the loss, backward pass and optimizer step that follow it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, cast

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from divergence.numerics.formats import coarsest
from divergence.numerics.sketch import narrowest
from divergence.sides.base import Runner
from divergence.sides.layers import select
from divergence.sides.placed import PlacingSink, as_declared
from divergence.sides.sinks import Guide, Recorder, Sink
from divergence.sides.state import Sketcher
from divergence.sides.torch import distributed, environment, pieces, settings, tensors, trees, updates
from divergence.sides.torch.capture import counting, sources, whole_functions
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.observe import rank
from divergence.sides.torch.observe.models import Found, ObservedAnatomy, is_sealed
from divergence.sides.torch.observe.optimizers import parameter_ids
from divergence.sides.torch.recorded.compiled_graphs import Pieces
from divergence.sides.torch.recorded.recorder import OpRecorder
from divergence.sides.torch.recorded.replay import ScriptCall
from divergence.sides.torch.recorded.runner import RecordedRunner
from divergence.sides.torch.replay import loss_ops
from divergence.sides.torch.subject import Placement, Subject, fingerprints
from divergence.spec import SideSpec, Watchlist
from divergence.terms import OUTSIDE, Role, Slot
from divergence.trace.schema import Entry, Key, Recording, SideInfo, Store, Stored

_MOST_TESTED_LOSSES = 4


def number(value: Any) -> float | None:
    is_number = isinstance(value, torch.Tensor) and value.numel() == 1 and tensors.is_readable(value)
    return float(distributed.local(value).detach().real) if is_number else None


class RecordedCall:
    """With a `store`, its tensors are kept in full. `known` has the fingerprints of earlier calls."""

    def __init__(
        self,
        key: Key,
        found: Found,
        wanted: Watchlist,
        store: Store | None,
        given: Any,
        known: dict[int, Stored],
    ) -> None:
        self.key, self.found, self.is_full = key, found, store is not None
        self._store = store or Sketcher()
        subject = Subject(found.module, anatomy=ObservedAnatomy(found.owner))
        self._own = {cell: t for cell, t in subject.state().items() if not nn.parameter.is_lazy(t)}
        self._marks = fingerprints(self._own, subject, known)
        self.state = {**self._own, **self._outside_state(known)}
        held = [*self._own.values(), *(tensor for _, tensor in trees.split(given)[1])]
        self._side = SideSpec(str(next((t.device for t in held if not (t.is_cpu or t.is_meta)), "cpu")))
        self._guesser = guesser = rank.guesser_for(found.owner, given)
        sink: Sink = Recorder(self._store, Guide(Recording(), self._store))
        self._capture = capture = Capture(
            PlacingSink(sink, guesser) if guesser else sink,
            subject,
            self._own,
            torch.device(self._side.device),
            backward=torch.is_grad_enabled(),
            draw_key=None,
            keep_parameter_grads=True,
        )
        capture.survives_failure = True
        capture.most_calls = counting.MOST_CALLS if wanted.steps else counting.MOST_CALLS_OF_A_SCRIPT
        is_sharded = any(map(distributed.is_dtensor, held))
        if self.is_full and not is_sharded:
            capture.op_recorder = OpRecorder(self._own, capture.is_watching, capture.fail)
        sealed = [name for name, layer in subject.layers.items() if is_sealed(layer)]
        self._compiled = subject.anatomy.compiled() if sealed else {}
        run_piece = Pieces(subject.layers, capture.op_recorder, capture.fail).run
        capture.sealed = {name: partial(run_piece, name, name in self._compiled) for name in sealed}
        layers = select(subject.layers, wanted.layers, wanted.depth)
        capture.mark_parameters(layers if wanted.layers else None)
        self._layers = pieces.outside(layers, capture.sealed)
        self.recording = capture.recording
        self.recording.model, self.recording.prefix = found.name, found.prefix
        self.recording.script_line = sources.own_line()
        self.recording.grid = guesser.grid if guesser else rank.without_a_group()
        self.recording.is_sharded = is_sharded
        self.awaits_backward = self.is_replayable = False
        self._flags, self._copy = settings.read_flags(), Placement()
        self._info = self._describe_side() if self.is_full else None
        self._losses = 0
        self._to_test: list[
            tuple[Callable[..., Any], loss_ops.LossArguments, str | None]
        ] = []  # with autocast's dtype
        self._first_optimizer: int | None = None  # its id

    def _outside_state(self, known: dict[int, Stored]) -> Placement:
        """The tensors of the modules around this one, whose code between their layers we do not see."""
        if not self.found.prefix:
            return {}
        owner = Subject(self.found.owner, anatomy=ObservedAnatomy(self.found.owner))
        around = {
            cell: t
            for cell, t in owner.state().items()
            if self.found.prefix in owner.families[cell.layer] and cell.layer != self.found.prefix
        }
        self._marks += [replace(e, layer=OUTSIDE + e.layer) for e in fingerprints(around, owner, known)]
        return {replace(cell, layer=OUTSIDE + cell.layer): tensor for cell, tensor in around.items()}

    def describe(self) -> SideInfo:
        info = self._describe_side()
        return rank.described(info, self.found.owner, self._guesser) if self._guesser else info

    def _describe_side(self) -> SideInfo:
        dtypes = (tensors.dtype_name(t.dtype) for t in self._own.values() if isinstance(t, nn.Parameter))
        info, kind = (
            environment.describe(self._side, coarsest(dtypes), self.found.owner),
            self._side.device_type,
        )
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            info.settings["autocast"] = tensors.dtype_name(torch.get_autocast_dtype(kind))
        if self._compiled:
            info.settings["compile"] = next(iter(self._compiled.values())).backend
        return replace(info, dtype=coarsest([info.dtype, info.settings["autocast"]]))

    def keep_weights(self, copies: dict[str, torch.Tensor]) -> None:
        """For the checks, which wait until the user's code is done. Equal `copies` are shared."""
        made: dict[int, torch.Tensor] = {}
        for (cell, tensor), mark in () if self.recording.is_sharded else zip(self._own.items(), self._marks):
            if id(tensor) not in made:
                name = f"{mark.tensor.sha256} {mark.tensor.dtype} {mark.tensor.shape} {mark.tensor.strides}"
                if name not in copies:
                    copies[name] = tensor.detach().to("cpu", copy=True)
                copy, trains = copies[name].detach(), tensor.requires_grad and tensor.is_leaf
                made[id(tensor)] = nn.Parameter(copy, trains) if isinstance(tensor, nn.Parameter) else copy
            self._copy[cell] = made[id(tensor)]

    def run(self, call: Callable[[], Any]) -> Any:
        capture = self._capture
        try:
            with whole_functions.installed(capture), capture.watching(self._layers):
                result = call()
        except BaseException as error:
            capture.skip("the rest of a call", f"the model raised {type(error).__name__}", essential=True)
            raise
        finally:
            with capture.own_work():
                if capture.has_too_many_calls:
                    self._keep_only_the_inputs()
                self._describe_batch()
                rank.note_sharded_uses(self.recording, self._own)
        with capture.own_work():
            outputs = [t for _, t in trees.split(result)[1] if t.requires_grad]
            outputs = [t for t in outputs if tensors.is_dense(t) or distributed.is_dtensor(t)]
            self.awaits_backward = bool(outputs) and torch.is_grad_enabled() and not self.has_too_many_calls
            if capture.op_recorder:
                capture.op_recorder.end_forward()
            capture.gradients.attach([get_gradient_edge(t) for t in outputs if self.awaits_backward])
        self.is_replayable = capture.op_recorder is not None and not capture.has_failed
        capture.let_go()
        return result

    @property
    def has_too_many_calls(self) -> bool:
        return self._capture.has_too_many_calls

    def _keep_only_the_inputs(self) -> None:
        recording, capture = self.recording, self._capture
        self._stop_watching_gradients()
        recording.entries[:] = takewhile(lambda entry: entry.owner < 0, recording.entries)
        recording.calls[:] = [replace(recording.calls[0], stop=len(recording.entries))]
        recording.used_indices.clear()
        capture.skip(f"the layers of {recording.model}", counting.why_not_recorded(capture.most_calls), True)

    def _describe_batch(self) -> None:
        recording = self.recording
        inputs = [entry for entry in recording.role("input") if entry.owner < 0]
        recording.entries += [replace(entry, role="batch", alias_of=None, point=None) for entry in inputs]
        recording.entries += self._marks
        with suppress(TypeError, IndexError):
            recording.structure = trees.to_json(self._capture.plans[0].arguments)

    def keep_loss(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        """`function` is torch's own, so it is safe to run again once the script has ended."""
        is_plain = all(tensors.is_dense(t) and tensors.is_readable(t) for _, t in trees.split(arguments)[1])
        if self.is_full and is_plain and len(self._to_test) < _MOST_TESTED_LOSSES:
            kind = self._side.device_type
            has_autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
            dtype = tensors.dtype_name(torch.get_autocast_dtype(kind)) if has_autocast else None
            self._to_test.append((function, loss_ops.LossArguments((arguments,)), dtype))

    def test_losses(self) -> bool:
        """Whether an op of one of them is wrong."""
        for function, arguments, dtype in self._to_test:
            with (
                settings.applied(self._side, self._flags),
                settings.autocast(self._side.device_type, dtype),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")  # the script has had them
                if found := arguments.diagnoses(
                    lambda named, function=function: function(**named), self._store
                ):
                    self.recording.calls[0].diagnoses += found
                    return True
        return False

    def add_loss(self, function: str, given: dict[str, Any], result: Any) -> None:
        name = f"{function} {self._losses}"
        self._losses += 1
        self.add_targets(name, given)
        self.recording.loss_options.update(
            {f"{name}.{key}": repr(v) for key, v in given.items() if isinstance(v, bool | int | float | str)}
        )
        self.add_computed(name, result)
        if self.recording.loss is None:
            self.recording.loss = number(result)

    def add_targets(self, loss: str, given: dict[str, Any]) -> None:
        for name, value in given.items():
            if isinstance(value, torch.Tensor) and not value.requires_grad and tensors.is_readable(value):
                stored = self._save(self._store, value, "target")
                self.recording.entries.append(Entry("", 0, "target", f"{loss}.{name}", stored))

    def add_computed(self, name: str, value: Any) -> None:
        """Keep a sketch of something that the script made of this call's outputs."""
        for path, tensor in trees.split(value)[1]:
            if tensors.is_readable(tensor):
                stored = self._save(Sketcher(), tensor, "output")
                self.recording.computed[f"{name} ({path})" if path else name] = stored

    def _save(self, store: Store, tensor: torch.Tensor, role: Role) -> Stored:
        stored = tensors.save(store, tensor, role)
        return self._guesser.placed(stored, tensors.to_array(tensor)) if self._guesser else stored

    def add_step_gradients(self, are_final: bool, only: set[int] | None = None) -> None:
        """Sketch `.grad`, of the parameters with the ids in `only` if that is given. Final ones stand."""
        recording = self.recording
        kept = {e.slot: e for e in recording.step_gradients if recording.gradients_are_final}
        for cell, tensor in self.state.items():
            slot = Slot(cell.layer, 0, "param_grad", cell.path)
            is_due = slot not in kept and (only is None or id(tensor) in only)
            if is_due and tensor.is_leaf and tensor.grad is not None:
                array = tensors.to_array(tensor.grad)
                stored = tensors.with_layout(Sketcher().put(array, "param_grad"), tensor.grad)
                kept[slot] = Entry(*slot, replace(as_declared(stored, array), fits=narrowest(array)))
        if kept:
            recording.step_gradients, recording.gradients_are_final = list(kept.values()), are_final

    def end_backward(self) -> bool:
        """Whether a backward pass that has just ended went through this call. Only the first counts."""
        if self.awaits_backward and self.recording.role("grad", "output_grad"):
            self._stop_watching_gradients()
            self.awaits_backward, self.recording.backward = False, True
            return True
        return False

    def add_options(self, optimizer: torch.optim.Optimizer) -> None:
        trained = parameter_ids(optimizer)
        if layers := [cell.layer for cell, tensor in self.state.items() if id(tensor) in trained]:
            self._first_optimizer = self._first_optimizer or id(optimizer)
            suffix = "" if self._first_optimizer == id(optimizer) else f" of the optimizer for {layers[0]}"
            for name, value in updates.options(optimizer).items():
                self.recording.optimizer.setdefault(name + suffix, value)

    def add_updates(self, update: updates.Update, optimizer: torch.optim.Optimizer) -> None:
        done = {entry.slot for entry in self.recording.role("update")}
        if entries := [entry for entry in update.entries(Sketcher()) if entry.slot not in done]:
            self.recording.entries += entries
            if not update.checkable:
                self._capture.skip(f"{type(optimizer).__name__}'s update", "it cannot be rerun in float64")

    def _stop_watching_gradients(self) -> None:
        self._capture.gradients.close()
        if self._capture.op_recorder:
            self._capture.op_recorder.close()

    def close(self) -> None:
        self._stop_watching_gradients()
        entries = self.recording.entries
        while not self.recording.backward and entries and entries[-1].role == "param_grad":
            entries.pop()  # another call's backward pass reached the same parameters

    def runner(self) -> Runner:
        """A runner that holds this call as its pass 0. It has only the methods that check a finished pass."""
        assert self._capture.op_recorder is not None and self._info is not None
        script = ScriptCall(self._capture.op_recorder.program(), self._copy, self._flags, self._compiled)
        return cast(Runner, RecordedRunner(script, self._capture, self._side, self._info, self._store))
