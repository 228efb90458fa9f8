"""What a single trace can say about itself: the layers that are wrong against float64."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from divergence.diagnosis import causes
from divergence.diagnosis.pair import Pair, label
from divergence.diagnosis.verdict import fold
from divergence.terms import PHASES, CallKey
from divergence.trace.result import Finding, Result
from divergence.trace.schema import Call, Header, Recording, Store


class Report:
    """Builds a `Result` with one side and the verdict "recorded"."""

    def __init__(self, header: Header) -> None:
        self.result = Result(header, "recorded")

    def add(self, step: int, recording: Recording, store: Store) -> None:
        result, pair = self.result, Pair(recording, recording, store, step)
        seen = {(finding.layer, finding.phase) for finding in result.findings}
        found = [finding for call in recording.calls for finding in self._of_call(pair, call)]
        for entry in recording.role("update"):
            if entry.check and entry.check.failed:
                call = pair.sides[0].calls.get(CallKey(entry.layer, 0), Call(entry.layer, 0, ""))
                finding = pair.finding(
                    call,
                    "optimizer",
                    "kernel",
                    side=0,
                    confirmed=True,
                    setting="optimizer",
                    against_float64=True,
                    tensor=f"the update of {entry.path}",
                    difference=entry.check.error,
                    limit=entry.check.limit,
                    detail="the optimizer's step is not what float64 makes of the same weights and gradients",
                )
                found.append(finding)
        result.findings += [finding for finding in found if (finding.layer, finding.phase) not in seen]
        result.calls = max(result.calls, len(recording.calls))
        result.coverage = max(
            result.coverage, sum(call.checked for call in recording.calls) / len(recording.calls)
        )
        result.notes += [note for note in recording.notes if note not in result.notes]
        result.unchecked += [item for item in recording.unchecked if item not in result.unchecked]

    def _of_call(self, pair: Pair, call: Call) -> list[Finding]:
        index, found = pair.sides[0], {"forward": [], "backward": []}  # type: ignore[var-annotated]
        for diagnosis in call.diagnoses:
            failed = (e for e in index.made[call.key, diagnosis.phase] if e.check and e.check.failed)
            if (entry := next(failed, None)) and entry.check:
                base = pair.finding(
                    call,
                    diagnosis.phase,
                    "kernel",
                    side=0,
                    tensor=label(entry.slot, call.key),
                    against_float64=True,
                    difference=entry.check.error,
                    limit=entry.check.limit,
                    pattern=diagnosis.pattern,
                    order=index.order(call, diagnosis.phase, None, entry.slot),
                )
                found[diagnosis.phase] = causes.explain(
                    base, pair, index, {0: diagnosis}, self.result.header.sides
                )
        return causes.with_backward(found["forward"], found["backward"])

    def finish(self, path: Path) -> Result:
        ordered = sorted(self.result.findings, key=lambda f: (f.step, PHASES.index(f.phase), f.order))
        return replace(self.result, findings=fold(ordered), path=str(path))
