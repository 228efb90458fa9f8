"""What one trace can say about itself: the layers that are wrong against float64."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from divergence.diagnosis.checks import loss_ops, optimizer
from divergence.diagnosis.checks.float64 import optimisation_faults
from divergence.diagnosis.explain import causes
from divergence.diagnosis.findings import fold, in_order
from divergence.diagnosis.pair import Pair
from divergence.terms import Phase
from divergence.trace.result import Finding, Result
from divergence.trace.schema import Call, Header, Recording, Store


class TraceSummary:
    """Builds a `Result` with one side and the verdict "recorded"."""

    def __init__(self, header: Header) -> None:
        self.result = Result(header, "recorded")

    def add(self, step: int, recording: Recording, store: Store) -> None:
        result, pair = self.result, Pair(recording, recording, store, step)
        seen = {(finding.layer, finding.phase) for finding in result.findings}
        found = [finding for call in recording.calls for finding in self._of_call(pair, call)]
        found += [
            optimizer.wrong_update(pair, 0, e) for e in recording.role("update") if e.check and e.check.failed
        ]
        found += optimisation_faults([recording]) + loss_ops.of_one_side(pair, 0)
        found = [replace(finding, layer=recording.named(finding.layer)) for finding in found]
        result.findings += [finding for finding in found if (finding.layer, finding.phase) not in seen]
        result.calls = max(result.calls, len(recording.calls))
        result.coverage = max(
            result.coverage, sum(call.checked for call in recording.calls) / len(recording.calls)
        )
        result.notes += [note for note in recording.notes if note not in result.notes]
        result.unchecked += [item for item in recording.unchecked if item not in result.unchecked]

    def _of_call(self, pair: Pair, call: Call) -> list[Finding]:
        index = pair.sides[0]
        found: dict[Phase, list[Finding]] = {"forward": [], "backward": []}
        for diagnosis in (each for each in call.diagnoses if each.phase in found):
            failed = (e for e in index.made[call.key, diagnosis.phase] if e.check and e.check.failed)
            if entry := next(failed, None):
                base = causes.from_check(pair, 0, call, entry.slot, diagnosis)
                found[diagnosis.phase] = causes.explain(
                    base, pair, index, {0: diagnosis}, self.result.header.sides
                )
        return causes.with_backward(found["forward"], found["backward"])

    def finish(self, path: Path) -> Result:
        return replace(self.result, findings=fold(in_order(self.result.findings)), path=str(path))
