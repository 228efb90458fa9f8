"""The child process of `divergence run`: the user's script, as Python itself would run it."""

from __future__ import annotations

import importlib.abc
import importlib.util
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from divergence.sides import notebooks
from divergence.sides.channel import Parent
from divergence.sides.observers import PACKAGES, Observers
from divergence.sides.resource_limits import allow_deep_graphs


class _AfterImport(importlib.abc.MetaPathFinder):
    """Waits for the script's own import of a framework, before which it may set variables for that."""

    def __init__(self, packages: Iterable[str], action: Callable[[str], None]) -> None:
        self._waiting, self._action = set(packages), action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._waiting:
            return None
        self._waiting.remove(name)
        spec: Any = importlib.util.find_spec(name)
        self._waiting.add(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def then_act(module: ModuleType) -> None:
                self._waiting.discard(name)
                execute(module)
                self._action(name)

            spec.loader.exec_module = then_act
        return spec


class _Sender:
    """The parent's `Receiver`, from here."""

    def __init__(self, parent: Parent) -> None:
        self._parent = parent

    def __getattr__(self, method: str) -> Callable[..., None]:
        return partial(self._parent.send, method)


def _run(words: list[str], as_module: bool) -> int:
    sys.argv[:] = words
    try:
        if not as_module and notebooks.is_notebook(words[0]):
            return notebooks.run(Path(words[0]))
        sys.path.insert(0, os.getcwd() if as_module else os.path.dirname(os.path.realpath(words[0])))
        # In the real __main__, where exit handlers and pickle will look for the script's names.
        namespace = vars(sys.modules["__main__"])
        for name in [name for name in namespace if not name.startswith("__")]:
            del namespace[name]
        if as_module:
            runpy._run_module_as_main(words[0])  # type: ignore[attr-defined]
        else:
            namespace["__file__"] = path = os.path.abspath(words[0])
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), namespace)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def main() -> None:
    allow_deep_graphs()
    parent = Parent()
    words, as_module, wanted = parent.receive()
    observers = Observers(wanted, parent, cast(Any, _Sender(parent)))
    with observers.running():
        sys.meta_path.insert(0, _AfterImport(PACKAGES, observers.add))
        if status := _run(words, as_module):
            observers.note_failure(f"it ended with status {status}; see the launch's log")
        threading._shutdown()  # type: ignore[attr-defined]  # as Python does: the script's threads may go on
        threading._SHUTTING_DOWN = False  # type: ignore[attr-defined]  # or a compiler could not be imported
    sys.stdout.flush()
    # The script has had its say; replaying its layers adds nothing.
    with observers.making_room(), open(os.devnull, "w") as silence:
        runners = observers.runners() if status != 130 else {}
        parent.send("done", list(runners))
        sys.stdout, stdout = silence, sys.stdout
        parent.serve(lambda name: getattr(list(runners.values())[int(name.split()[0])], name.split()[1]))
        sys.stdout = stdout
    sys.exit(status)
