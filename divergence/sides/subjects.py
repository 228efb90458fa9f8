"""Loads what the user named with the framework that it is for. No other framework is imported."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from divergence.errors import DivergenceError
from divergence.sides import plugins
from divergence.sides.base import Runner
from divergence.sides.keras import backend_choice
from divergence.sides.loading import code
from divergence.sides.loading.formats import framework_of_file, needs_extra
from divergence.sides.loading.frameworks import Framework, framework_of
from divergence.spec import Job, SideSpec, Source
from divergence.trace.schema import Store


@dataclass(frozen=True)
class Live:
    """A model that the caller holds in memory."""

    model: Any
    batch: Any = None
    method: str | None = None


class Loaded(Protocol):
    """A model in this process. All its runners share it."""

    def needs_process(self, side: SideSpec) -> bool:
        """Whether one of the side's settings can no longer be made in this process."""

    def runner(self, side: SideSpec, job: Job, store: Store) -> Runner: ...


@contextmanager
def loaded(model: Source | Live, need_batch: bool, side: SideSpec) -> Iterator[Loaded]:
    """Without `need_batch`, a trace supplies the batch. `side` is the first that will run the model."""
    source = model if isinstance(model, Source) else None
    with ExitStack() as stack:
        stack.enter_context(backend_choice.variables_set())  # the user's own code may be what imports Keras
        framework = _framework_before_loading(model)
        if framework == "torch" or (framework is None and backend_choice.is_installed("torch")):
            require_torch()
            from divergence.sides.torch import loaded_model

            stack.enter_context(loaded_model.callers_flags_kept())
        built = code.build_named(source) if source else _as_built(model)
        framework = (built and framework_of(built.model)) or framework
        if model.method and framework != "torch":
            raise DivergenceError("--method is for PyTorch modules. Drop it.")
        if framework == "keras":
            from divergence.sides.keras import loading

            yield loading.load(source, built, need_batch, side)
        elif source and framework == "onnx":
            try:
                from divergence.sides.onnx.program import OnnxProgram
            except ImportError as error:
                raise needs_extra(source.model, "onnx", error) from None
            yield OnnxProgram(source, need_batch)
        elif built and framework == "pytensor":
            from divergence.sides.pytensor import program

            yield program.load(source, built)
        else:
            yield loaded_model.load(source, built, model.method, need_batch)


def _framework_before_loading(model: Source | Live) -> Framework | None:
    """None for a code reference, which must run first."""
    if isinstance(model, Live):
        return framework_of(model.model) or "torch"
    if code.CodeReference.parse(model.model):
        return None
    return framework_of_file(Path(model.model).expanduser())


def _as_built(live: Any) -> code.Built:
    return code.Built(live.model, live.batch, type(live.model).__name__)


def require_torch() -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise DivergenceError(
            f"This command runs the model, and {sys.executable} cannot import torch ({error}). "
            "Install torch 2.9 or newer; only diff and report work without it."
        ) from None
    plugins.load()
