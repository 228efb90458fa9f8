"""`record`: one side, with its own float64 check, in a trace that can travel."""

from __future__ import annotations

from dataclasses import replace

from divergence.diagnosis.checks.float64 import Float64Check
from divergence.diagnosis.single_trace import TraceSummary
from divergence.errors import DivergenceError
from divergence.numerics.formats import storage_of
from divergence.sides.base import Prompting
from divergence.sides.generating import GeneratingSide
from divergence.sides.live import LiveSide
from divergence.sides.opening import Runners
from divergence.spec import SideSpec
from divergence.terms import Role
from divergence.trace.result import Result
from divergence.trace.schema import Header, Key, Recording
from divergence.trace.writer import Writer
from divergence.workloads.context import Context
from divergence.workloads.generate import usual_steps

LIGHT_BATCH_BYTES = 3_000_000  # a light trace keeps a batch up to this size, so that --against can run it


def store_step(writer: Writer, key: Key, recording: Recording, full: bool, keep_batch: bool) -> None:
    batch = sum(
        e.tensor.size * storage_of(e.tensor.dtype).itemsize for e in recording.role("batch", "target")
    )
    whole: tuple[Role, ...] = ("batch", "target") if keep_batch and batch <= LIGHT_BATCH_BYTES else ()
    writer.add(key, recording, "full" if full else "sketch", whole)


def record(
    context: Context, runners: Runners, spec: SideSpec, light: bool = False, full_step: int = 0
) -> Result:
    """Gives the layers that are wrong against float64 as the findings of a one-sided result."""
    job, writer = runners.job, context.writer
    count = job.generate or job.steps
    if not 0 <= full_step < count:
        raise DivergenceError(f"--full-step {full_step} is not among the steps. Give 0 to {count - 1}.")
    context.progress("Loading the model")
    (runner,) = runners.open_together(spec)
    job = runners.job
    side = (GeneratingSide if job.generate else LiveSide)(runner, job, writer, stores_weight_hashes=True)
    side.companion = runners.open(spec, like=runner) if job.training else None
    summary = TraceSummary(context.header("record", runners, runner, [side.info]))
    if isinstance(side, GeneratingSide):
        steps = checked = _generate(context, side, summary.result.header, full_step)
    else:
        context.require_space(runner, runner.batch(0), 1)
        steps, checked = list(range(count)), [full_step]
    for step in steps:
        context.progress(f"Running {side.info.spec}" + (f", step {step}" if count > 1 else ""))
        key, full = Key(step=step), step in checked and not light
        with writer.keeping(key if full else None):
            done = side.run(step, None)
            if step == 0:
                side.add_real_results(done, side.info.spec)
        if step in checked:
            context.progress("Checking each layer against float64")
            Float64Check(done, writer).run(skip_root=bool(job.layers))
            side.add_control(step, done, everywhere=True)
        side.end_step(step, done)
        store_step(writer, key, done.recording, full, step == 0)
        summary.add(step, done.recording, writer)
        writer.clear_scratch()
    return summary.finish(writer.publish(summary.result.header))


def _generate(context: Context, side: GeneratingSide, header: Header, full_step: int) -> list[int]:
    """Puts the tokens in the header, and gives the steps whose layers are to be recorded."""
    context.progress(f"Generating on {side.info.spec}")
    prompt, asked = side.runner.batch(0), Prompting(None, (*usual_steps(header.generate or 1), full_step))
    header.generations = [generation := side.generate(prompt, asked)]
    steps = sorted({*usual_steps(generation.steps), min(full_step, generation.steps - 1)})
    side.keep(prompt, replace(asked, forced=generation.tokens), steps)
    return steps
