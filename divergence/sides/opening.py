"""Opens sessions on one model, wherever each side has to run."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from divergence.errors import DivergenceError
from divergence.sides.channel import Child, ChildGone
from divergence.spec import Job, SideSpec, Source
from divergence.trace.schema import SideInfo, Store

if TYPE_CHECKING:
    from divergence.sides.torch.runner import Session
    from divergence.sides.torch.subject import Subject
else:
    Session = Any

__all__ = ["Live", "Session", "Sides", "devices"]
_ONEDNN_ISA = {"default": "SSE41", "avx2": "AVX2", "avx512": "ALL"}


@dataclass(frozen=True)
class Live:
    """A model that the caller holds in memory."""

    model: Any
    batch: Any = None


class _Remote:
    """Stands in for a `Session` in a child process."""

    def __init__(self, source: Source, need_batch: bool, side: SideSpec, job: Job, store: Store) -> None:
        variables: dict[str, str] = {}
        if isa := side.get("isa"):
            variables.update(ATEN_CPU_CAPABILITY=isa, ONEDNN_MAX_CPU_ISA=_ONEDNN_ISA[isa])
        if seed := side.get("hashseed"):
            variables["PYTHONHASHSEED"] = seed
        python = side.get("python")
        self._side = side
        # What the model prints goes to stderr, because stdout may carry a report.
        self.child = Child(
            "divergence.sides.worker", store, python and os.path.expanduser(python), variables, 2
        )
        self._opening = source, need_batch, side, job

    def start(self) -> None:
        self._call("open", *self._opening)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.child.call(method, *args, **kwargs)
        except ChildGone as gone:
            if method == "open" and self._side.get("python"):
                remedy = "That interpreter needs Python 3.10 or newer, torch and NumPy."
            elif "SIGKILL" in str(gone):
                remedy = "It probably ran out of memory. Use a smaller batch or --no-backward."
            else:
                remedy = "Run the model alone on that side to see why."
            raise DivergenceError(f"The process of side {self._side} {gone}. {remedy}") from None

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._call(method, *args, **kwargs)


class Sides(ExitStack):
    """Sessions in this process share one loaded model. Leaving the block ends every child process."""

    def __init__(self, model: Source | Live, job: Job, store: Store, need_batch: bool = True) -> None:
        super().__init__()
        self.model, self.job, self._store, self._need_batch = model, job, store, need_batch
        self._subject: Subject | None = None

    @property
    def can_start_processes(self) -> bool:
        return isinstance(self.model, Source)

    def open(self, side: SideSpec, fresh: bool = False) -> Session:
        if not (fresh or side.needs_process):
            return self._local(side)
        if not isinstance(self.model, Source):
            raise DivergenceError(
                f"The side {side} needs a process of its own, which cannot reach a live model. "
                "Pass a saved file or a code reference such as 'models.py:build'."
            )
        remote = _Remote(self.model, self._need_batch, side, self.job, self._store)
        self.callback(remote.child.close)
        remote.start()
        return cast(Session, remote)

    def release(self, session: Session) -> None:
        session.child.close() if isinstance(session, _Remote) else session.reset()

    @staticmethod
    def shares_weights(a: Session, b: Session) -> bool:
        return not isinstance(a, _Remote) and not isinstance(b, _Remote)

    def _local(self, side: SideSpec) -> Session:
        require_torch()
        from divergence.sides.torch import loaders, settings
        from divergence.sides.torch import runner as session

        if self._subject is None:
            self.enter_context(settings.outside_inference_mode())
            self.enter_context(settings.applied(SideSpec()))  # flags that the model's code sets end with us
            if isinstance(self.model, Source):
                self._subject = loaders.load(self.model, self._need_batch)
            else:
                self._subject = loaders.from_objects(self.model.model, self.model.batch, self._need_batch)
        return session.Session(self._subject, side, self.job, self._store)


def require_torch() -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise DivergenceError(
            f"This command runs the model, and {sys.executable} cannot import torch ({error}). "
            "Install torch; only diff and report work without it."
        ) from None


def devices() -> list[SideInfo]:
    """Each device of this machine, on its default settings."""
    require_torch()
    from divergence.sides.torch import environment

    return [environment.describe(SideSpec(name)) for name in environment.present()]
