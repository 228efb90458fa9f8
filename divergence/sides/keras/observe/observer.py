"""Finds the calls that a script makes of its Keras models, and sends a recording of each."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from divergence.errors import DivergenceError, summary
from divergence.sides.base import Receiver
from divergence.sides.keras import batches, keras2, values
from divergence.sides.keras.keras3 import Layer
from divergence.sides.keras.observe.episode import Known, RecordedKerasCall
from divergence.sides.keras.observe.follower import KerasStepSummariser
from divergence.sides.keras.observe.steps import KerasStep, steps_routed
from divergence.sides.keras.structure import KerasStructure
from divergence.sides.numbering import Numbering
from divergence.sides.patching import patched
from divergence.sides.summaries import Steps
from divergence.sides.taped.runner import TapedRunner
from divergence.spec import Watchlist
from divergence.trace.schema import Key, Store, Unchecked
from divergence.trace.summaries import CallSummary

_UNTRACING = {
    "tensorflow": "call tf.config.run_functions_eagerly(True) first",
    "jax": "call model(x) outside jit and stateless_call, or train with fit",
    "torch": "call the model without torch.compile",
}


def _loss_in(logs: Any) -> Any:
    """Of a step's logs, only the loss moves gradually. A metric such as accuracy jumps with any rounding."""
    return {"loss": logs["loss"]} if isinstance(logs, Mapping) and "loss" in logs else {}


