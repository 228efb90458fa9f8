"""Opens runners on one model, wherever each side has to run."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from divergence.errors import DivergenceError
from divergence.sides.base import Runner
from divergence.sides.channel import Child
from divergence.sides.remote import RemoteRunner
from divergence.spec import Job, SideSpec, Source
from divergence.trace.schema import SideInfo, Store

if TYPE_CHECKING:
    from divergence.sides.torch.subject import Subject

_ONEDNN_ISA = {"default": "SSE41", "avx2": "AVX2", "avx512": "ALL"}


@dataclass(frozen=True)
class Live:
    """A model that the caller holds in memory."""

    model: Any
    batch: Any = None
    method: str | None = None


def _lost(side: SideSpec, ending: str) -> DivergenceError:
    if "SIGKILL" in ending:
        remedy = "It probably ran out of memory. Use a smaller batch or --no-backward."
    else:
        remedy = "Run the model alone on that side to see why."
    if side.get("python"):
        remedy += " That interpreter needs Python 3.10 or newer, torch and NumPy."
    return DivergenceError(f"The process of side {side} {ending}. {remedy}")


class Runners(ExitStack):
    """Runners in this process share one loaded model. Leaving the block ends every child process."""

    def __init__(self, model: Source | Live, job: Job, store: Store, need_batch: bool = True) -> None:
        super().__init__()
        self.model, self.job, self._store, self._need_batch = model, job, store, need_batch
        self._subject: Subject | None = None

    @property
    def can_start_processes(self) -> bool:
        return isinstance(self.model, Source)

    def open(self, side: SideSpec, like: Runner | None = None, fresh: bool = False) -> Runner:
        """A runner with the weights that `like` loaded. A `fresh` one gets a process of its own."""
        runner = self._remote(side) if fresh or side.needs_process else self._local(side)
        if like and (isinstance(like, RemoteRunner) or isinstance(runner, RemoteRunner)):
            runner.adopt(like.weights(as_loaded=True))
        return runner

    def release(self, runner: Runner) -> None:
        runner.child.close() if isinstance(runner, RemoteRunner) else runner.reset()

    def _remote(self, side: SideSpec) -> Runner:
        if not isinstance(self.model, Source):
            raise DivergenceError(
                f"The side {side} needs a process of its own, which cannot reach a live model. "
                "Pass a saved file or a code reference such as 'models.py:build'."
            )
        variables: dict[str, str] = {}
        if isa := side.get("isa"):
            variables.update(ATEN_CPU_CAPABILITY=isa, ONEDNN_MAX_CPU_ISA=_ONEDNN_ISA[isa])
        if seed := side.get("hashseed"):
            variables["PYTHONHASHSEED"] = seed
        python = os.path.expanduser(side.get("python") or sys.executable)
        # What the model prints goes to stderr, because stdout may carry a report.
        child = Child("divergence.sides.worker", self._store, python, variables, stdout=2)
        self.callback(child.close)
        runner = RemoteRunner(child, lambda ending: _lost(side, ending))
        runner.call("open", self.model, self._need_batch, side, self.job)
        return runner

    def _local(self, side: SideSpec) -> Runner:
        require_torch()
        from divergence.sides.torch import loaders, runner, settings

        if self._subject is None:
            self.enter_context(settings.outside_inference_mode())
            self.enter_context(settings.applied(SideSpec()))  # flags that the model's code sets end with us
            if isinstance(self.model, Source):
                self._subject = loaders.load(self.model, self._need_batch)
            else:
                self._subject = loaders.from_objects(
                    self.model.model, self.model.batch, self._need_batch, self.model.method
                )
        return runner.TorchRunner(self._subject, side, self.job, self._store)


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
