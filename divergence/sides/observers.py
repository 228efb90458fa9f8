"""One observer for each framework that the user's code has imported, writing one trace between them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol, cast

from divergence.sides.launch import rank_and_size
from divergence.sides.preprocessors import KINDS, Preprocessors
from divergence.terms import SCRIPT_END

if TYPE_CHECKING:  # a user's script must be the first to import NumPy, since it may configure it
    from divergence.sides.base import Receiver, Runner
    from divergence.sides.torch.observe.observer import TorchObserver
    from divergence.spec import Watchlist
    from divergence.trace.generation import Generation
    from divergence.trace.schema import Key, Recording, SideInfo, Store, Unchecked
    from divergence.trace.summaries import StepSummary

GENERATION = "transformers.generation.utils"
FRAMEWORKS = ("torch", "keras", "tf_keras")
PACKAGES = (*FRAMEWORKS, GENERATION, *KINDS)


class Observer(Protocol):
    def installed(self) -> Any: ...

    def runners(self) -> Mapping[Key, Runner]:
        """For each call that was kept in full, a runner that holds it. Ask once the user's code is done."""


class Observers:
    """A trace describes one side, so it belongs to the framework whose model is called first."""

    def __init__(self, wanted: Watchlist, store: Store, receiver: Receiver, model: Any = None) -> None:
        self._wanted, self._store, self.receiver, self._model = wanted, store, receiver, model
        self._stack, self._observers = ExitStack(), dict[str, Observer]()
        self._inside = threading.local()  # a Keras layer may be made of torch modules
        self.preprocessors = Preprocessors()
        self.owner: str | None = None
        self.ending: tuple[list[str], int, list[Unchecked], bool] = [], 0, [], False
        self.gaps: list[Unchecked] = []

    def add(self, package: str) -> None:
        """Call it once that package is imported."""
        if package in KINDS:
            self._stack.enter_context(self.preprocessors.installed(package))
            return
        if package == GENERATION:
            if torch_observer := cast("TorchObserver | None", self._observers.get("torch")):
                self._stack.enter_context(torch_observer.generations.installed(sys.modules[package]))
            return
        gate = _Gate(self, package)
        if package == "torch":
            from divergence.sides.torch.observe import observer as of_torch

            observer: Observer = of_torch.TorchObserver(
                self._wanted, self._store, gate, self._model, self._inside
            )
        else:
            from divergence.sides.keras.observe.observer import KerasObserver

            observer = KerasObserver(package, self._wanted, self._store, gate, self._model, self._inside)
        self._observers[package] = observer
        self._stack.enter_context(observer.installed())

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self._stack:
                yield
        except BaseException as error:
            self.note_failure(f"it raised {type(error).__name__}")
            raise
        finally:
            self._send_preprocessors()
            models, calls_left, gaps, resumed = self.ending
            self.receiver.end(models, calls_left, gaps + self.gaps, resumed)

    def _send_preprocessors(self) -> None:
        from divergence.trace.schema import Unchecked

        self.receiver.configured(self.preprocessors.settings())
        for name, reason in self.preprocessors.failures.items():
            self.gaps.append(Unchecked(f"the settings of the {name}", f"recording failed: {reason}"))

    def note_failure(self, reason: str) -> None:
        """The user's code has failed. On a rank, that leaves the others waiting for it."""
        from divergence.trace.schema import Unchecked

        if rank_and_size()[1] > 1:
            self.gaps.append(Unchecked(SCRIPT_END, reason, essential=True))

    def making_room(self) -> AbstractContextManager[None]:
        """Frees the devices for the checks. That moves the user's tensors, so it is for an ended script."""
        torch_observer = cast("TorchObserver | None", self._observers.get("torch"))
        return torch_observer.making_room() if torch_observer else nullcontext()

    def runners(self) -> Mapping[Key, Runner]:
        return self._observers[self.owner].runners() if self.owner else {}


class _Gate:
    """The `Receiver` of one observer."""

    def __init__(self, observers: Observers, package: str) -> None:
        self._observers, self._package = observers, package

    def describe(self, side: SideInfo) -> None:
        if self._observers.owner is None:
            self._observers.owner = self._package
            self._observers.receiver.describe(side)
            self._observers.preprocessors.note_unseen()

    def configured(self, configuration: dict[str, dict[str, str]]) -> None:
        if self._observers.owner == self._package:
            self._observers.receiver.configured(configuration)

    def take(self, key: Key, recording: Recording, in_full: bool) -> None:
        if self._observers.owner == self._package:
            self._observers.receiver.take(key, recording, in_full)

    def generated(self, generation: Generation) -> None:
        if self._observers.owner == self._package:
            self._observers.receiver.generated(generation)

    def summarised(self, step: StepSummary) -> None:
        if self._observers.owner is None or self._observers.owner == self._package:
            self._observers.receiver.summarised(step)

    def renumber(self, keys: dict[Key, Key]) -> None:
        if self._observers.owner == self._package:
            self._observers.receiver.renumber(keys)

    def end(self, models: list[str], calls_left: int, gaps: list[Unchecked], resumed: bool) -> None:
        from divergence.trace.schema import Unchecked

        observers = self._observers
        if observers.owner == self._package:
            observers.ending = models, calls_left, gaps, resumed
        elif models and observers.owner:
            reason = f"a trace holds one framework's models; record this one with --module {models[0]}"
            observers.gaps.append(Unchecked(f"the {self._package} model {models[0]}", reason, essential=True))
        else:
            observers.gaps += gaps

    def finish(self, runners: Mapping[Key, Runner]) -> None:
        """Whoever runs the user's code does that."""