class KerasObserver:
    """With a `model`, it records that one only. `local.inside` is set while a thread runs any model."""

    def __init__(
        self,
        package: str,
        wanted: Watchlist,
        store: Store,
        receiver: Receiver,
        model: Any,
        local: threading.local,
    ) -> None:
        self._api, self._wanted, self._store, self._receiver = (
            keras2.of_package(package),
            wanted,
            store,
            receiver,
        )
        self._chosen, self._local, self._process, self._busy = model, local, os.getpid(), threading.Lock()
        self._numbering = Numbering(wanted)
        self._steps = Steps(self._numbering, receiver.summarised)
        self._follower = KerasStepSummariser(self._api, self._steps)
        self._open: list[RecordedKerasCall] = []  # those that an optimizer may still add to
        self._full: list[RecordedKerasCall] = []
        self._known: Known = {}
        self._called: dict[int, weakref.ref[Layer]] = {}  # by id
        self._names: list[str] = []
        self._gaps: list[Unchecked] = []
        self._is_resumed = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        layer, untraced = self._api.keras.layers.Layer, self._api.backend.untraced
        with ExitStack() as stack:
            stack.callback(self._end)
            stack.enter_context(steps_routed(self._api, self))
            stack.enter_context(patched(layer, "__call__", untraced(self._layer_call(layer.__call__))))
            for kind, name in self._api.optimizer_steps():
                stack.enter_context(patched(kind, name, untraced(self._optimizer_step(getattr(kind, name)))))
            yield

    def runners(self) -> dict[Key, TapedRunner]:
        return {episode.key: episode.runner for episode in self._full if episode.runner}

    def _gap(self, what: str, reason: str, essential: bool) -> None:
        if all((known.reason, known.essential) != (reason, essential) for known in self._gaps):
            self._gaps.append(Unchecked(what, reason, essential))

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """If recording fails, the script goes on, and the trace says what is missing."""
        try:
            yield
        except Exception as error:
            # The lines after the first name options that `run` does not have.
            reason = str(error).partition("\n")[0] if isinstance(error, DivergenceError) else summary(error)
            self._gap(
                f"a part of step {self._numbering.step}", f"recording failed: {reason.rstrip('.')}", True
            )

    @contextmanager
    def _outermost(self) -> Iterator[bool]:
        """Whether this is the script's own call, and no other thread's is being recorded."""
        if getattr(self._local, "inside", False) or os.getpid() != self._process:
            yield False
            return
        self._local.inside, is_free = True, self._busy.acquire(blocking=False)
        self._numbering.left += not is_free
        try:
            yield is_free
        finally:
            self._local.inside = False
            if is_free:
                self._busy.release()

    def _is_wanted(self, model: Layer) -> bool:
        if self._chosen is not None:
            return model is self._chosen
        return isinstance(model, self._api.keras.Model) and self._wanted.module in (
            None,
            type(model).__name__,
            model.name,
        )

    # Steps of predict, evaluate and fit

    def step(self, step: KerasStep, run: Callable[[], None]) -> None:
        with self._outermost() as is_outermost:
            if not is_outermost or not self._is_wanted(step.model):
                return run()
            if reason := step.why_unseen():
                self._gap(f"{step.kind} of {step.model.name}", reason, essential=True)
                return run()
            self._followed_step(step, run)

    def _followed_step(self, step: KerasStep, run: Callable[[], None]) -> None:
        model, trains = step.model, step.kind == "train"
        episode = followed = update = None
        x, y, weights = self._api.keras.utils.unpack_x_y_sample_weight(
            step.batch()
        )  # it raises where data end
        with self._own_work(), step.variables_filled():
            if trains:
                self._start_training(model.optimizer)
            if (episode := self._begin(model, x, trains)) and trains:
                episode.add_options(model.optimizer)
            followed = self._follower.before_call(
                model, x, trains, episode is not None, {"y": y, "sample_weight": weights}
            )
            if trains:
                trained = model.trainable_variables if model.built else []
                update = self._follower.before_step(followed.model, model.optimizer, trained)
        with episode.building() if episode else nullcontext():
            run()
        if episode:
            with self._own_work(), step.variables_filled():
                self._introduce(episode, self._api.compiles(model))
                self._add_step(episode, step, x, {"y": y, "sample_weight": weights})
        if followed:
            with self._own_work(), step.variables_filled():
                self._follower.after_call(
                    followed, step.outcome if step.kind == "predict" else _loss_in(step.outcome)
                )
                if update:
                    self._follower.after_step(update, model.trainable_variables, model.non_trainable_weights)
        if trains:
            self._numbering.optimizer_stepped()

    def _add_step(self, episode: RecordedKerasCall, step: KerasStep, x: Any, targets: dict[str, Any]) -> None:
        model, name, options = step.model, f"{step.kind}_step", episode.recording.optimizer
        is_usual = getattr(type(model), name) is getattr(self._api.keras.Model, name)
        trains = step.kind == "train"
        mode = trains and (self._api.fit_sets_training(model) or not is_usual)
        episode.record(x, mode, targets if is_usual and step.kind != "predict" else None, trains and is_usual)
        episode.recording.optimizer = options
        if not is_usual:
            episode.skip(
                f"the model's own {name}", "only its forward pass and the moves of its weights are seen"
            )
        if step.kind == "predict" and is_usual:
            episode.add_real_result(step.outcome)
        if step.kind != "predict":
            episode.add_logs(step.outcome)
        if step.kind == "train":
            episode.add_updates(model.trainable_variables)
        self._send(episode)

    # Calls and optimizer steps of the script's own

    def _layer_call(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def run(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
            with self._outermost() as is_outermost:
                episode = followed = None
                if is_outermost and self._is_wanted(layer) and not self._api.is_building():
                    with self._own_work():
                        episode, followed = self._begin_call(layer, args, kwargs)
                with episode.building() if episode else nullcontext():
                    result = call(layer, *args, **kwargs)
                if episode:
                    with self._own_work():
                        if not episode.is_built:
                            self._record_call(episode, args[0], kwargs)
                        episode.add_real_result(result)
                        self._send(episode)
                if followed:
                    with self._own_work():
                        self._follower.after_call(followed, result)
                return result

        return run

    def _begin_call(
        self, model: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[RecordedKerasCall | None, CallSummary | None]:
        if not self._can_be_seen(model, args, kwargs):
            return None, None
        episode = self._begin(model, args[0], False)
        if episode and episode.is_built:
            self._record_call(episode, args[0], kwargs)
        self._called[id(model)] = weakref.ref(model)
        return episode, self._follower.before_call(
            model, args[0], bool(kwargs.get("training")), episode is not None
        )

    def _can_be_seen(self, model: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        _, tensors, others = values.split(self._api, (args, kwargs))
        if any(type(part).__name__ == "KerasTensor" for _, part in others):
            return False
        if not self._api.runs_eagerly() or not all(map(self._api.backend.is_concrete, tensors.values())):
            self._gap(f"calls of {model.name}", f"they are {self._why_traced_is_unseen()}", False)
            return False
        if len(args) != 1 or set(kwargs) - {"training"}:
            self._gap(
                f"calls of {model.name}", "they have arguments other than the inputs and `training`", True
            )
            return False
        return True

    def _record_call(self, episode: RecordedKerasCall, x: Any, kwargs: dict[str, Any]) -> None:
        self._introduce(episode, False)
        declared = inspect.signature(episode.structure.model.call).parameters.get("training")
        default = declared and declared.default is not declared.empty and declared.default
        episode.record(x, bool(kwargs.get("training", default)))

    def _why_traced_is_unseen(self) -> str:
        return f"inside a function that is traced or compiled; {_UNTRACING[self._api.backend.NAME]}"

    def _optimizer_step(self, apply: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(apply)
        def run(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._outermost() as is_outermost:
                is_traced = is_outermost and not self._api.runs_eagerly()
                if is_traced:
                    self._gap("the script's training steps", f"they are {self._why_traced_is_unseen()}", True)
                is_seen, update = is_outermost and bool(self._names) and not is_traced, None
                if is_seen:
                    with self._own_work():
                        self._start_training(optimizer)
                        for episode in self._open:
                            episode.add_options(optimizer)
                        update = self._follower.before_step(
                            self._names[0], optimizer, self._called_variables()
                        )
                result = apply(optimizer, *args, **kwargs)
                if is_seen:
                    with self._own_work():
                        self._numbering.optimizer_stepped()
                        for episode in {id(e.structure.model): e for e in self._open}.values():
                            episode.add_updates(episode.structure.model.trainable_variables)
                            episode.skip("the backward pass", "only that of fit is seen, not a script's own")
                        if update:
                            self._follower.after_step(update, self._called_variables())
                return result

        return run

    def _called_variables(self) -> list[Any]:
        """Those that are trained, of the models that the script has called itself."""
        models = (model for reference in self._called.values() if (model := reference()) is not None)
        return [variable for model in models for variable in model.trainable_variables]

    # Episodes

    def _start_training(self, optimizer: Any) -> None:
        if not self._numbering.trains:
            taken = int(self._api.backend.to_array(self._api.value(optimizer.iterations)).data)
            self._is_resumed, keys = taken != 0, self._numbering.start_training(taken)
            self._receiver.renumber(keys)
            for episode in {*self._open, *self._full}:
                episode.key = keys[episode.key]

    def _begin(self, model: Layer, x: Any, with_gradients: bool) -> RecordedKerasCall | None:
        key = self._numbering.next_call(model, with_gradients)
        self._close(lambda episode: episode.key.step < self._numbering.step)
        if key is None:
            return None
        shapes = tuple(tuple(getattr(part, "shape", ())) for part in batches.flattened(x).values())
        in_full = self._numbering.keeps_in_full(key, (id(model), with_gradients, shapes))
        episode = RecordedKerasCall(
            key, KerasStructure(model), self._wanted, self._store if in_full else None, self._known
        )
        self._open.append(episode)
        self._full += [episode] * in_full
        return episode

    def _introduce(self, episode: RecordedKerasCall, compiled: bool) -> None:
        """Once its model is built."""
        episode.take_built_model()
        if not self._names:
            self._receiver.describe(episode.describe(compiled))
        name = type(episode.structure.model).__name__
        self._names += [] if name in self._names else [name]

    def _send(self, episode: RecordedKerasCall) -> None:
        """A call in full is sent at once, so that a hard crash leaves it."""
        if episode.is_full and episode.recording.calls:
            self._receiver.take(episode.key, episode.recording, True)

    def _close(self, is_over: Callable[[RecordedKerasCall], bool]) -> None:
        over, self._open = [e for e in self._open if is_over(e)], [e for e in self._open if not is_over(e)]
        for episode in over:
            if episode.recording.calls:
                self._receiver.take(episode.key, episode.recording, episode.is_full)
            else:
                self._gap(f"a call in step {episode.key.step}", "it did not end", essential=True)

    def _end(self) -> None:
        with self._own_work():
            self._close(lambda _: True)
        self._steps.flush()
        self._receiver.end(self._names, self._numbering.left, self._gaps, self._is_resumed)
