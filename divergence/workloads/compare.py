"""`compare --devices`: both sides on this machine."""

from __future__ import annotations

from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.verdict import Summary
from divergence.numerics.formats import coarsest
from divergence.sides.opening import Runners
from divergence.spec import SideSpec
from divergence.trace.result import Finding, Result
from divergence.trace.schema import Key
from divergence.workloads import generate, windowed
from divergence.workloads.context import Context
from divergence.workloads.steps import compare_steps

_OVERFLOWED = "its values lie outside float16's range, so the cast made inf of them"


def compare(context: Context, runners: Runners, specs: tuple[SideSpec, SideSpec]) -> Result:
    context.progress("Loading the model")
    sides = runners.open_sides(*specs)
    first, job = sides[0].runner, runners.job
    dtypes = [side.info.dtype for side in sides]
    lead = int(coarsest(dtypes) != dtypes[0])  # the coarser side's values are exact on the finer one
    if job.training:
        noisiest = int(
            sides[1].info.noise_dtype
            == coarsest(s.info.noise_dtype for s in sides)
            != sides[0].info.noise_dtype
        )
        sides[noisiest].companion = runners.open(specs[noisiest], like=first)
    summary = Summary(
        context.header("compare", runners, first, [side.info for side in sides]),
        context.allow,
        context.tolerance,
    )
    ledger = Ledger()
    for number, side in enumerate(sides):
        ledger.add(
            Finding(
                layer, 0, "setup", "overflow", side=number, confirmed=True, tensor=path, detail=_OVERFLOWED
            )
            for layer, path in side.runner.overflowed()
        )
    summary.enter(ledger)
    if job.generate:
        with context.writer.keeping(Key()):
            prompt = first.batch(0)
        generate.compare(context, summary, sides, prompt, lead)
        return context.publish(summary.finish())
    context.require_space(first, first.batch(0), 1 if context.writer.is_light else 2)
    if (small := windowed.smaller_side([side.info for side in sides])) is not None:
        windowed.compare_rows(context, summary, sides, small)
    else:
        steps = ((step, 0) for step in range(job.steps))
        light = context.writer.is_light and not context.tolerance  # a tolerance is checked on the values
        compare_steps(context, summary, sides, steps, lead, light=light)
    if summary.differs_only_in_inference:
        runners.drop_gradients()
        compare_steps(context, summary, runners.open_sides(*specs), [(0, 1)], lead)
    return context.publish(summary.finish())
