"""What every command's procedure is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass

from divergence.numerics.formats import storage_of
from divergence.sides.base import Runner
from divergence.sides.opening import Runners
from divergence.spec import Tolerance
from divergence.trace.result import Finding, Result
from divergence.trace.schema import Header, Key, Recording, SideInfo, Stored
from divergence.trace.writer import Writer

LIGHT_RESULT_BYTES = 20_000_000


@dataclass
class Context:
    writer: Writer
    command_line: str = ""
    allow: tuple[str, ...] = ()
    tolerance: Tolerance | None = None
    progress: Callable[[str], None] = lambda _: None
    pairs: tuple[str, ...] = ()  # with two models: FIRST=SECOND, for layers that the user has paired
    _evidence: int = 0  # bytes kept so far

    def header(self, command: str, runners: Runners, first: Runner, sides: list[SideInfo]) -> Header:
        (model, batch, notes), job = first.about(), runners.job
        return Header(
            command,
            model,
            batch,
            self.command_line,
            sides,
            job.train,
            job.backward,
            asdict(job.training) if job.training else None,
            job.layers,
            job.depth,
            method=runners.model.method,
            no_dropout=job.no_dropout,
            generate=job.generate,
            notes=[*notes, *runners.notes],
        )

    def require_space(self, runner: Runner, source: Recording, copies: float) -> None:
        """Refuse early if `copies` recordings of one pass will not fit on the disk."""
        if copies * runner.size(source, measure=False) > self.writer.free_space():
            self.writer.require_space(int(copies * runner.size(source, measure=True)))

    def publish(self, result: Result) -> Result:
        result.path = str(self.writer.publish(result.header, result))
        return result

    def keep_evidence(self, findings: list[Finding], key: Key) -> None:
        """Move what the findings refer to out of the scratch file."""

        def keep(stored: Stored) -> Stored:
            return self.writer.keep(stored, "input", key)

        def describe(stored: Stored) -> Stored:
            return self.writer.keep(stored, "input", key, "checksum")

        # TF32 is expected, so a light result has room for the other findings first.
        for finding in sorted(findings, key=lambda finding: finding.reason == "tf32"):
            change = keep if not self.writer.is_light or self._has_room_for(finding) else describe
            finding.op = finding.op and finding.op.with_operands(change)
            finding.graph = finding.graph and finding.graph.with_operands(change)
            change = describe if self.writer.is_light else keep  # no report or script reads these
            finding.operands = {name: change(stored) for name, stored in finding.operands.items()}

    def _has_room_for(self, finding: Finding) -> bool:
        """What a reproducer needs is kept for the first finding, and for the next ones while they fit."""
        needed = {
            *(finding.op.operands if finding.op else ()),
            *(finding.graph.inputs if finding.graph else ()),
        }
        size = sum(stored.size * storage_of(stored.dtype).itemsize for stored in needed)
        if self._evidence and self._evidence + size > LIGHT_RESULT_BYTES:
            return False
        self._evidence += size
        return True
