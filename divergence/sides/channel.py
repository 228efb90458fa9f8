"""A private line to a child process. The parent alone holds the trace; the child asks it for tensors."""

from __future__ import annotations

import os
import pickle
import secrets
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import TYPE_CHECKING, Any

from divergence import cleanup
from divergence.errors import DivergenceError, ending, summary

if TYPE_CHECKING:  # a user's script must be the first to import NumPy, since it may configure it
    from divergence.numerics.formats import Array
    from divergence.trace.schema import Store, Stored

_VARIABLE = "DIVERGENCE_CHANNEL"
_PACKAGE = Path(__file__).resolve().parents[1]
# Loads this one package by its path, so that another environment keeps its own torch and NumPy.
# One that has no NumPy borrows ours, if it is the same version of Python.
_BOOTSTRAP = """\
import importlib.util as u, sys
sys.path[:] = [p for p in sys.path if p]
ours, numpy, tag, main = (sys.argv.pop(1) for _ in range(4))
lend = not u.find_spec("numpy") and tag == sys.implementation.cache_tag
for name, path in [("divergence", ours), ("numpy", numpy)][: 1 + lend]:
    spec = u.spec_from_file_location(name, path)
    sys.modules[name] = u.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
__import__(main, fromlist=["main"]).main()
"""


class ChildGone(DivergenceError):
    """The child closed the line."""


def _send(connection: Connection, message: object) -> None:
    connection.send_bytes(pickle.dumps(message, protocol=5))


@contextmanager
def _listening(key: bytes) -> Iterator[Listener]:
    """A named pipe on Windows. Elsewhere a socket, whose folder goes as soon as the child has connected."""
    with cleanup.temporary_folder() as folder:
        try:
            listener = Listener(None if sys.platform == "win32" else str(folder / "socket"), authkey=key)
        except OSError as error:
            raise DivergenceError(
                f"Could not make a socket in {folder.parent} ({error}). Set TMPDIR to a short, local path."
            ) from None
        with listener:
            yield listener


class Child:
    """The parent's end. `module` is the one whose `main()` the child runs."""

    def __init__(
        self,
        module: str,
        store: Store,
        python: str | None = None,
        variables: dict[str, str] | None = None,
        stdout: int | None = None,
    ) -> None:
        self._store, key = store, secrets.token_bytes(32)
        self._connection: Connection | None = None
        self._running = ExitStack()
        with _listening(key) as listener:
            environment = {**os.environ, **(variables or {}), _VARIABLE: f"{key.hex()} {listener.address}"}
            command = [python or sys.executable, "-c", _BOOTSTRAP, str(_PACKAGE / "__init__.py")]
            command += [str(sys.modules["numpy"].__file__), str(sys.implementation.cache_tag), module]
            try:
                self.process = self._running.enter_context(
                    cleanup.child_process(command, env=environment, stdout=stdout)
                )
            except OSError as error:
                raise DivergenceError(
                    f"Could not start {command[0]}: {error.strerror}. "
                    "Give python= the path of an interpreter."
                ) from None
            waiter = threading.Thread(target=self._accept, args=(listener,), daemon=True)
            waiter.start()
            while waiter.is_alive() and self.process.poll() is None:
                waiter.join(0.02)

    def _accept(self, listener: Listener) -> None:
        with suppress(OSError, EOFError):
            self._connection = listener.accept()  # type: ignore[assignment]

    def send(self, message: object) -> None:
        if self._connection:
            with suppress(OSError):  # the next `receive` reports it
                _send(self._connection, message)

    def receive(self) -> Any:
        """The child's next message, serving its requests for tensors meanwhile."""
        while True:
            try:
                # A grandchild may hold the line open after the child has died.
                while self._connection and not self._connection.poll(0.2) and self.process.poll() is None:
                    pass
                if not self._connection or not self._connection.poll():
                    raise EOFError
                kind, *content = pickle.loads(self._connection.recv_bytes())
            except (EOFError, OSError):
                raise ChildGone(ending(self.process.wait())) from None
            if kind not in ("put", "get"):
                return kind, *content
            try:
                self.send(getattr(self._store, kind)(*content))
            except DivergenceError as error:  # such as a full disk; the child decides what that means
                self.send(error)

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the object that the child serves."""
        self.send((method, args, kwargs))
        kind, answer = self.receive()
        if kind == "error":
            raise answer
        return answer

    def close(self) -> None:
        self._running.close()
        if self._connection:
            self._connection.close()


class Parent:
    """The child's end, and its `Store`."""

    def __init__(self) -> None:
        key, address = os.environ.pop(_VARIABLE).split(" ", 1)
        self._connection = Client(address, authkey=bytes.fromhex(key))
        self._lock = threading.Lock()  # autograd calls from its own threads

    def send(self, *message: object) -> None:
        _send(self._connection, message)

    def receive(self) -> Any:
        return pickle.loads(self._connection.recv_bytes())

    def serve(self, target: Callable[[str], Callable[..., Any]]) -> None:
        """Answer the parent's calls, with the function that `target` gives for each name, until it stops."""
        with suppress(EOFError, OSError):
            while request := self.receive():
                method, args, kwargs = request
                try:
                    answer = "answer", target(method)(*args, **kwargs)
                except DivergenceError as error:
                    answer = "error", error
                except Exception as error:
                    answer = (
                        "error",
                        DivergenceError(f"A side's process failed: {summary(error)}. Please report this."),
                    )
                self.send(*answer)

    def _ask(self, *message: object) -> Any:
        with self._lock:
            self.send(*message)
            answer = self.receive()
        if isinstance(answer, DivergenceError):
            raise answer
        return answer

    def put(self, array: Array, role: str) -> Stored:
        return self._ask("put", array, role)

    def get(self, stored: Stored) -> Array:
        return self._ask("get", stored)
