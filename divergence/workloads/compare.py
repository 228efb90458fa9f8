"""`compare --devices`: both sides on this machine."""

from __future__ import annotations

from divergence.diagnosis import step as steps
from divergence.diagnosis import training as loops
from divergence.diagnosis.guided import Party
from divergence.diagnosis.pair import Pair
from divergence.diagnosis.verdict import Summary
from divergence.numerics.formats import coarsest
from divergence.sides.opening import Session, Sides
from divergence.spec import SideSpec
from divergence.trace.result import Curves, Finding, Result
from divergence.trace.schema import Entry, Key, Recording, Store
from divergence.workloads.context import Context, keep_evidence


def open_like(sides: Sides, first: Session, side: SideSpec, fresh: bool = False) -> Session:
    """Another session, with the first one's weights."""
    session = sides.open(side, fresh)
    if not sides.shares_weights(first, session):
        session.adopt(first.weights(cast=False))
    return session


def compare(context: Context, sides: Sides, specs: tuple[SideSpec, SideSpec]) -> Result:
    context.progress("Loading the model")
    first = sides.open(specs[0])
    sessions = [first, open_like(sides, first, specs[1])]
    parties = [Party(session.info(), session) for session in sessions]
    dtypes = [party.info.dtype for party in parties]
    lead = int(coarsest(dtypes) != dtypes[0])  # the coarser side's values are exact on the finer one
    summary = Summary(
        context.header("compare", sides.job, first, [p.info for p in parties]),
        context.allow,
        context.tolerance,
    )
    context.require_space(first, first.given(0), 2)
    for side, session in enumerate(sessions):
        summary.result.findings += [
            Finding(
                layer,
                0,
                "setup",
                "overflow",
                side=side,
                confirmed=True,
                tensor=path,
                detail="its values lie outside float16's range, so the cast made inf of them",
            )
            for layer, path in session.overflowed()
        ]
    if sides.job.training:
        _train(context, summary, parties, lead, open_like(sides, first, specs[0]), sides.job.steps)
    else:
        _step(context, summary, parties, lead, 0, training=False)
    return context.publish(summary.finish())


def _step(
    context: Context, summary: Summary, parties: list[Party], lead: int, step: int, training: bool
) -> list[Recording]:
    writer = context.writer
    sessions = [party.session for party in parties if party.session]
    recordings = [Recording(), Recording()]
    # A training step waits in the scratch file until it is known whether it matters.
    with writer.keeping(None if training else Key()):
        source = sessions[0].given(step)
    for side in (lead, 1 - lead):
        context.progress(f"Running {parties[side].info.spec}" + (f", step {step}" if training else ""))
        with writer.keeping(None if training else Key(side)):
            recordings[side] = sessions[side].record(step, source)
        if step == 0:
            steps.watching(summary, side, parties[side])
    free = Pair(recordings[0], recordings[1], writer, step, context.tolerance)
    weights = sessions[lead].weights() if step and free.first_difference else None
    guided = steps.judge_step(context, summary, free, parties, lead, weights)
    steps.add_evidence(context, guided.judgement.findings, free, parties, lead)
    if training:
        for recording, session in zip(recordings, sessions):
            recording.optimizer, updates = session.update()
            recording.entries += updates
        free = free.reindexed()
        guided.judgement.findings += loops.updates(free)
    context.progress("Measuring how the error builds up")
    result = summary.result
    before = bool(result.findings), result.first_bits is not None
    keep_evidence(writer, summary.add(free, guided.judgement), Key(lead, step=step))
    matters = not training or (bool(result.findings), result.first_bits is not None) != before
    for side, recording in enumerate(recordings):
        writer.add(Key(side, step=step), recording, "full" if matters else "checksum")
    if guided.recording and matters:
        writer.add(Key(1 - lead, step=step, guided=True), guided.recording)
    return recordings


def _train(
    context: Context, summary: Summary, parties: list[Party], lead: int, control: Session, count: int
) -> None:
    a, b = (party.session for party in parties)
    assert a is not None and b is not None
    curves = summary.result.curves = Curves()
    control.nudge()
    for step in range(count):
        losses = [recording.loss for recording in _step(context, summary, parties, lead, step, training=True)]
        losses.append(control.record(step, a.given(step), store=False).loss)
        control.update(check=False)
        weights = a.weights(trained=True)
        curves.steps.append(step)
        for side in (0, 1):
            curves.losses[side].append(losses[side])
        curves.loss_gap.append(loops.gap(losses[0], losses[1]))
        curves.control_loss_gap.append(loops.gap(losses[0], losses[2]))
        curves.weight_gap.append(_weight_gap(context.writer, weights, b.weights(trained=True)))
        curves.control_weight_gap.append(_weight_gap(context.writer, weights, control.weights(trained=True)))
        context.writer.clear_scratch()


def _weight_gap(store: Store, a: list[Entry], b: list[Entry]) -> float:
    return loops.weight_gap(Pair(Recording(entries=a), Recording(entries=b), store))
