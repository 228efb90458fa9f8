"""`compare MODEL OTHER`: side 1 runs another model, with its own weights, on side 0's batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from divergence.diagnosis.self_check import note_watching
from divergence.diagnosis.two_models.judge import TwoModels, differ_in_form
from divergence.diagnosis.two_models.line_up import paired_outputs
from divergence.diagnosis.verdict import Summary
from divergence.errors import DivergenceError
from divergence.sides.base import Pass, Side
from divergence.sides.live import LiveSide
from divergence.sides.opening import Runners
from divergence.sides.stored import StoredSide
from divergence.spec import SideSpec
from divergence.trace.result import Result
from divergence.trace.schema import Key, Recording
from divergence.workloads.context import Context


def compare(context: Context, models: tuple[Runners, Runners], specs: tuple[SideSpec, SideSpec]) -> Result:
    if models[0].job.training or models[0].job.layers:
        raise DivergenceError("Two models are compared whole, in one pass. Drop --steps and --layers.")
    context.progress("Loading the models")
    runners = [each.open(spec) for each, spec in zip(models, specs)]
    infos = [runner.info() for runner in runners]
    for number, each in enumerate(models):
        if each.adapt(infos, share_no_draws=True):
            each.release(runners[number])
            runners[number] = each.open(specs[number])
    sides = [
        LiveSide(runner, each.job, context.writer, travels=True) for runner, each in zip(runners, models)
    ]
    header, (name, _, notes) = context.header("compare", models[0], runners[0], infos), runners[1].about()
    header.model, header.notes = f"{header.model} and {name}", list(dict.fromkeys([*header.notes, *notes]))
    summary = Summary(header, context.allow, context.tolerance)
    context.require_space(runners[0], runners[0].batch(0), 2)
    compare_passes(context, summary, sides)
    return context.publish(summary.finish())


def are_meant(context: Context, stored: StoredSide, name: str, recording: Recording) -> bool:
    """Whether a trace and another pass are of two models. One model that has changed keeps its name."""
    header = stored.trace.header
    if header.training or header.layers:
        return False
    return bool(context.pairs) or (header.model != name and differ_in_form(stored.recording(0), recording))


def compare_passes(context: Context, summary: Summary, sides: Sequence[Side]) -> None:
    """Also for traces, of either model or both."""
    writer = context.writer
    with writer.keeping(Key()):
        context.progress(f"Side 0, {sides[0].info.spec}")
        first = sides[0].run(0, None)
    context.progress("Running the rounding control")
    sides[0].add_control(0, first, everywhere=True)
    with writer.keeping(Key(1)):
        context.progress(f"Side 1, {sides[1].info.spec}")
        first.recording = _for_any_model(first.recording, first.info.backend is not None)
        second = sides[1].run(0, _batch_of(first.recording))
        if second.runner and (source := _with_upstream_renamed(first.recording, second.recording)):
            second = sides[1].run(0, source)
    passes: list[Pass] = [first, second]
    for number, done in enumerate(passes):
        if done.runner:
            note_watching(done, f"side {number}")
    context.keep_evidence(TwoModels(summary, passes, writer, context.progress).judge(context.pairs), Key())
    for number, done in enumerate(passes if any(done.runner for done in passes) else ()):
        writer.add(Key(number), done.recording)
    writer.clear_scratch()


def _for_any_model(recording: Recording, is_positional: bool) -> Recording:
    """A framework that keeps no structure for its batch has one argument for each input."""
    if recording.structure is not None or not is_positional:
        return recording
    arguments = {"tuple": [{"tensor": None} for _ in recording.role("batch")]}
    return replace(recording, structure={"tuple": [arguments, {"dict": {}}]})


def _batch_of(recording: Recording) -> Recording:
    return Recording(entries=recording.role("batch"), structure=recording.structure)


def _with_upstream_renamed(first: Recording, second: Recording) -> Recording | None:
    """A source that gives the second model's outputs the first's gradients, if their names do not."""
    names = {a.path: b.path for a, b in paired_outputs(first, second)}
    upstream = [
        replace(entry, path=names[entry.path]) for entry in first.role("upstream") if entry.path in names
    ]
    if {entry.path for entry in second.role("upstream")} == {e.path for e in first.role("upstream")}:
        return None
    return Recording(entries=[*first.role("batch"), *upstream], structure=first.structure)
