"""What the checks of two sides' set-up have found so far."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from divergence.diagnosis.pair import Pair
from divergence.reasons import MEANINGS, Reason
from divergence.terms import CallKey, Cause
from divergence.trace.result import Finding
from divergence.trace.schema import Call

_STAGES: tuple[Cause, ...] = ("inputs", "weights", "mode", "code")  # the order of set-up findings
_STAGE = 1e9


@dataclass
class SetUp:
    findings: list[Finding] = field(default_factory=list)
    excused: set[CallKey] = field(default_factory=set)  # calls whose results a finding here explains
    notes: list[str] = field(default_factory=list)

    def add(self, pair: Pair, call: Call, reason: Reason, detail: str, **fields: Any) -> None:
        order = _STAGES.index(MEANINGS[reason].cause) * _STAGE + call.start
        self.findings.append(
            pair.finding(call, "setup", reason, detail=detail, confirmed=True, order=order, **fields)
        )
