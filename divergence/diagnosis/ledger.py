"""What is known about one step. Every line starts as unknown, and no entry can be taken back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from divergence.diagnosis.findings import when
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.pair import Pair, same
from divergence.terms import LAYER_PHASES, CallKey, Phase, Slot
from divergence.trace.result import Finding
from divergence.trace.schema import Call

CallPhase = tuple[CallKey, Phase]
Line = CallPhase | Slot  # one pass of a layer call, or one result
Status = Literal["unknown", "agreed", "inherited", "diverged"]


class Doubt(NamedTuple):
    """Something that was not compared."""

    what: str
    gap: Gap
    reason: str  # the gap's text, filled in
    figures: str = ""


@dataclass
class _Evidence:
    what: str
    has_agreed: bool = False
    inherits: bool = False
    doubts: list[Doubt] = field(default_factory=list)
    error: float | None = None
    limit: float = 0.0


class Ledger:
    """A doubt outweighs agreement, and a finding outweighs both, in whatever order they are entered.

    `reword` may give each finding a more exact reason as it is added.
    """

    def __init__(self, reword: Callable[[Finding], Finding] = lambda finding: finding) -> None:
        self._reword = reword
        self._lines: dict[Line, _Evidence] = {}
        self._findings: list[Finding] = []
        self._blamed: set[Line] = set()
        self._effects: set[int] = set()  # the positions of findings that only follow from another
        self._skipped: list[Doubt] = []
        self._notes: list[str] = []
        self.selected: list[Call] = []  # the calls that both sides made and that have lines
        # Calls whose two results are both within the limit, though one is far further from float64.
        self.lopsided: list[Finding] = []

    # Writing

    def open(self, line: Line, what: str) -> None:
        self._lines.setdefault(line, _Evidence(what))

    def open_calls(
        self, pair: Pair, skip_root: bool = False, only: Collection[CallKey] | None = None
    ) -> None:
        """A line for each pass of each call. Equal bits settle it at once."""
        for call in pair.shared:
            # Under --layers, the model's own code holds all that was left out.
            if (skip_root and call.parent < 0) or (only is not None and call.key not in only):
                continue
            self.selected.append(call)
            for phase in LAYER_PHASES:
                work = pair.own_work(call.key, phase)
                if work or phase == "forward":
                    self.open((call.key, phase), pair.named(call.layer))
                    if all(same(a.tensor, b.tensor) for a, b in work):
                        self.agree((call.key, phase), 0.0, 0.0)
        for side, other in (pair.sides, pair.sides[::-1]):
            for call in side.recording.calls:
                is_lone = call.key not in other.calls and call.key not in pair.structure.absorbed
                if is_lone and (only is None or call.key in only):
                    self.open((call.key, "forward"), pair.named(call.layer))
                    self.unknown((call.key, "forward"), Gap.ONE_SIDED_CALL)

    def agree(self, line: Line, error: float, limit: float) -> None:
        if not error <= limit < float("inf"):
            raise AssertionError(f"an error of {error} against a limit of {limit} is no agreement")
        self._lines[line].has_agreed = True

    def unknown(self, line: Line, gap: Gap, figures: str = "", **words: object) -> None:
        evidence = self._lines[line]
        evidence.doubts.append(Doubt(evidence.what, gap, gap.value.format(**words), figures))

    def inherit(self, line: Line) -> None:
        """It differs, or may, because of a finding. If there turns out to be none, it counts as unknown."""
        self._lines[line].inherits = True

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._findings.append(self._reword(finding))
            phase: Phase = "forward" if finding.phase == "setup" else finding.phase
            self._blamed.add((CallKey(finding.layer, finding.call), phase))

    def inherit_from(self, fault: Finding) -> None:
        """What has been found so far, at the place of this fault or after it, is only its effect."""
        place = fault.step, fault.part, fault.layer, fault.call, fault.phase
        for position, found in enumerate(self._findings):
            if (
                when(found) >= when(fault)
                or (found.step, found.part, found.layer, found.call, found.phase) == place
            ):
                self._effects.add(position)
        for line in self._lines:
            self.inherit(line)

    def measure(self, line: Line, error: float = 0.0, limit: float = 0.0) -> None:
        """Figures for the table of layers. They settle nothing."""
        evidence = self._lines[line]
        evidence.error, evidence.limit = max(evidence.error or 0.0, error), max(evidence.limit, limit)

    def skip(self, what: str, gap: Gap, figures: str = "", **words: object) -> None:
        """For what has no line, such as a pass that never ran."""
        self._skipped.append(Doubt(what, gap, gap.value.format(**words), figures))

    def note(self, *notes: str) -> None:
        self._notes += notes

    # Reading

    def __contains__(self, line: Line) -> bool:
        return line in self._lines

    @property
    def calls(self) -> list[CallPhase]:
        return [line for line in self._lines if not isinstance(line, Slot)]

    @property
    def results(self) -> list[Slot]:
        return [line for line in self._lines if isinstance(line, Slot)]

    @property
    def findings(self) -> list[Finding]:
        """The origins. Other code in a call's forward pass accounts for other code in its backward pass."""
        found = [f for position, f in enumerate(self._findings) if position not in self._effects]
        earlier = {(f.layer, f.call) for f in found if f.phase in ("setup", "forward")}
        return [
            f
            for f in found
            if not (f.cause == "code" and f.phase == "backward" and (f.layer, f.call) in earlier)
        ]

    @property
    def notes(self) -> list[str]:
        return list(self._notes)

    def status(self, line: Line) -> Status:
        evidence = self._lines[line]
        if line in self._blamed:
            return "diverged"
        if evidence.has_agreed and not evidence.doubts:
            return "agreed"
        return "inherited" if evidence.inherits else "unknown"

    def what(self, line: Line) -> str:
        return self._lines[line].what

    def figures(self, line: Line) -> tuple[float | None, float]:
        """The error of a call's own code, and its limit."""
        return self._lines[line].error, self._lines[line].limit

    def lines_with(self, *gaps: Gap) -> list[Line]:
        return [line for line, known in self._lines.items() if any(d.gap in gaps for d in known.doubts)]

    def doubts(self, has_findings: bool) -> list[Doubt]:
        """Those of the lines that are still open, then all that was skipped."""
        found = []
        for line, evidence in self._lines.items():
            status = self.status(line)
            if status == "unknown" or (status == "inherited" and not has_findings):
                found += evidence.doubts or [Doubt(evidence.what, Gap.NOT_COMPARED, Gap.NOT_COMPARED.value)]
        return found + self._skipped

    def coverage(self) -> tuple[int, int]:
        """How many calls were compared, and how many there were."""
        every = {key for key, _ in self.calls}
        unknown = {line[0] for line in self.calls if self.status(line) == "unknown"}
        return len(every - unknown), len(every)
