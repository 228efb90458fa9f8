"""Finds the calls that a script makes of its models, and sends a recording of each."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from divergence.errors import summary
from divergence.sides.base import Receiver
from divergence.sides.torch import internals, trees, updates
from divergence.sides.torch.observe import models
from divergence.sides.torch.observe.episode import Episode
from divergence.sides.torch.observe.numbering import Numbering
from divergence.sides.torch.observe.training_calls import TrainingCalls
from divergence.sides.torch.runner import TorchRunner
from divergence.spec import Watchlist
from divergence.trace.schema import Clipping, Key, Store, Stored, Unchecked

_MOST_IN_FULL = 8


class Observer:
    """With a `model`, it records that one only."""

    def __init__(self, wanted: Watchlist, store: Store, receiver: Receiver, model: nn.Module | None = None):
        self._wanted, self._store, self._receiver, self._chosen = wanted, store, receiver, model
        self._process, self._local, self._busy = os.getpid(), threading.local(), threading.Lock()
        self._numbering, self._models = Numbering(wanted), models.Models()
        self._open: list[Episode] = []  # those that a loss, a backward pass or an optimizer may still add to
        self._keys: list[Key] = []  # given out before there was an optimizer
        self._full: dict[object, Episode] = {}
        self._fingerprints: dict[int, Stored] = {}
        self._copies: dict[str, torch.Tensor] = {}
        self._updates: list[tuple[Episode, updates.Update]] = []
        self._optimizers: list[torch.optim.Optimizer] | None = None  # None until looked for
        self._gaps: list[Unchecked] = []
        self._is_described = self._backward_was_recorded = self._last_call_was_recorded = False
        self._scale: float | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._end)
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

    def runners(self) -> dict[Key, TorchRunner]:
        """For each call that was kept in full, a runner that holds it. Ask once the user's code is done."""
        return {episode.key: episode.runner() for episode in self._full.values() if episode.is_replayable}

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
        # A running node means a checkpoint that is run again.
        if torch.jit.is_tracing() or os.getpid() != self._process or internals.running_node():
            return False
        if self._wanted.module and self._chosen is None:
            self._chosen = models.named_in(module, self._wanted.module)
        if self._wanted.module or self._chosen is not None:
            return module is self._chosen
        return not isinstance(module, models.PARALLEL) and models.has_weights(module)

    def _called(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._busy.acquire(blocking=False):  # another thread's call is being recorded
            self._numbering.left += 1
            return call(module, *args, **kwargs)
        episode = None
        try:
            with self.own_work():
                episode = self._begin(module, (args, kwargs))
            self._last_call_was_recorded = episode is not None
            if episode is not None:
                return episode.run(lambda: module(*args, **kwargs))
        finally:
            self._busy.release()
            self._send_early(episode)
        return call(module, *args, **kwargs)

    def _begin(self, module: nn.Module, given: Any) -> Episode | None:
        numbering, with_gradients = self._numbering, torch.is_grad_enabled()
        if not numbering.trains:
            self._look_for_optimizer(module)
        place = numbering.next_call(id(module), with_gradients)
        # Without an optimizer, a backward pass may follow two calls of one model.
        self._close(lambda e: e.key.step < numbering.step - (e.awaits_backward and not numbering.trains))
        if place is None:
            return None
        found = self._models.find(module, alone=self._chosen is not None)
        key = Key(step=place[0], part=place[1])
        shapes = tuple(tensor.shape for _, tensor in trees.split(given)[1] if not tensor.is_nested)
        kind = key if self._wanted.full_step is not None else (id(module), with_gradients, shapes)
        # By default, the first call of each kind: a warm-up or a validation must not take the only place.
        in_full = (
            kind not in self._full
            and len(self._full) < _MOST_IN_FULL
            and self._wanted.full_step in (None, key.step)
        )
        in_full &= self._wanted.full_step is not None or not numbering.trains or key.step == numbering.first
        episode = Episode(
            key, found, self._wanted, self._store if in_full else None, given, self._fingerprints
        )
        if in_full:
            with torch.inference_mode(False):
                episode.keep_weights(self._copies)
            self._full[kind] = episode
        if not self._is_described:
            self._is_described = True
            self._receiver.describe(episode.describe())
        self._open.append(episode)
        self._keys += [] if numbering.trains else [key]
        return episode

    def _look_for_optimizer(self, module: nn.Module) -> None:
        if self._optimizers is None:
            self._optimizers = [each for each in models.alive(torch.optim.Optimizer) if "state" in vars(each)]
        own = set(map(id, module.parameters())) if self._optimizers else set()
        for optimizer in self._optimizers:
            if any(id(parameter) in own for group in optimizer.param_groups for parameter in group["params"]):
                counts = (state.get("step", 0) for state in optimizer.state.values())
                return self._start_training(int(max(counts, default=0)))
        return None

    def _start_training(self, step: int) -> None:
        self._numbering.start_training(step)
        keys = {key: Key(step=step, part=part) for part, key in enumerate(self._keys)}
        self._receiver.renumber(keys)
        self._optimizers = []
        for episode in {*self._open, *self._full.values()}:
            episode.key = keys[episode.key]

    def _send_early(self, episode: Episode | None) -> None:
        """A call in full is sent at every stage, so that a hard crash leaves as much as it can."""
        if episode and episode.is_full and episode.recording.calls:
            with self.own_work():
                self._receiver.take(episode.key, episode.recording, True)

    def _close(self, is_over: Callable[[Episode], bool]) -> None:
        over, self._open = [e for e in self._open if is_over(e)], [e for e in self._open if not is_over(e)]
        for episode in over:
            episode.close()
            if episode.recording.calls:
                self._receiver.take(episode.key, episode.recording, episode.is_full)
            else:
                self._gaps += episode.recording.unchecked

    def _end(self) -> None:
        with self.own_work():
            self._close(lambda _: True)
        self._receiver.end(self._models.names, self._numbering.left, self._gaps)

    # What happens between them. training_calls.py calls these.

    def is_listening(self) -> bool:
        return (
            bool(self._models.names)
            and not getattr(self._local, "inside", False)
            and os.getpid() == self._process
        )

    def loss(self, function: str, targets: dict[str, torch.Tensor], value: float | None) -> None:
        if self._open and self._last_call_was_recorded:
            self._open[-1].add_targets(function, targets)
            if self._open[-1].recording.loss is None:
                self._open[-1].recording.loss = value

    def scaled(self, scale: float) -> None:
        self._scale = scale

    def backward(self, loss: float | None) -> None:
        reached = [episode for episode in self._open if episode.end_backward()]
        if reached:
            reached[-1].recording.ends_in_loss = True
            reached[-1].recording.loss = None if loss is None else loss / (self._scale or 1.0)
        elif not self._backward_was_recorded and self._numbering.step >= self._numbering.first:
            reason = (
                f"the script's first one follows a later call; record that with --step {self._numbering.step}"
            )
            self._gaps.append(Unchecked("the backward pass", reason, essential=True))
        self._backward_was_recorded |= self._numbering.step >= self._numbering.first
        for episode in reached:
            episode.recording.loss_scale = self._scale
            self._send_early(episode)

    def clipped(self, clipping: Clipping) -> None:
        for episode in self._trained():
            episode.recording.clipping = clipping

    def optimizer_made(self) -> None:
        self._optimizers = None

    def _trained(self) -> list[Episode]:
        """Each model's last call in this step that had a backward pass."""
        return list({id(e.found.module): e for e in self._open if e.recording.backward}.values())

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._updates = [(episode, updates.Update(optimizer, episode.state)) for episode in self._trained()]

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._numbering.trains:
            self._numbering.optimizer_stepped()
        while self._updates:
            episode, update = self._updates.pop()
            episode.add_updates(update, optimizer)
