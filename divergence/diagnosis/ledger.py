"""What is known about one step. Every line starts as unknown, and only evidence settles it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from divergence.diagnosis.index import listed, result_name
from divergence.diagnosis.pair import Pair, same
from divergence.terms import LAYER_PHASES, CallKey, Phase, Slot
from divergence.trace.result import Finding
from divergence.trace.schema import Call, Unchecked

CallPhase = tuple[CallKey, Phase]
_BY_LAYER = ("state", "param_grad", "update")


@dataclass
class Line:
    """`explained` means that it differs, or may, because of a finding at another line."""

    what: str
    status: Literal["unknown", "agreed", "diverged", "explained"] = "unknown"
    reason: str = "nothing compared it"  # why it is still unknown
    figures: str = ""  # to go with the reason
    essential: bool = True  # whether that stands in the way of agreement
    error: float | None = None  # of a call's own code
    limit: float = 0.0

    def agree(self) -> None:
        self.status = "agreed" if self.status == "unknown" else self.status

    def explain(self) -> None:
        self.status = "explained" if self.status == "unknown" else self.status

    def leave(self, reason: str, essential: bool = True) -> None:
        if self.status != "diverged":
            self.status, self.reason, self.essential = "unknown", reason, essential

    def note(self, error: float, limit: float = 0.0) -> None:
        self.error, self.limit = max(self.error or 0.0, error), max(self.limit, limit)


class Ledger:
    """A line for each pass of each layer call, and one for each output, gradient, weight and state change."""

    def __init__(self, pair: Pair, skip_root: bool = False) -> None:
        self.findings: list[Finding] = []
        self.is_explained = False  # by a finding that other ranks have
        self.notes: list[str] = []
        self.gaps: list[Unchecked] = []  # what has no line, such as a pass that never ran
        self.calls: dict[CallPhase, Line] = {}
        self.results: dict[Slot, Line] = {}
        # Under --layers, the model's own code holds all that was left out.
        self.selected: list[Call] = [call for call in pair.shared if call.parent >= 0 or not skip_root]
        for call in self.selected:
            for phase in LAYER_PHASES:
                if phase == "forward" or pair.own_work(call.key, phase):
                    self._open_call(pair, call, phase)
        for side, other in (pair.sides, pair.sides[::-1]):
            for call in side.recording.calls:
                if call.key not in other.calls and call.key not in pair.structure.absorbed:
                    line = self.calls[call.key, "forward"] = Line(pair.named(call.layer))
                    line.leave("only one side made these calls", essential=False)
        self.open_results(pair)

    def _open_call(self, pair: Pair, call: Call, phase: Phase) -> None:
        line = self.calls[call.key, phase] = Line(pair.named(call.layer))
        if all(same(a.tensor, b.tensor) for a, b in pair.own_work(call.key, phase)):
            line.agree()

    def open_results(self, pair: Pair) -> None:
        """Add the lines of results that have none yet. Equal bits settle them at once."""
        for index in pair.sides:
            for slot in (entry.slot for entry in index.recording.results() if entry.slot not in self.results):
                line = self.results[slot] = Line(
                    result_name(
                        slot._replace(layer=pair.named(slot.layer)) if slot.role in _BY_LAYER else slot
                    )
                )
                a, b = (side.entries.get(slot) for side in pair.sides)
                if a and b and same(a.tensor, b.tensor):
                    line.agree()

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.findings.append(finding)
            phase: Phase = "forward" if finding.phase == "setup" else finding.phase
            if line := self.calls.get((CallKey(finding.layer, finding.call), phase)):
                line.status = "diverged"

    def keep_calls(self, keys: Collection[CallKey], reason: str) -> None:
        """Drop the lines of the other calls, and list those with the reason."""
        if dropped := [line.what for (key, _), line in self.calls.items() if key not in keys]:
            self.gaps.append(Unchecked(listed(dropped), reason))
        self.calls = {place: line for place, line in self.calls.items() if place[0] in keys}
        self.selected = [call for call in self.selected if call.key in keys]

    def explain_results(self) -> None:
        for line in self.results.values():
            line.explain()

    def unchecked(self, has_findings: bool, told: set[tuple[str, bool]]) -> list[Unchecked]:
        """The open lines, by reason. With no finding to point to, an explained line is open too.

        A reason is given once, at its first step: `told` has those of earlier steps, and gets these.
        """
        groups: dict[tuple[str, bool], list[Line]] = {}
        for line in [*self.calls.values(), *self.results.values()]:
            is_open = line.status == "unknown" or (line.status == "explained" and not has_findings)
            if is_open and (line.reason, line.essential) not in told:
                groups.setdefault((line.reason, line.essential), []).append(line)
        told.update(groups)
        found = []
        for (reason, essential), lines in groups.items():
            figures = f" (the first is {lines[0].figures})" if lines[0].figures else ""
            found.append(Unchecked(listed([line.what for line in lines]), reason + figures, essential))
        return found + self.gaps

    def coverage(self) -> tuple[int, int]:
        """How many calls were compared, and how many there were."""
        every = {key for key, _ in self.calls}
        return len(every - {key for (key, _), line in self.calls.items() if line.status == "unknown"}), len(
            every
        )
