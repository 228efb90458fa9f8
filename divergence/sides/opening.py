"""Opens runners on one model, wherever each side has to run."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from divergence.errors import DivergenceError
from divergence.sides import host, subjects
from divergence.sides.base import Runner
from divergence.sides.channel import Child
from divergence.sides.collecting import few_full_collections
from divergence.sides.generating import GeneratingSide
from divergence.sides.keras import backend_choice
from divergence.sides.live import LiveSide
from divergence.sides.remote import RemoteRunner
from divergence.sides.subjects import Live
from divergence.spec import KERAS_BACKENDS, ONEDNN_ISA, Job, SideSpec, Source
from divergence.trace.schema import SideInfo, Store

if TYPE_CHECKING:
    from divergence.sides.torch.catalogue.entry import CatalogueEntry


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
        model = replace(model, is_prompt=True) if job.generate and isinstance(model, Source) else model
        self.model, self.job, self._store, self._need_batch = model, job, store, need_batch
        self.notes: list[str] = []  # on how the job was adapted
        self._loaded: subjects.Loaded | None = None

    def __enter__(self) -> Runners:
        self.enter_context(few_full_collections())
        return self

    @property
    def can_start_processes(self) -> bool:
        return isinstance(self.model, Source)

    def open(self, side: SideSpec, like: Runner | None = None, fresh: bool = False) -> Runner:
        """A runner with the weights that `like` loaded. A `fresh` one gets a process of its own."""
        if side.get("batch"):
            raise DivergenceError("batch= is for a side of `compare`, with one model. Drop it here.")
        if fresh or self._needs_process(side):
            runner = self._remote(side)
        else:
            runner = self._loaded_here(side).runner(side, self.job, self._store)
        if like and (isinstance(like, RemoteRunner) or isinstance(runner, RemoteRunner)):
            runner.adopt(like.weights(as_loaded=True))
        return runner

    def open_together(self, *sides: SideSpec) -> list[Runner]:
        """Runners with the first one's weights, on a job that all of them can do."""
        runners = [first := self.open(sides[0]), *(self.open(side, like=first) for side in sides[1:])]
        if not self.adapt([runner.info() for runner in runners]):
            return runners
        for runner in runners:
            self.release(runner)
        return self.open_together(*sides)

    def adapt(self, infos: list[SideInfo], share_no_draws: bool = False) -> bool:
        """Whether the job had to change for these sides. Runners that are open still have the old one."""
        job = self.job
        if job.backward and (what := next(filter(None, (info.forward_only for info in infos)), None)):
            if job.training:
                raise DivergenceError(
                    f"A side is {what}, which has no backward pass to train by. Drop --steps."
                )
            self.job = replace(self.job, backward=False)
            self.notes.append(
                f"A side is {what}, which has no backward pass, so only the forward pass was run."
            )
        share_no_draws |= any(info.is_compiled for info in infos)
        if job.train and job.share_draws and not job.no_dropout and share_no_draws:
            self.job = replace(self.job, no_dropout=True)
            self.notes.append("These sides cannot share their random draws, so dropout was set to zero.")
        return self.job != job

    def drop_gradients(self) -> None:
        """Runners that are opened from now on run as inference does."""
        self.job = replace(self.job, backward=False, training=None)

    def open_sides(self, *specs: SideSpec, stores_weight_hashes: bool = False) -> list[LiveSide]:
        """For `compare`, which hands a side with `batch=N` its rows itself."""
        if any(spec.get("batch") for spec in specs):
            self.adapt([SideInfo("", forward_only="split into rows")], share_no_draws=True)
        runners = self.open_together(*(spec.without("batch") for spec in specs))
        kind = GeneratingSide if self.job.generate else LiveSide
        sides = [kind(runner, self.job, self._store, stores_weight_hashes) for runner in runners]
        for side, spec in zip(sides, specs):
            if size := spec.get("batch"):
                settings = {**side.info.settings, "batch": size}
                side.info = replace(side.info, spec=f"{side.info.spec}+batch={size}", settings=settings)
        return sides

    def release(self, runner: Runner) -> None:
        runner.child.close() if isinstance(runner, RemoteRunner) else runner.reset()

    def _remote(self, side: SideSpec) -> Runner:
        if not isinstance(self.model, Source):
            raise DivergenceError(
                f"The side {side} needs a process of its own, which cannot reach a live model. "
                "Pass a saved file or a code reference such as 'models.py:build'."
            )
        variables = backend_choice.process_variables(side)
        if isa := side.get("isa"):
            variables.update(ATEN_CPU_CAPABILITY=isa, ONEDNN_MAX_CPU_ISA=ONEDNN_ISA[isa])
        if seed := side.get("hashseed"):
            variables["PYTHONHASHSEED"] = seed
        python = os.path.expanduser(side.get("python") or sys.executable)
        # What the model prints goes to stderr, because stdout may carry a report.
        child = Child("divergence.sides.worker", self._store, python, variables, stdout=2)
        self.callback(child.close)
        runner = RemoteRunner(child, lambda ending: _lost(side, ending))
        runner.call("open", self.model, self._need_batch, side, self.job)
        return runner

    def _loaded_here(self, side: SideSpec) -> subjects.Loaded:
        if self._loaded is None:
            self._loaded = self.enter_context(subjects.loaded(self.model, self._need_batch, side))
        return self._loaded

    def _needs_process(self, side: SideSpec) -> bool:
        # Keras takes its back end for good as it is imported, so this process is left to the user's own.
        names_backend = self.can_start_processes and side.get("backend") in KERAS_BACKENDS
        return side.needs_process or names_backend or self._loaded_here(side).needs_process(side)


def devices() -> list[SideInfo]:
    """Each device of this machine, on its default settings."""
    subjects.require_torch()
    from divergence.sides.torch import environment

    return [environment.describe(SideSpec(name)) for name in environment.present()]


def described(side: SideSpec) -> SideInfo:
    """A torch side with no model. It is refused if its device is not there."""
    subjects.require_torch()
    from divergence.sides.torch import environment, settings

    host.refuse_other_settings(side, settings.NAMES, "a torch device")
    environment.require(side)
    with settings.applied(side):
        return environment.describe(side, side.get("dtype") or "float32")


def catalogue() -> list[CatalogueEntry]:
    from divergence.sides.torch import catalogue

    return catalogue.entries()
