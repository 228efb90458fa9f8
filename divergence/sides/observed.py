"""Starts code that drives a model by itself: a script in a child process, or a block in this one."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from divergence.errors import ReplayError
from divergence.sides.base import Runner
from divergence.sides.channel import Child, ChildGone
from divergence.sides.opening import require_torch
from divergence.sides.remote import RemoteRunner
from divergence.spec import Watchlist
from divergence.trace.schema import Store

Receive = Callable[..., None]  # gets ("side", info, model) and ("step", number, recording)
Finish = Callable[[Runner | None], None]  # gets a runner that holds the full step as pass 0, if there is one


def run_script(
    words: list[str], as_module: bool, wanted: Watchlist, store: Store, receive: Receive, finish: Finish
) -> int:
    """Gives the script's exit status, as a shell would."""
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
        replayable = False
        with suppress(ChildGone):
            while (message := child.receive())[0] != "done":
                receive(*message)
            replayable = message[1]
        runner = RemoteRunner(child, lambda ending: ReplayError(f"the script's process {ending}"))
        finish(runner if replayable else None)
        child.send(None)
        status = child.process.wait()
    return 128 - status if status < 0 else status


@contextmanager
def run_block(
    model: Any, wanted: Watchlist, store: Store, receive: Receive, finish: Finish
) -> Iterator[None]:
    require_torch()
    from divergence.sides.torch.observer import Observer

    observer = Observer(wanted, store, receive, model)
    try:
        with observer.installed():
            yield
    except BaseException:
        finish(None)
        raise
    finish(observer.runner())
