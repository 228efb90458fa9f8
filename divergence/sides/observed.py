"""Starts code that drives a model by itself: a script in a child process, or a block in this one."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from divergence.errors import DivergenceError, ReplayError
from divergence.sides import notebooks
from divergence.sides.base import Receiver
from divergence.sides.channel import Child, ChildGone
from divergence.sides.loading.formats import needs_extra
from divergence.sides.observers import FRAMEWORKS, PACKAGES, Observers
from divergence.sides.remote import RemoteRunner
from divergence.sides.subjects import require_torch
from divergence.spec import Watchlist
from divergence.trace.schema import Key, Store


def _lost(ending: str) -> ReplayError:
    return ReplayError(f"the script's process {ending}")


def _require_a_notebook(path: Path) -> None:
    if missing := [package for package in ("IPython", "nbformat") if not find_spec(package)]:
        raise needs_extra(str(path), "notebook", ModuleNotFoundError(f"No module named {missing[0]!r}"))
    notebooks.code_cells(path)


def run_script(words: list[str], as_module: bool, wanted: Watchlist, store: Store, receiver: Receiver) -> int:
    """Gives the script's exit status, as a shell would."""
    if not as_module and notebooks.is_notebook(words[0]):
        _require_a_notebook(Path(words[0]))
    child = Child("divergence.sides.script", store)
    with ExitStack() as stack:
        stack.callback(child.close)
        # The script decides what a signal means, and what it recorded is saved either way.
        for number in (signal.SIGINT, signal.SIGTERM):
            before = signal.signal(
                number,
                lambda number, _: child.process.send_signal(number) if number == signal.SIGTERM else None,
            )
            stack.callback(signal.signal, number, before)
        child.send((words, as_module, wanted))
        replayable: list[Key] = []
        failure: DivergenceError | None = None
        with suppress(ChildGone):
            while (message := child.receive())[0] != "done":
                try:
                    getattr(receiver, message[0])(*message[1:])
                except DivergenceError as error:  # such as a full disk; the script must still run to its end
                    failure = failure or error
            replayable = message[1]
        try:
            if failure:
                raise failure
            receiver.finish({key: RemoteRunner(child, _lost, f"{n} ") for n, key in enumerate(replayable)})
        finally:
            child.send(None)
            status = child.process.wait()
    return 128 - status if status < 0 else status


@contextmanager
def run_block(model: Any, wanted: Watchlist, store: Store, receiver: Receiver) -> Iterator[None]:
    if not any(map(sys.modules.get, FRAMEWORKS)):
        require_torch()  # the block may import it
    observers = Observers(wanted, store, receiver, model)
    try:
        with observers.running():
            for package in filter(sys.modules.get, PACKAGES):
                observers.add(package)
            yield
    except BaseException:
        receiver.finish({})
        raise
    receiver.finish(observers.runners())
