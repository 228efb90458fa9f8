"""Gives the findings of a guided pass their operands, and measures what each one costs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from divergence.diagnosis.checks.earlier_calls import MOST_DIAGNOSED
from divergence.diagnosis.findings import fold
from divergence.diagnosis.index import Index
from divergence.diagnosis.pair import Pair
from divergence.errors import DivergenceError
from divergence.sides.base import Pass, Runner
from divergence.terms import CallKey, Slot
from divergence.trace.result import Cost, Finding
from divergence.trace.schema import Stored, state_name

_COSTED = 8  # each cost takes a pass of the whole model


def add(
    findings: list[Finding],
    free: Pair,
    guided: Pair,
    passes: list[Pass],
    lead: int,
    progress: Callable[[str], None],
) -> None:
    follower = passes[1 - lead]
    assert follower.runner is not None
    findings = sorted(
        (f for f in findings if f.cause != "tolerance"), key=lambda f: (f.phase == "backward", f.order)
    )
    for finding in findings:
        if finding.phase == "setup":
            made = guided.sides[1 - lead].made.get((CallKey(finding.layer, finding.call), "forward"), [])
            finding.slots = [entry.slot for entry in made if entry.tensor.ref]
    copies = {id(copy := replace(finding)): (copy, finding) for finding in findings}
    for number, group in enumerate(fold([copy for copy, _ in copies.values()])):
        finding = copies[id(group)][1]
        if finding.phase != "setup" and number < MOST_DIAGNOSED:
            finding.operands = _operands(finding, free.sides[lead], passes[lead].runner or follower.runner)
        if number < _COSTED and group.slots and free.step == 0:
            progress("Measuring what each finding costs")
            finding.cost = _cost(
                follower, free, [Slot(*slot) for slot in group.slots], finding.phase == "backward"
            )


def _operands(finding: Finding, index: Index, runner: Runner) -> dict[str, Stored]:
    key = CallKey(finding.layer, finding.call)
    if key not in index.calls:
        return {}
    entries = [*index.operands(key, finding.phase), *runner.weights(index.calls[key].uses)]
    return {f"{entry.role} {state_name(entry.layer, entry.path)}": entry.tensor for entry in entries}


def _cost(follower: Pass, free: Pair, slots: list[Slot], backward: bool) -> Cost | None:
    assert follower.runner is not None
    try:
        results = follower.runner.repair(follower.number, slots, backward)
    except DivergenceError:
        return None
    kept = [e for e in results if e.role == ("param_grad" if backward else "output") and not e.slot.is_effect]
    pairs = [(d.rel, e.own_error.rel) for e in kept if e.own_error and (d := free.difference(e.slot))]
    if not pairs:
        return None
    if backward:  # some gradients are all noise, so neither the worst nor the pooled error would show much
        return Cost("gradients", *max(pairs, key=lambda p: p[0] / (p[1] + 1e-7) if p[1] < math.inf else 0))
    return Cost("outputs", max(before for before, _ in pairs), max(after for _, after in pairs))
