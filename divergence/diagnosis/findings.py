"""The order of findings, and how those that one setting explains become one."""

from __future__ import annotations

from divergence.terms import PHASES
from divergence.trace.result import Finding


def when(finding: Finding) -> tuple[float, ...]:
    is_last = finding.phase == "optimizer"
    return finding.step, is_last, finding.part, PHASES.index(finding.phase), finding.order


def in_order(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (when(finding), finding.rank))


def fold(findings: list[Finding]) -> list[Finding]:
    """Make one finding of all those of a rank that one setting explains. The first keeps its place."""
    kept: list[Finding] = []
    heads: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        kind = finding.setting, finding.cause, finding.side, finding.rank
        head = heads.setdefault(kind, finding) if finding.setting else finding
        if head is finding:
            kept.append(finding)
            finding.layers = finding.layers or [finding.layer]
        else:
            head.layers = list(dict.fromkeys([*head.layers, *(finding.layers or [finding.layer])]))
            head.slots = [*head.slots, *finding.slots]
    return kept
