"""`record`: one side, with its own float64 check, in a trace that can travel."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from divergence.diagnosis import single_trace as lone
from divergence.diagnosis.self_check import SelfCheck
from divergence.errors import DivergenceError
from divergence.numerics.formats import storage_of
from divergence.sides.opening import Session, Sides
from divergence.spec import Job, SideSpec
from divergence.trace.result import Result
from divergence.trace.schema import Key, Recording, SideInfo
from divergence.trace.writer import Writer
from divergence.workloads.context import Context

LIGHT_BATCH_BYTES = 3_000_000  # a light trace keeps a batch up to this size, so that --against can run it


def store_step(writer: Writer, key: Key, recording: Recording, full: bool, first: bool) -> None:
    batch = sum(
        e.tensor.size * storage_of(e.tensor.dtype).itemsize for e in recording.role("batch", "target")
    )
    whole = ("batch", "target") if first and batch <= LIGHT_BATCH_BYTES else ()
    writer.add(key, recording, "full" if full else "sketch", whole)


def recorded_steps(
    context: Context,
    session: Session,
    info: SideInfo,
    job: Job,
    side: int,
    full_step: int,
    light: bool,
    source: Callable[[int], Recording],
) -> Iterator[tuple[int, Recording]]:
    """Run, check and store each step. A recording's tensors can be read until the next one is asked for."""
    writer = context.writer
    for step in range(job.steps):
        context.progress(f"Running {info.spec}" + (f", step {step}" if job.training else ""))
        key, full = Key(side, step=step), step == full_step and not light
        with writer.keeping(key if full else None):
            recording = session.record(step, source(step))
        recording.entries += session.fingerprints()
        if step == 0 and not (changed := session.unwatched()).identical:
            recording.notes.append(
                f"Watching changes the results on {info.spec}, by up to {changed.rel:.1e}."
            )
        if step == full_step:
            context.progress("Checking each layer against float64")
            SelfCheck(session, info, recording, writer).run(skip_root=bool(job.layers))
        if job.training:
            recording.optimizer, updates = session.update()
            recording.entries += updates
        store_step(writer, key, recording, full, step == 0)
        yield step, recording
        writer.clear_scratch()


def record(context: Context, sides: Sides, side: SideSpec, light: bool = False, full_step: int = 0) -> Result:
    """Gives the layers that are wrong against float64 as the findings of a one-sided result."""
    if not 0 <= full_step < sides.job.steps:
        raise DivergenceError(
            f"--full-step {full_step} is not among the steps. Give 0 to {sides.job.steps - 1}."
        )
    context.progress("Loading the model")
    session = sides.open(side)
    info = session.info()
    header = context.header("record", sides.job, session, [info])
    context.require_space(session, session.given(0), 1)
    report = lone.Report(header)
    for step, recording in recorded_steps(
        context, session, info, sides.job, 0, full_step, light, session.given
    ):
        report.add(step, recording, context.writer)
    return report.finish(context.writer.publish(header))
