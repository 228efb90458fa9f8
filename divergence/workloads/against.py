"""`compare --against`: a trace from elsewhere is side 0, and this machine is side 1."""

from __future__ import annotations

from divergence.diagnosis import setup
from divergence.diagnosis import step as steps
from divergence.diagnosis.guided import Party
from divergence.diagnosis.pair import Pair
from divergence.diagnosis.verdict import Summary
from divergence.errors import DivergenceError
from divergence.sides.opening import Session, Sides
from divergence.spec import Job, SideSpec, Training
from divergence.trace.reader import Trace
from divergence.trace.result import Result
from divergence.trace.schema import Key, Recording, Unchecked
from divergence.workloads.context import Context, keep_evidence
from divergence.workloads.diff import Differ, aligned, load, recorded
from divergence.workloads.record import recorded_steps

_PREPROCESSING = Unchecked(
    "preprocessing",
    "the batch came from the trace; pass --input, or record each script with `divergence run`",
)


def job_of(trace: Trace, local: Training | None) -> Job:
    """How the trace was run. Paths and code in a trace are never followed; `local` supplies those."""
    header, training = trace.header, None
    recorded(trace)
    if header.training and header.command == "record":
        try:
            stored, local = Training(**header.training), local or Training(1)
            training = Training(
                min(int(stored.steps), len(trace.keys)),
                str(stored.optimizer),
                float(stored.lr),
                local.loss if ":" in stored.loss else stored.loss,
                local.targets,
                local.batches,
                stored.clip and float(stored.clip),
            )
        except (TypeError, ValueError):
            raise DivergenceError(
                f"{trace.path} is corrupt: its training options are unreadable. Record it again."
            ) from None
        if ":" in stored.loss and ":" not in local.loss:
            raise DivergenceError(
                "The trace was trained with a loss of your own. Name it here too, with --loss."
            )
    return Job(header.train, header.backward, training, header.layers, header.depth)


def against(context: Context, sides: Sides, side: SideSpec, trace: Trace, own_batch: bool) -> Result:
    context.progress("Loading the model")
    session, keys = sides.open(side), recorded(trace)
    parties = [Party(trace.header.sides[0], None), Party(session.info(), session)]
    header = context.header("compare", sides.job, session, [party.info for party in parties])
    header.batch = f"the trace's ({trace.header.batch})"
    summary = Summary(header, context.allow, context.tolerance)
    full = [step for step, key in keys.items() if any(e.tensor.ref for e in trace.recording(key).outputs())]
    step = min(keys)
    theirs = load(context, trace, keys[step])
    stored_batch = all(entry.tensor.ref for entry in theirs.role("batch"))
    if not stored_batch and not own_batch:
        raise DivergenceError(
            f"{trace.path} is a light trace without its batch. Pass the same batch with --input."
        )
    if not own_batch:
        summary.skip(_PREPROCESSING)
    if trace.header.command == "run" and len(keys) > 1:
        summary.skip(
            Unchecked(
                f"the script's steps after step {step}", "only `divergence run` follows a script's loop"
            )
        )
    session.set_modes({call.layer: call.training for call in theirs.calls})
    if trace.header.command == "run" and theirs.backward:
        session.train_only([(entry.layer, entry.path) for entry in theirs.role("param_grad")])
        if step not in full:
            summary.skip(Unchecked("the backward pass", "a light trace lacks the loss's gradient", True))
    context.require_space(session, theirs if stored_batch else session.given(0), 2)
    if sides.job.training or step not in full:
        _by_checks(context, summary, session, trace, sides.job, (full or [0])[0] if sides.job.training else 0)
    else:
        _guided(context, summary, parties, theirs, step)
    if own_batch and stored_batch:
        pair = Pair(theirs, theirs, context.writer, step)
        summary.result.findings += setup.inputs(pair, (theirs, session.given(0)))
    return context.publish(summary.finish())


def _guided(context: Context, summary: Summary, parties: list[Party], theirs: Recording, step: int) -> None:
    writer, session = context.writer, parties[1].session
    assert session is not None
    context.progress(f"Running {parties[1].info.spec}")
    with writer.keeping(Key(1, step=step)):
        ours = session.record(step, theirs)
        if (renamed := aligned(summary, theirs, ours)) is not theirs and renamed.role("draw"):
            ours = session.record(step, renamed)  # its draws are found only under our names
    ours.entries += session.fingerprints()
    steps.watching(summary, 1, parties[1])
    free = Pair(renamed, ours, writer, step, context.tolerance)
    guided = steps.judge_step(context, summary, free, parties, 0)
    steps.add_evidence(context, guided.judgement.findings, free, parties, 0)
    keep_evidence(writer, summary.add(free, guided.judgement), Key(step=step))
    context.progress("Writing the result")
    writer.add(Key(0, step=step), renamed)
    writer.add(Key(1, step=step), ours)
    if guided.recording:
        writer.add(Key(1, step=step, guided=True), guided.recording)


def _by_checks(
    context: Context, summary: Summary, session: Session, trace: Trace, job: Job, full_step: int
) -> None:
    """A trace without its tensors cannot guide. Record this side the same way, and compare as `diff` does."""
    keys = recorded(trace)
    offset = min(keys)
    differ = Differ(context, summary, scripts=False)

    def theirs(step: int) -> Recording:
        if step + offset not in keys:
            raise DivergenceError(f"{trace.path} lacks step {step}. Record it again.")
        return load(context, trace, keys[step + offset])

    def source(step: int) -> Recording:
        recording = theirs(step)
        usable = all(entry.tensor.ref for entry in recording.role("batch", "target"))
        return recording if usable else session.given(step)

    info = summary.result.header.sides[1]
    for step, ours in recorded_steps(context, session, info, job, 1, full_step, False, source):
        differ.step(step, theirs(step), ours)
    differ.conclude(trace)
