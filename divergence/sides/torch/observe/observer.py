"""Finds the calls that a script makes of its models, and sends a recording of each."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from divergence.errors import summary
from divergence.sides.base import Receiver, Runner
from divergence.sides.launch import rank_and_size
from divergence.sides.loading.frameworks import framework_of
from divergence.sides.numbering import Numbering
from divergence.sides.summaries import Steps
from divergence.sides.torch import distributed, internals, resting, trees, updates
from divergence.sides.torch.observe import models, rank
from divergence.sides.torch.observe.episode import RecordedCall, number
from divergence.sides.torch.observe.follower import StepSummariser
from divergence.sides.torch.observe.generations import Generations
from divergence.sides.torch.observe.optimizers import Optimizers, only_shares_out, parameter_ids, steps_taken
from divergence.sides.torch.observe.returns import ReturnWatch
from divergence.sides.torch.observe.training_calls import TrainingCalls
from divergence.spec import Watchlist
from divergence.trace.schema import Clipping, Key, Store, Stored, Unchecked


def _cannot_be_read() -> bool:
    """Under torch.func a tensor has no values, and to read one would end the capture of a CUDA graph."""
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_captured or internals.transforms_are_active()


class TorchObserver:
    """With a `model`, it records that one only. `local.inside` is set while a thread runs any model."""

    def __init__(
        self, wanted: Watchlist, store: Store, receiver: Receiver, model: Any, local: threading.local
    ) -> None:
        self._wanted, self._store, self._receiver, self._chosen = wanted, store, receiver, model
        self._process, self._local, self._busy = os.getpid(), local, threading.Lock()
        self._numbering, self._models = Numbering(wanted), models.Models()
        self._steps = Steps(self._numbering, receiver.summarised)
        self._follower = StepSummariser(self._steps)
        self._open: list[
            RecordedCall
        ] = []  # those that a loss, a backward pass or an optimizer may still add to
        self._full: list[RecordedCall] = []
        self._fingerprints: dict[int, Stored] = {}
        self._copies: dict[str, torch.Tensor] = {}
        self._updates: list[tuple[RecordedCall, updates.Update]] = []
        self._optimizers, self._returns = Optimizers(), ReturnWatch()
        self._gaps: list[Unchecked] = []
        self._too_long: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # they make too many calls to record
        self._is_described = self._is_resumed = self._has_stepped = self._has_ended = False
        self._backward_was_recorded = self._last_call_was_recorded = False
        self._launched_as = rank_and_size()
        self._scale: float | None = None
        self.generations = Generations(self, receiver.generated, self._follower.generated)
        self.last_call: tuple[int, int] | None = None  # its step and part, if it was recorded

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._end)
            stack.callback(self._returns.stop)
            stack.enter_context(internals.wrapped_module_call(self._module_call))
            stack.enter_context(TrainingCalls(self).installed())
            yield

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """If recording fails, the script goes on, and the trace says what is missing."""
        try:
            with internals.unwatched():
                yield
        except Exception as error:
            gap = Unchecked(
                f"a part of step {self._numbering.step}", f"recording failed: {summary(error)}", True
            )
            self._gaps += [] if any(known.reason == gap.reason for known in self._gaps) else [gap]

    def runners(self) -> dict[Key, Runner]:
        runners = {}
        for episode in (episode for episode in self._full if episode.is_replayable):
            try:
                runners[episode.key] = episode.runner()
                if episode.test_losses():
                    self._receiver.take(episode.key, episode.recording, True)
            except Exception as error:  # the script's work must not be lost with it
                what = f"the float64 check of step {episode.key.step}"
                reason = f"it failed ({summary(error)}); please report this"
                episode.recording.unchecked.append(Unchecked(what, reason, essential=True))
                self._receiver.take(episode.key, episode.recording, True)
        return runners

    def making_room(self) -> AbstractContextManager[None]:
        """For the checks after a script's end, its weights and its optimizers' state wait on the host."""
        weights = [tensor for episode in self._full for tensor in episode.state.values()]
        return resting.on_host([*weights, *self._optimizers.state()])

    # Calls of models

    def _module_call(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if (
                torch.compiler.is_compiling()
                or getattr(self._local, "inside", False)
                or not self._is_model(module)
            ):
                return call(module, *args, **kwargs)
            self._local.inside = True
            try:
                return self._called(call, module, args, kwargs)
            finally:
                self._local.inside = False

        return run

    def _is_model(self, module: nn.Module) -> bool:
        if self._has_ended:  # a compiled wrapper keeps the method that it found
            return False
        # A running node means a checkpoint that is run again.
        if torch.jit.is_tracing() or os.getpid() != self._process or internals.running_node():
            return False
        if framework_of(module) != "torch" or models.is_redirected(module):
            return False
        if self._wanted.module and self._chosen is None:
            self._chosen = models.named_in(module, self._wanted.module)
        if self._wanted.module or self._chosen is not None:
            return module is self._chosen
        return models.wrapped_by(module) is None and models.has_weights(module)

    def _called(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._returns.stop()
        # While it is busy, another thread's call is being recorded.
        if _cannot_be_read() or not self._busy.acquire(blocking=False):
            self._numbering.left += 1
            return call(module, *args, **kwargs)
        episode = followed = None
        try:
            with self.own_work():
                episode = self._begin(module, (args, kwargs))
            with self.own_work():
                found = (
                    episode.found if episode else self._models.find(module, alone=self._chosen is not None)
                )
                self._steps.grid = self._steps.grid or rank.grid_of(found.owner)
                followed = self._follower.before_call(found, (args, kwargs), by_layer=episode is not None)
            self._last_call_was_recorded = episode is not None
            self.last_call = (episode.key.step, episode.key.part) if episode else None
            result = (
                episode.run(lambda: module(*args, **kwargs)) if episode else call(module, *args, **kwargs)
            )
            if episode and episode.has_too_many_calls:
                self._too_long.add(module)
            if followed:
                with self.own_work():
                    self._follower.after_call(followed, result)
            if episode and episode.found.prefix:
                self._returns.start(episode.found.owner, functools.partial(self._returned, episode))
            return result
        finally:
            self._busy.release()
            self._send_early(episode)

    def _begin(self, module: nn.Module, given: Any) -> RecordedCall | None:
        numbering, with_gradients = self._numbering, torch.is_grad_enabled()
        if not numbering.trains and (optimizer := self._optimizers.of(module)):
            self._start_training(steps_taken(optimizer))
        key = numbering.next_call(module, with_gradients)
        # A call's backward pass may come a step later, as a generator's does after the discriminator's step.
        self._close(lambda episode: episode.key.step < numbering.step - episode.awaits_backward)
        if key is None or module in self._too_long:
            return None
        found = self._models.find(module, alone=self._chosen is not None)
        shapes = tuple(tensor.shape for _, tensor in trees.split(given)[1] if not tensor.is_nested)
        in_full = numbering.keeps_in_full(key, (found.name, found.prefix, with_gradients, shapes))
        episode = RecordedCall(
            key, found, self._wanted, self._store if in_full else None, given, self._fingerprints
        )
        if in_full:
            with torch.inference_mode(False):
                episode.keep_weights(self._copies)
            self._full.append(episode)
        if not self._is_described:
            self._is_described = True
            self._receiver.describe(episode.describe())
            if distributed.world()[1] > 1 and distributed.world() != self._launched_as:
                reason = "RANK and WORLD_SIZE did not say which one this is; start them with torchrun"
                self._gaps.append(Unchecked("the other ranks", reason, essential=True))
        self._open.append(episode)
        return episode

    def _returned(self, episode: RecordedCall, method: str, result: Any) -> None:
        with self.own_work():
            episode.add_computed(f"the result of {method}", result)

    def _start_training(self, steps_taken: int | None) -> None:
        step, self._is_resumed = steps_taken or 0, steps_taken != 0
        keys = self._numbering.start_training(step)
        self._receiver.renumber(keys)
        for episode in {*self._open, *self._full}:
            episode.key = keys[episode.key]

    def _send_early(self, episode: RecordedCall | None) -> None:
        """A call in full is sent at every stage, so that a hard crash leaves as much as it can."""
        if episode and episode.is_full and episode.recording.calls:
            with self.own_work():
                self._receiver.take(episode.key, episode.recording, True)

    def _close(self, is_over: Callable[[RecordedCall], bool]) -> None:
        over, self._open = [e for e in self._open if is_over(e)], [e for e in self._open if not is_over(e)]
        for episode in over:
            episode.close()
            if episode.recording.calls:
                self._receiver.take(episode.key, episode.recording, episode.is_full)
            else:
                self._gaps += episode.recording.unchecked

    def _end(self) -> None:
        self._has_ended = True
        with self.own_work():
            for episode in (each for each in self._trained() if not each.recording.gradients_are_final):
                episode.add_step_gradients(are_final=not self._has_stepped)
        with self.own_work():
            self._close(lambda _: True)
        with self.own_work():
            self._receiver.configured(self._models.configuration())
        self._steps.flush()
        self._receiver.end(self._models.names, self._numbering.left, self._gaps, self._is_resumed)

    # What happens between them. training_calls.py calls these.

    def is_listening(self) -> bool:
        return (
            bool(self._models.names)
            and not getattr(self._local, "inside", False)
            and os.getpid() == self._process
            and not _cannot_be_read()
        )

    @property
    def trains(self) -> bool:
        return self._numbering.trains

    def follows_generation(self, model: nn.Module) -> bool:
        is_chosen = self._chosen is model or not (self._wanted.module or self._chosen is not None)
        is_named = self._wanted.module and models.named_in(model, self._wanted.module) is model
        is_free = not (self._has_ended or getattr(self._local, "inside", False))
        return bool(is_chosen or is_named) and is_free and os.getpid() == self._process

    def loss(self, name: str, function: Callable[..., Any], arguments: dict[str, Any], result: Any) -> None:
        given = dict(list(arguments.items())[1:])
        self._follower.loss(name, given, result)
        if self._open and self._last_call_was_recorded:
            self._open[-1].add_loss(name, given, result)
            self._open[-1].keep_loss(function, arguments)

    def scaled(self, scale: float) -> None:
        self._scale = scale
        self._follower.scaled(scale)

    def before_backward(self) -> None:
        self._follower.before_backward()

    def backward(self, loss: Any, returned: Sequence[torch.Tensor | None]) -> None:
        self._follower.backward(loss, returned)
        reached = [episode for episode in self._open if episode.end_backward()]
        if reached:
            value, reached[-1].recording.ends_in_loss = number(loss), True
            reached[-1].recording.loss = None if value is None else value / (self._scale or 1.0)
        elif self._backward_was_recorded:
            if self._open and self._last_call_was_recorded:
                self._open[-1].add_computed("the loss of a later backward pass", loss)
        elif self._numbering.step >= self._numbering.first:
            step = self._numbering.step
            if self._last_call_was_recorded:
                reason = "it went through no recorded call; if that is checkpointed, pass use_reentrant=False"
            elif step > self._numbering.first:
                reason = f"the script's first one follows a later call; record that with --step {step}"
            else:
                reason = "it follows a call that could not be recorded by layer"
            self._gaps.append(Unchecked("the backward pass", reason, essential=True))
        self._backward_was_recorded |= self._numbering.step >= self._numbering.first
        for episode in reached:
            episode.recording.loss_scale = self._scale
            if not self._numbering.trains:  # no optimizer will ask for them
                episode.add_step_gradients(are_final=False)
            self._send_early(episode)

    def gradients_are_used(self, only: set[int] | None = None) -> None:
        """Those of the parameters with these ids are about to be clipped or applied. By default, all are."""
        for episode in self._trained():
            episode.add_step_gradients(are_final=True, only=only)

    def clipped(self, clipping: Clipping) -> None:
        self._follower.clipped(clipping)
        for episode in self._trained():
            episode.recording.clipping = clipping

    def optimizer_made(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizers.add(optimizer)

    def _trained(self) -> list[RecordedCall]:
        """Each model's last call in this step that had a backward pass."""
        return list({id(e.found.module): e for e in self._open if e.recording.backward}.values())

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not _cannot_be_read():
            self._follower.before_step(optimizer)
        if only_shares_out(optimizer):
            self.gradients_are_used()
            return
        self._optimizers.add(optimizer)  # a copy of one is made without its constructor
        for episode in self._open:
            episode.add_options(optimizer)
        self.gradients_are_used(parameter_ids(optimizer))
        self._updates = [(episode, updates.Update(optimizer, episode.state)) for episode in self._trained()]

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._has_stepped = True
        if self._numbering.trains:
            self._numbering.optimizer_stepped()
        while self._updates:
            episode, update = self._updates.pop()
            episode.add_updates(update, optimizer)
        self._follower.after_step(optimizer)
