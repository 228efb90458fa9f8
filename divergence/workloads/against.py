"""`compare --against`: a trace from elsewhere is side 0, and this machine is side 1."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from divergence.diagnosis import table
from divergence.diagnosis.checks import configuration, inputs
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.diagnosis.verdict import Summary
from divergence.errors import DivergenceError
from divergence.sides.generating import prompt_of
from divergence.sides.live import LiveSide
from divergence.sides.opening import Runners
from divergence.sides.stored import StoredSide
from divergence.spec import Job, SideSpec, Training
from divergence.trace.result import Effect, Result
from divergence.trace.schema import Key, Recording
from divergence.workloads import generate, two_models, windowed
from divergence.workloads.context import Context
from divergence.workloads.diff import suggest_next
from divergence.workloads.steps import compare_steps


def _refuse_other_options(
    asked: Job | Training, default: Job | Training, traced: Job | Training | None
) -> None:
    """What was asked for beyond the defaults must be what the trace did, or it would be dropped."""
    for name, value in vars(asked).items():
        if traced is None or (name != "training" and value not in (vars(default)[name], vars(traced)[name])):
            raise DivergenceError(
                f"The model is run as it was for the trace, which differs in `{name}`. "
                "Drop that option, or record the trace with it."
            )


def job_of(stored: StoredSide, asked: Job) -> Job:
    """How the trace was run. Paths and code in a trace are never followed; `asked` supplies those."""
    header, training = stored.trace.header, None
    if header.training and header.command == "record":
        try:
            theirs, local = Training(**header.training), asked.training or Training(1)
            steps, loss = (
                min(int(theirs.steps), len(stored.steps)),
                local.loss if ":" in theirs.loss else theirs.loss,
            )
            training = replace(
                local, steps=steps, optimizer=str(theirs.optimizer), lr=float(theirs.lr), loss=loss
            )
            training = replace(training, clip=theirs.clip and float(theirs.clip))
        except (TypeError, ValueError):
            raise DivergenceError(
                f"{stored.trace.path} is corrupt: its training options are unreadable. Record it again."
            ) from None
        if ":" in theirs.loss and ":" not in local.loss:
            raise DivergenceError(
                "The trace was trained with a loss of your own. Name it here too, with --loss."
            )
    job = Job(header.train, header.backward, training, header.layers, header.depth)
    job = replace(job, no_dropout=header.no_dropout, generate=header.generate)
    _refuse_other_options(asked, Job(), job)
    if asked.training:
        _refuse_other_options(asked.training, Training(1), training)
    return job


def _outputs_on_own_batch(context: Context, live: LiveSide, theirs: Recording, step: int) -> list[Effect]:
    with suppress(DivergenceError):  # the finding says what is wrong with that batch
        return table.outputs(
            Pair(theirs, live.runner.record(step, live.batch(step))[1], context.writer, step)
        )
    return []


def _batch_of(stored: StoredSide, job: Job, own_batch: bool) -> Recording | None:
    source = stored.batch(min(stored.steps))
    if source is None and not own_batch:
        raise DivergenceError(
            f"{stored.trace.path} is a light trace without its batch. Pass the same batch with --input."
        )
    return prompt_of(source, stored.generation()) if source is not None and job.generate else source


def _list_what_a_script_lacks(summary: Summary, stored: StoredSide, first: Recording) -> None:
    if first.prefix:
        raise DivergenceError(
            f"The script called the parts of {first.model} one by one, so its trace cannot guide the whole. "
            "Record the script here too, and use `divergence diff`."
        )
    if len(stored.calls) > 1:
        summary.skip("the script's later calls", Gap.LATER_CALLS)
    if first.backward and not all(entry.tensor.ref for entry in first.outputs()):
        summary.skip("the backward pass", Gap.NO_LOSS_GRADIENT)


def against(
    context: Context, runners: Runners, spec: SideSpec, stored: StoredSide, own_batch: bool
) -> Result:
    context.progress("Loading the model")
    (live,) = runners.open_sides(spec, stores_weight_hashes=True)
    runner, job, trace, first = live.runner, runners.job, stored.trace, min(stored.steps)
    if trace.header.method != runners.model.method:
        raise DivergenceError(
            f"The trace was recorded with --method {trace.header.method or 'forward'}. Give the same here."
        )
    live.companion = runners.open(spec, like=runner) if job.training else None
    header = context.header("compare", runners, runner, [stored.info, live.info])
    header.batch = f"the trace's ({trace.header.batch})"
    summary = Summary(header, context.allow, context.tolerance)
    theirs, source = stored.recording(first), _batch_of(stored, job, own_batch)
    if not own_batch:
        summary.skip("preprocessing", Gap.PREPROCESSING)
    elif source is not None:
        ledger, pair = Ledger(), Pair(theirs, theirs, context.writer, first)
        versions_differ = bool(configuration.other_versions(header.sides))
        found = inputs.check(pair, (source, runner.batch(0)), versions_differ=versions_differ)
        ledger.add(found.findings)
        ledger.note(*found.notes)
        summary.enter(ledger)
    if is_script := trace.header.command == "run":
        _list_what_a_script_lacks(summary, stored, theirs)
    for each in filter(None, (runner, live.companion)):
        each.imitate(theirs, freeze=is_script and theirs.backward)
    if not job.generate:
        context.require_space(runner, source or runner.batch(0), 2)
    name = runner.about()[0]
    may_be_another = not (is_script or job.generate) and (context.pairs or name != trace.header.model)
    if job.generate:
        with context.writer.keeping(Key()):
            prompt = source or runner.batch(0)
        generate.compare(context, summary, [stored, live], prompt, lead=0)
    elif spec.get("batch"):
        windowed.compare_rows(context, summary, [stored, live], small=1)
    elif (
        may_be_another and source and two_models.are_meant(context, stored, name, runner.record(0, source)[1])
    ):
        summary.result.header.model = f"{trace.header.model} and {name}"
        two_models.compare_passes(context, summary, [stored, live])
    else:
        compare_steps(context, summary, [stored, live], ((first + step, 0) for step in range(job.steps)))
    result = summary.finish()
    if (
        source is not None
        and any(finding.cause == "inputs" for finding in result.findings)
        and not (job.training or job.generate)
    ):
        result.outputs = _outputs_on_own_batch(context, live, theirs, first)
        summary.note(
            "The outputs are those of this side's own batch. The layers were compared on the trace's."
        )
    suggest_next(summary, trace, has_model=True)
    return context.publish(result)
