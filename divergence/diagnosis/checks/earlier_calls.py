"""What a pass's earlier calls have shown, so that a long loop or a long list of faults costs little more."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import and_, or_

from divergence.numerics.limits import Limit
from divergence.terms import CallKey, Phase, Slot
from divergence.trace.result import Finding

MOST_DIAGNOSED = 32  # findings, apart from those that one setting explains
SIZED_CALLS = 32  # of one layer, whose noise floors are measured before any is taken over

Limits = dict[Slot, Limit]


class EarlierCalls:
    def __init__(self) -> None:
        self._limits: dict[tuple[str, Slot], list[Limit]] = {}
        self._findings: dict[tuple[str, Phase], Finding] = {}
        self._diagnosed = 0

    def note_limits(self, key: CallKey, limits: Mapping[Slot, Limit]) -> None:
        for slot, limit in limits.items():
            if len(known := self._limits.setdefault((key.layer, slot._replace(call=0)), [])) < SIZED_CALLS:
                known.append(limit)

    def limits(self, key: CallKey, slots: Iterable[Slot]) -> tuple[Limits, Limits] | None:
        """For each result, the least and the largest limit of the layer's first calls, if it had enough."""
        known = {slot: self._limits.get((key.layer, slot._replace(call=0)), []) for slot in slots}
        if any(len(limits) < SIZED_CALLS for limits in known.values()):
            return None
        return {s: reduce(and_, each) for s, each in known.items()}, {
            s: reduce(or_, each) for s, each in known.items()
        }

    def noted(self, findings: list[Finding]) -> list[Finding]:
        for finding in findings:
            self._findings.setdefault((finding.layer, finding.phase), finding)
            self._diagnosed += finding.setting is None
        return findings

    def finding(self, layer: str, phase: Phase) -> Finding | None:
        return self._findings.get((layer, phase))

    @property
    def has_enough_diagnoses(self) -> bool:
        return self._diagnosed >= MOST_DIAGNOSED
