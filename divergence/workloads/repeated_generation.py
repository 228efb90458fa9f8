"""For `repeat --generate`: each run makes all the tokens, and is watched only where that tells something."""

from __future__ import annotations

from collections.abc import Iterator

from divergence.diagnosis.checks.tokens import TokenCheck
from divergence.diagnosis.verdict import Summary
from divergence.sides.base import Prompting, Runner
from divergence.trace.generation import Generation
from divergence.trace.schema import Call, Entry, Recording, Stored
from divergence.trace.writer import Writer


class RepeatedGeneration:
    """Every run is given the first one's tokens."""

    def __init__(self, main: Runner, writer: Writer) -> None:
        self._main, self._writer = main, writer
        self._runs: list[Generation] = []

    def steps(self, runner: Runner, count: int, watches_last: bool) -> Iterator[Recording]:
        """A step that is not watched has only the checksum of its logits."""
        watched = (0, 1, count - 1) if watches_last else (0, 1)
        forced = self._runs[0].tokens if self._runs else None
        self._runs.append(generation := runner.generate(self._main.batch(0), Prompting(forced, watched)))
        for step in range(min(count, generation.steps)):
            self._writer.clear_scratch()
            if step in watched:
                recording = runner.record(step, runner.generated_batch(step))[1]
            else:
                recording = Recording([Call("", 0, "")])
            checksums = [row[step].checksum for row in generation.rows if step < len(row)]
            scores = Stored("float32", (len(checksums),), " ".join(checksums))
            recording.entries.append(Entry("", 0, "output", "scores", scores))
            yield recording

    def report(self, summary: Summary) -> None:
        """The tokens of the run that parts from the first one soonest."""
        judges = (TokenCheck(summary, self._runs[0], run, forced=True) for run in self._runs[1:])
        first = min(judges, key=lambda j: (j.first_parting is None, j.first_parting or 0, -max(j.errors)))
        summary.result.generation = first.rows()
