"""One step of a comparison, from two free recordings to findings with their cost."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from divergence.diagnosis import setup
from divergence.diagnosis.guided import Judge, Party, sums
from divergence.diagnosis.pair import Pair
from divergence.diagnosis.verdict import Judgement, Summary, fold, selected
from divergence.errors import DivergenceError
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import output_limit
from divergence.sides.opening import Session
from divergence.terms import CallKey, Slot
from divergence.trace.result import Cost, Finding
from divergence.trace.schema import Entry, Recording, Stored, Unchecked, state_name
from divergence.workloads.context import Context

_COSTED = 8  # each cost takes a pass of the whole model


@dataclass
class Guided:
    judgement: Judgement
    recording: Recording | None = None


def judge_step(
    context: Context,
    summary: Summary,
    free: Pair,
    parties: list[Party],
    lead: int,
    weights: list[Entry] | None = None,
) -> Guided:
    """Guide the other side by side `lead`, on the leader's `weights` if given, and judge each layer."""
    follower = parties[1 - lead].session
    assert follower is not None
    from_trace = parties[lead].session is None
    casts = setup.casts([party.info for party in parties])
    if free.first_difference is None and not free.structure.extra:
        return Guided(Judgement(own=dict.fromkeys(free.sides[1].made, (0.0, 0.0))))
    context.progress("Running each layer on the same inputs")
    leader = free.sides[lead].recording
    through = casts[lead] if casts[lead] != casts[1 - lead] and coarsest(casts) == casts[lead] else None
    recording = follower.follow(free.step, leader, context.tolerance, through, weights)
    pair = Pair(*((leader, recording), (recording, leader))[lead], free.store, free.step, context.tolerance)
    # Which calls are made can depend on the values, so that is judged on the leader's.
    free_structure, free.structure = free.structure, pair.structure
    found = setup.check(free, weights=from_trace, asked_for=casts)
    free.structure = free_structure
    found.findings += setup.draws(free, found.excused, shared=True)
    context.progress("Checking suspects against float64")
    judgement = Judge(pair, free, parties, lead).run(
        selected(pair, summary.result.header), found.excused, summary.known()
    )
    outside_loss = summary.result.header.training is not None or (from_trace and not leader.role("upstream"))
    if not found.findings:
        judgement.findings += sums(pair, pair.sides[1 - lead], pair.sides[lead], outside_loss)
    for finding in found.findings:
        made = pair.sides[1 - lead].made.get((CallKey(finding.layer, finding.call), "forward"), [])
        finding.slots = [(e.layer, e.call, e.role, e.path) for e in made if e.tensor.ref]
    judgement.findings += found.findings
    return Guided(judgement, recording)


def add_evidence(
    context: Context, findings: list[Finding], free: Pair, parties: list[Party], lead: int
) -> None:
    """Give a step's findings their operands and their cost."""
    follower = parties[1 - lead].session
    assert follower is not None
    groups = fold(sorted(map(replace, findings), key=lambda f: (f.phase == "backward", f.order)))
    originals = {(f.layer, f.call, f.phase, f.cause, f.order): f for f in findings}
    for number, group in enumerate(groups):
        finding = originals[group.layer, group.call, group.phase, group.cause, group.order]
        if finding.phase in ("forward", "backward") and finding.cause != "tolerance":
            finding.operands = _operands(finding, free, parties[lead].session or follower, lead)
        if number < _COSTED and group.slots and free.step == 0 and finding.cause != "tolerance":
            context.progress("Measuring what each finding costs")
            finding.cost = _cost(
                follower, free, [Slot(*slot) for slot in group.slots], finding.phase == "backward"
            )


def _operands(finding: Finding, free: Pair, session: Session, lead: int) -> dict[str, Stored]:
    index, key = free.sides[lead], CallKey(finding.layer, finding.call)
    if key not in index.calls:
        return {}
    operands = {
        f"{e.role} {state_name(e.layer, e.path)}": e.tensor for e in index.operands(key, finding.phase)
    }
    weights = session.weights(index.calls[key].uses)
    return {**operands, **{f"state {state_name(e.layer, e.path)}": e.tensor for e in weights}}


def _cost(follower: Session, free: Pair, slots: Collection[Slot], backward: bool) -> Cost | None:
    try:
        results = follower.repair(slots, backward)
    except DivergenceError:
        return None
    kept = [
        e
        for e in results
        if e.role == ("param_grad" if backward else "output") and not e.path.startswith("@")
    ]
    pairs = [
        (d.rel, entry.own_error.rel)
        for entry in kept
        if entry.own_error and (d := free.difference(entry.slot))
    ]
    if not pairs:
        return None
    if backward:  # some gradients are all noise, so neither the worst nor the pooled error would show much
        return Cost(
            "gradients", *max(pairs, key=lambda pair: pair[0] / (pair[1] + 1e-7) if pair[1] < math.inf else 0)
        )
    return Cost("outputs", max(before for before, _ in pairs), max(after for _, after in pairs))


def watching(summary: Summary, side: int, party: Party) -> None:
    """Say so if recording changed the side's results."""
    assert party.session is not None
    changed = party.session.unwatched()
    if not changed.identical:
        summary.note(
            f"Watching changes side {side}'s results, by up to {changed.rel:.1e} against an unwatched run."
        )
        if changed.rel > output_limit(party.info.dtype):
            summary.skip(
                Unchecked(f"side {side} as it runs unwatched", "watching changes its results", essential=True)
            )
