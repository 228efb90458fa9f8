"""A runner in another process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from divergence.errors import DivergenceError
from divergence.sides.base import Runner
from divergence.sides.channel import Child, ChildGone

Method = TypeVar("Method", bound=Callable[..., Any])


def _forwarded(method: Method) -> Method:
    def call(self: RemoteRunner, *args: Any, **kwargs: Any) -> Any:
        return self.call(method.__name__, *args, **kwargs)

    return cast(Method, call)


class RemoteRunner(Runner):
    """`lost` makes the error for a child that has ended, from the words for how it ended.

    A child that serves several runners tells them apart by the `prefix` of each method's name.
    """

    def __init__(self, child: Child, lost: Callable[[str], DivergenceError], prefix: str = "") -> None:
        self.child, self._lost, self._prefix = child, lost, prefix

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.child.call(self._prefix + method, *args, **kwargs)
        except ChildGone as gone:
            raise self._lost(str(gone)) from None

    info = _forwarded(Runner.info)
    about = _forwarded(Runner.about)
    batch = _forwarded(Runner.batch)
    generate = _forwarded(Runner.generate)
    generated_batch = _forwarded(Runner.generated_batch)
    weights = _forwarded(Runner.weights)
    fingerprints = _forwarded(Runner.fingerprints)
    adopt = _forwarded(Runner.adopt)
    imitate = _forwarded(Runner.imitate)
    reset = _forwarded(Runner.reset)
    overflowed = _forwarded(Runner.overflowed)
    size = _forwarded(Runner.size)
    record = _forwarded(Runner.record)
    control = _forwarded(Runner.control)
    follow = _forwarded(Runner.follow)
    match = _forwarded(Runner.match)
    optimisation_fault = _forwarded(Runner.optimisation_fault)
    update = _forwarded(Runner.update)
    unwatched = _forwarded(Runner.unwatched)
    repair = _forwarded(Runner.repair)
    try_lines = _forwarded(Runner.try_lines)
    replay = _forwarded(Runner.replay)
    inspect = _forwarded(Runner.inspect)
    uncompiled = _forwarded(Runner.uncompiled)
    graph = _forwarded(Runner.graph)
    switches = _forwarded(Runner.switches)
    steadying_switches = _forwarded(Runner.steadying_switches)
    seconds = _forwarded(Runner.seconds)
    lacking_determinism = _forwarded(Runner.lacking_determinism)
