"""`compare MODEL OTHER`: side 1 runs another model, with its own weights, on side 0's batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from divergence.diagnosis.checks.two_models.check import TwoModels, differ_in_form
from divergence.diagnosis.verdict import Summary
from divergence.errors import DivergenceError
from divergence.numerics.formats import coarsest
from divergence.sides.base import Pass, Side
from divergence.sides.live import LiveSide
from divergence.sides.opening import Runners
from divergence.sides.stored import StoredSide
from divergence.spec import SideSpec
from divergence.trace.result import Result
from divergence.trace.schema import Key, Recording
from divergence.workloads import second_pass
from divergence.workloads.context import Context


def compare(context: Context, models: tuple[Runners, Runners], specs: tuple[SideSpec, SideSpec]) -> Result:
    if models[0].job.training or models[0].job.layers or models[0].job.generate:
        raise DivergenceError(
            "Two models are compared whole, in one pass. Drop --steps, --layers and --generate."
        )
    context.progress("Loading the models")
    runners = [each.open(spec) for each, spec in zip(models, specs)]
    infos = [runner.info() for runner in runners]
    for number, each in enumerate(models):
        if each.adapt(infos, share_no_draws=True):
            each.release(runners[number])
            runners[number] = each.open(specs[number])
    sides = [
        LiveSide(runner, each.job, context.writer, stores_weight_hashes=True)
        for runner, each in zip(runners, models)
    ]
    header, (name, _, notes) = context.header("compare", models[0], runners[0], infos), runners[1].about()
    header.model, header.notes = f"{header.model} and {name}", list(dict.fromkeys([*header.notes, *notes]))
    header.sides = [replace(info, model=runner.about()[0]) for info, runner in zip(infos, runners)]
    summary = Summary(header, context.allow, context.tolerance)
    context.require_space(runners[0], runners[0].batch(0), 2)
    compare_passes(context, summary, sides)
    if summary.differs_only_in_inference:
        for each in models:
            each.drop_gradients()
        sides = [
            LiveSide(each.open(spec), each.job, context.writer, stores_weight_hashes=True)
            for each, spec in zip(models, specs)
        ]
        compare_passes(context, summary, sides, part=1)
    return context.publish(summary.finish())


def are_meant(context: Context, stored: StoredSide, name: str, recording: Recording) -> bool:
    """Whether a trace and another pass are of two models. One model that has changed keeps its name."""
    header = stored.trace.header
    if header.training or header.layers or header.generate or min(stored.calls) != (0, 0):
        return False
    return bool(context.pairs) or (header.model != name and differ_in_form(stored.recording(0), recording))


def compare_passes(context: Context, summary: Summary, sides: Sequence[Side], part: int = 0) -> None:
    """Also for traces, of either model or both."""
    writer = context.writer
    with writer.keeping(Key()):
        context.progress(f"Side 0, {sides[0].info.spec}")
        first = sides[0].run(0, None)
    with writer.keeping(Key(1)):
        context.progress(f"Side 1, {sides[1].info.spec}")
        second = second_pass.run(sides[1], first, writer)
    _require_float_first(first.recording, second.recording)
    if first.runner and (source := second_pass.upstream_in_common(first.recording, second.recording)):
        with writer.keeping(Key()):
            first = sides[0].run(0, source)
    context.progress("Running the rounding control")
    noisiest = coarsest([first.noise_dtype, second.noise_dtype])
    sides[0].add_control(0, first.as_noisy_as(noisiest), everywhere=True)
    if noisiest != first.noise_dtype and not first.runner:
        sides[1].add_control(0, second, everywhere=True)  # a trace's control is of its own arithmetic
    passes: list[Pass] = [first, second]
    for number, done in enumerate(passes):
        with writer.keeping(Key(number, part=part)):
            sides[number].add_real_results(done, f"side {number}")
    context.keep_evidence(TwoModels(summary, passes, writer, context.progress).judge(context.pairs), Key())
    for number, done in enumerate(passes if any(done.runner for done in passes) else ()):
        writer.add(Key(number, part=part), done.recording)
    writer.clear_scratch()


def _require_float_first(first: Recording, second: Recording) -> None:
    mine, theirs = (any(call.quantisation for call in side.calls) for side in (first, second))
    if mine and not theirs:
        raise DivergenceError(
            "The first model is the one to match, and here only it is quantised. Swap the two."
        )
