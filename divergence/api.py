"""The Python interface. It leaves the caller's model, gradients, generators and flags as they were."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from divergence import commands
from divergence.errors import DivergenceError
from divergence.sides.subjects import Live
from divergence.spec import Job, SideSpec, Source, Tolerance, Training, Watchlist, parse_pair
from divergence.trace.reader import Trace
from divergence.trace.result import Result

if TYPE_CHECKING:
    from torch import nn

PathLike = str | os.PathLike[str]


def _request(
    output: PathLike | None,
    allow: Sequence[str] = (),
    tolerance: Tolerance | None = None,
    pairs: Mapping[str, str] | None = None,
) -> commands.Request:
    causes = (allow,) if isinstance(allow, str) else tuple(allow)
    words = tuple(f"{first}={second}" for first, second in (pairs or {}).items())
    return commands.Request(
        None if output is None else Path(output), allow=causes, tolerance=tolerance, pairs=words
    )


def _model(model: nn.Module | PathLike | Source, batch: Any, method: str | None) -> Source | Live:
    if not isinstance(model, str | os.PathLike | Source):
        return Live(model, batch, method)
    if batch is not None and (isinstance(model, Source) or not isinstance(batch, str | os.PathLike)):
        raise DivergenceError(
            "A model that is given by name takes its batch by name too: a file or a code reference."
        )
    source = (
        model
        if isinstance(model, Source)
        else Source(os.fspath(model), input=os.fspath(batch) if batch else None)
    )
    return replace(source, method=method or source.method)


def _knowing(request: commands.Request, job: Job, *models: Source | Live) -> commands.Request:
    """With the words that the command line would have, so that their secrets and folders are not stored."""
    words = [file for model in models for file in commands.files_of(model, job) if file]
    words += [f"--arg={word}" for model in models if isinstance(model, Source) for word in model.arguments]
    return replace(request, words=tuple(words))


def _job(
    train: bool,
    backward: bool,
    steps: int | Training | None,
    generate: int | None,
    layers: Sequence[str] = (),
    depth: int | None = None,
) -> Job:
    training = Training(steps) if isinstance(steps, int) else steps
    patterns = (layers,) if isinstance(layers, str) else tuple(layers)
    return Job(train, backward and generate is None, training, patterns, depth, generate=generate)


def compare(
    model: nn.Module | PathLike | Source,
    batch: Any = None,
    *,
    other: nn.Module | PathLike | Source | None = None,
    pairs: Mapping[str, str] | None = None,
    devices: str | Sequence[str] | None = None,
    against: PathLike | None = None,
    device: str = "cpu",
    method: str | None = None,
    train: bool = False,
    backward: bool = True,
    steps: int | Training | None = None,
    generate: int | None = None,
    layers: Sequence[str] = (),
    depth: int | None = None,
    allow: Sequence[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
    max_ulp: int | None = None,
    exact: bool = False,
    output: PathLike | None = None,
    light: bool = False,
) -> Result:
    """Compare two `devices` ("cpu,cuda" by default), an `other` model, or `device` against a trace."""
    request = _request(output, allow, Tolerance.of(rtol, atol, max_ulp, exact), pairs)
    request = replace(request, light=light or output is None)
    job = _job(train, backward, steps, generate, layers, depth)
    models = [_model(model, batch, method), *([] if other is None else [_model(other, None, None)])]
    request = _knowing(request, job, *models)
    if against is not None:
        if devices is not None or other is not None:
            raise DivergenceError(
                "The trace is one side, so give `device`, not `devices` or `other`, with `against`."
            )
        return commands.compare_against(request, models[0], job, SideSpec.parse(str(device)), Path(against))
    text = devices or ("cpu,cuda" if other is None else "cpu,cpu")
    sides = parse_pair(text if isinstance(text, str) else ",".join(map(str, text)))
    if other is not None:
        return commands.compare_models(request, (models[0], models[1]), job, sides)
    return commands.compare_sides(request, models[0], job, sides)


def repeat(
    model: nn.Module | PathLike | Source,
    batch: Any = None,
    *,
    device: str = "cpu",
    runs: int = 6,
    method: str | None = None,
    train: bool = False,
    backward: bool = True,
    steps: int | Training | None = None,
    generate: int | None = None,
    allow: Sequence[str] = (),
    output: PathLike | None = None,
) -> Result:
    """Run one side several times and name what changes."""
    job, subject = _job(train, backward, steps, generate), _model(model, batch, method)
    request = _knowing(_request(output, allow), job, subject)
    return commands.repeat_side(request, subject, job, SideSpec.parse(str(device)), runs)


def diff(
    a: PathLike,
    b: PathLike,
    *,
    allow: Sequence[str] = (),
    pairs: Mapping[str, str] | None = None,
    output: PathLike | None = None,
) -> Result:
    """Compare two traces. It needs neither the model nor torch."""
    return commands.diff_traces(_request(output, allow, pairs=pairs), Path(a), Path(b))


@dataclass
class Recorded:
    """Filled in when the `record` block ends. The findings are the layers that are wrong against float64."""

    result: Result | None = None


@contextmanager
def record(
    output: PathLike,
    model: nn.Module | None = None,
    *,
    step: int = 0,
    steps: int | None = None,
    full_step: int | None = None,
    light: bool = False,
    layers: Sequence[str] = (),
    depth: int | None = None,
) -> Iterator[Recorded]:
    """Record what the block does with `model`; by default, with every model."""
    recorded = Recorded()
    wanted = Watchlist(None, step, steps, full_step, tuple(layers), depth)
    with commands.record_block(_request(output), model, wanted, light) as collector:
        yield recorded
    recorded.result = collector.result
    if collector.obstacle:
        raise DivergenceError(f"Nothing was recorded of {collector.obstacle}.")
    if recorded.result is None:
        raise DivergenceError(
            f"Nothing was recorded: the block never called a model in step {step} or later. "
            "Call model(batch) in it, outside any compiled function."
        )


def open_trace(path: PathLike) -> Trace:
    """Open a trace or result, to read its tensors as NumPy arrays."""
    return Trace(Path(path))
