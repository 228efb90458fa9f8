"""Records a model while the user's own code drives it. Nothing is replaced, reseeded or moved."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from divergence.numerics import sketch
from divergence.numerics.formats import Array, coarsest
from divergence.sides.torch import environment, internals, settings, tensors, trees, updates
from divergence.sides.torch.capture.boundaries import select
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.capture.sinks import Guide, Recorder
from divergence.sides.torch.runner import TorchRunner
from divergence.sides.torch.subject import Placement, Subject, convert, fingerprints
from divergence.spec import Job, SideSpec, Watchlist
from divergence.terms import Role
from divergence.trace.schema import COMPILED, Recording, Store, Stored, Unchecked

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class _Sketcher:
    """A store that keeps nothing but sketches."""

    def put(self, array: Array, role: Role) -> Stored:
        whole, bulk = sketch.sketches(array)
        return Stored(array.dtype, array.shape, sketch.checksum(array), sketch=whole, bulk=bulk)

    def get(self, stored: Stored) -> Array:
        raise NotImplementedError("a sketch cannot be read back")


class Observer:
    """`send("side", info, model)` comes once, then `send("step", number, recording)` as each step grows."""

    def __init__(
        self, wanted: Watchlist, store: Store, send: Callable[..., None], model: nn.Module | None = None
    ):
        self._wanted, self._store, self._send, self._model = wanted, store, send, model
        self._process, self._local = os.getpid(), threading.local()
        self._calls = self._step = self._backward_depth = 0
        self._first_backward: int | None = None  # the call that the script's first backward pass followed
        self._gaps: list[Unchecked] = []
        self._capture: Capture | None = None
        self._update: updates.Update | None = None
        self._state: Placement = {}
        self._others: set[str] = set()
        self._replayable: Callable[[], TorchRunner] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._end)
            stack.enter_context(internals.wrapped_module_call(self._module_call))
            for name in ("backward", "grad"):
                stack.enter_context(
                    internals.patched(torch.autograd, name, self._backward(getattr(torch.autograd, name)))
                )
            stack.callback(register_optimizer_step_pre_hook(self._before_update).remove)
            stack.callback(register_optimizer_step_post_hook(self._after_update).remove)
            yield

    def _module_call(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or torch.jit.is_tracing() or os.getpid() != self._process:
                return call(module, *args, **kwargs)
            return self._called(call, module, args, kwargs)

        return run

    def _called(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        depth, inside = getattr(self._local, "depth", 0), getattr(self._local, "inside", False)
        if inside or internals.running_node():  # the latter is a checkpoint, run again
            return call(module, *args, **kwargs)
        if not depth and (self._model is None or module is not self._model):
            self._choose(module)
        self._local.depth, self._local.inside = depth + 1, module is self._model
        try:
            if module is self._model:
                self._calls += 1
                wanted = 0 <= self._calls - 1 - self._wanted.first_step < self._wanted.steps
                # The last step stays open for a backward pass that follows several calls.
                if wanted or (self._capture and self._capture.recording.backward):
                    self._end_step()
                if wanted:
                    return self._record(module, args, kwargs)
            return call(module, *args, **kwargs)
        finally:
            self._local.depth, self._local.inside = depth, False

    def _choose(self, outer: nn.Module) -> None:
        name, inner = self._wanted.module, outer.module if isinstance(outer, _WRAPPERS) else outer
        has_parameters = next(inner.parameters(), None) is not None
        if self._model is None and name:
            matches = (m for path, m in inner.named_modules() if name in (path, type(m).__name__))
            self._model = next(matches, None)
        elif self._model is None and has_parameters:
            self._model = inner
            if (owner := _inside_forward_of(inner)) is not None:
                reason = "the script calls its forward() directly, which cannot be seen; write model(x)"
                self._gaps.append(Unchecked(f"all of {owner} but its first layer", reason, essential=True))
        elif (
            has_parameters and not name and len(self._others) < 8 and self._model not in set(outer.modules())
        ):
            self._others.add(type(inner).__name__)

    def _record(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        wanted, step = self._wanted, self._calls - 1
        self._step, backward = step, torch.is_grad_enabled()
        original = internals.compiled_original(model)
        full, compiled = step == wanted.full, original is not None
        with internals.unwatched(), torch.inference_mode(False):
            subject = Subject(model if original is None else original)
            self._state = state = {c: t for c, t in subject.state().items() if not nn.parameter.is_lazy(t)}
            held = [*state.values(), *(t for _, t in trees.split((args, kwargs))[1])]
            side = SideSpec(str(held[0].device) if held else "cpu")
            if step == wanted.first_step:
                dtype = coarsest(tensors.dtype_name(t.dtype) for t in held if isinstance(t, nn.Parameter))
                info, kind = environment.describe(side, dtype, model), side.device_type
                if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                    info.settings["autocast"] = tensors.dtype_name(torch.get_autocast_dtype(kind))
                info = replace(info, dtype=coarsest([dtype, info.settings["autocast"]]))
                self._send("side", info, type(subject.model).__name__)
            marks = fingerprints(state, subject)
            store = self._store if full else _Sketcher()
            capture = self._capture = Capture(
                Recorder(store, Guide(Recording(), store)),
                subject,
                state,
                torch.device(side.device),
                backward=backward,
                draw_key=None,
                keep_parameter_grads=True,
            )
            layers = {"": model} if compiled else select(subject.layers, wanted.layers, wanted.depth)
            capture.mark_parameters(layers if wanted.layers else None)
            if compiled:
                capture.skip("the compiled model's layers", "recording them would change what is compiled")
            elif full:  # the checks wait until the user's code is done, so they cannot disturb it
                copy, flags = convert(state, lambda t: t.to("cpu", copy=True)), settings.read_flags()
                self._replayable = lambda: self._runner(subject, side, copy, capture, flags)
        try:
            with capture.watching(layers, ops=not compiled):
                result = internals.call_uncompiled(model, *args, **kwargs)
        except BaseException as error:
            capture.skip("the rest of the step", f"the model raised {type(error).__name__}", essential=True)
            self._replayable = None if full else self._replayable
            raise
        finally:
            _describe_batch(capture)
            capture.recording.entries += marks
            if compiled and capture.recording.calls:
                capture.recording.calls[0].ops.append(COMPILED)
                capture.recording.calls[0].type = type(subject.model).__name__
        with internals.unwatched():
            outputs = [t for _, t in trees.split(result)[1] if t.requires_grad and tensors.is_dense(t)]
            capture.gradients.attach([get_gradient_edge(t) for t in outputs if torch.is_grad_enabled()])
        self._publish(partial=True)
        return result

    def _runner(
        self, subject: Subject, side: SideSpec, state: Placement, capture: Capture, flags: dict[str, Any]
    ) -> TorchRunner:
        plan, wanted = capture.plans[0], self._wanted
        subject.batch = plan.arguments
        side = side.changed("autocast", plan.autocast) if plan.autocast else side
        job = Job(None, plan.grad, None, wanted.layers, wanted.depth, share_draws=False)
        runner = TorchRunner(subject, side, job, self._store, state)
        runner.resume(wanted.full, capture, flags)
        return runner

    def runner(self) -> TorchRunner | None:
        """A runner that holds the full step as its pass 0, once the user's code is done."""
        return self._replayable() if self._replayable else None

    def _backward(self, real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def run(*args: Any, **kwargs: Any) -> Any:
            self._backward_depth += 1
            try:
                return real(*args, **kwargs)
            finally:
                self._backward_depth -= 1
                capture = self._capture
                if self._first_backward is None and self._calls:
                    self._first_backward = self._calls - 1
                if (
                    capture
                    and not self._backward_depth
                    and not capture.recording.backward
                    and capture.recording.role("grad")
                ):
                    capture.gradients.close()  # a second backward pass over this graph is not recorded
                    capture.recording.backward = True
                    if args and isinstance(args[0], torch.Tensor) and args[0].numel() == 1:
                        capture.recording.loss = float(args[0].detach())
                    self._publish(partial=True)

        return run

    def _before_update(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        def note() -> None:
            if self._capture and self._calls - 1 == self._step:
                with internals.unwatched():
                    self._update = updates.Update(optimizer, self._state)

        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return note()

        def then_note() -> Any:  # the gradients exist only once the closure has run
            loss = closure()
            note()
            return loss

        return args[:1], {**kwargs, "closure": then_note}

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        update, self._update = self._update, None
        with internals.unwatched():
            entries = update.entries(_Sketcher()) if update else []
        if entries and update and self._capture:
            recording = self._capture.recording
            done = {entry.slot for entry in recording.role("update")}
            entries = [entry for entry in entries if entry.slot not in done]
            suffix = f" of the optimizer for {entries[0].layer}" if done and entries else ""
            recording.optimizer.update({name + suffix: v for name, v in updates.options(optimizer).items()})
            recording.entries += entries
            if not update.checkable:
                self._capture.skip(f"{type(optimizer).__name__}'s update", "it cannot be rerun in float64")

    def _publish(self, partial: bool) -> None:
        # The full step is sent at every stage, so that a hard crash leaves as much as it can.
        if (
            self._capture
            and self._capture.recording.calls
            and (not partial or self._step == self._wanted.full)
        ):
            self._send("step", self._step, self._capture.recording)

    def _end(self) -> None:
        missed = self._first_backward is not None and self._first_backward > self._step
        if self._capture and missed and not self._capture.recording.backward:
            reason = (
                f"the script's first one follows a later call; record that with --step {self._first_backward}"
            )
            self._gaps.append(Unchecked("the backward pass", reason, essential=True))
        self._end_step()

    def _end_step(self) -> None:
        if self._capture:
            self._capture.gradients.close()
            if self._others:
                what = f"other modules that the script calls ({', '.join(sorted(self._others))})"
                self._capture.recording.unchecked.append(Unchecked(what, "choose one with --module"))
            self._capture.recording.unchecked += self._gaps
            self._publish(partial=False)
        self._capture = None


def _inside_forward_of(module: nn.Module) -> str | None:
    """The class of a module that holds this one and whose `forward` is running unseen."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if (
            isinstance(owner, nn.Module)
            and not isinstance(owner, _WRAPPERS)
            and module in set(owner.modules())
        ):
            return type(owner).__name__
    return None


def _describe_batch(capture: Capture) -> None:
    recording = capture.recording
    inputs = [entry for entry in recording.role("input") if entry.owner < 0]
    recording.entries += [replace(entry, role="batch", alias_of=None, point=None) for entry in inputs]
    with suppress(TypeError, IndexError):
        recording.structure = trees.to_json(capture.plans[0].arguments)
