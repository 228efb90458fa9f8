"""A torch model in this process, from which runners are made."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from divergence.sides.loading.code import Built
from divergence.sides.torch import loaders, settings
from divergence.sides.torch.runner import TorchRunner
from divergence.sides.torch.subject import Subject
from divergence.spec import Job, SideSpec, Source
from divergence.trace.schema import Store


@dataclass
class TorchModel:
    subject: Subject

    def needs_process(self, side: SideSpec) -> bool:
        return False

    def runner(self, side: SideSpec, job: Job, store: Store) -> TorchRunner:
        return TorchRunner(self.subject, side, job, store)


@contextmanager
def callers_flags_kept() -> Iterator[None]:
    """Flags that the model's code sets end with this block."""
    with settings.outside_inference_mode(), settings.applied(SideSpec()):
        yield


def load(source: Source | None, built: Built | None, method: str | None, need_batch: bool) -> TorchModel:
    """With no source, `built` is the caller's own model."""
    if source:
        return TorchModel(loaders.load(source, need_batch, built))
    assert built is not None
    return TorchModel(loaders.from_objects(built.model, built.batch, need_batch, method))
