"""`check`: each entry of a catalogue goes through `compare` against the CPU, and through `repeat`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from divergence import cleanup
from divergence.diagnosis.findings import fold
from divergence.errors import DivergenceError
from divergence.numerics.formats import storage_of
from divergence.sides import opening
from divergence.sides.opening import Runners
from divergence.sides.subjects import Live
from divergence.spec import Job, SideSpec
from divergence.trace.reader import Trace
from divergence.trace.result import Checked, CheckStatus, Finding, Result
from divergence.trace.schema import Experiment, Header, Key, Stored, Unchecked
from divergence.trace.writer import Writer
from divergence.workloads import compare, repeat
from divergence.workloads.context import Context

if TYPE_CHECKING:
    from divergence.sides.torch.catalogue.entry import CatalogueEntry

RUNS = 3
_EVIDENCE_BYTES = 3_000_000  # of operands, for `repro`
_CPU = SideSpec("cpu")
_NO_FAULT = ("tie", "amplified")
_NOT_FOR_A_CHECK = ("batch", "cache", "compile", "attention")


def check(context: Context, side: SideSpec) -> Result:
    if side.needs_process or any(map(side.get, _NOT_FOR_A_CHECK)):
        raise DivergenceError(
            f"check runs single ops in this process, so it cannot do {side}. Drop the setting."
        )
    context.progress("Loading the catalogue")
    header = Header("check", "the built-in catalogue", command_line=context.command_line, train=True)
    header.sides = [opening.described(each) for each in (_CPU, side)]
    entries, asked = opening.catalogue(), side.get("dtype") or (side.get("autocast") and "float32")
    with cleanup.temporary_folder() as folder:
        checker = _Checker(context, side, folder / "entry.h5", Result(header))
        for number, entry in enumerate(entries, 1):
            context.progress(f"{entry.name}, {number} of {len(entries)}")
            for dtype in [asked] if asked else entry.dtypes:
                checker.add(entry, dtype)
    return context.publish(checker.finish())


def _status(findings: Sequence[Finding], results: Sequence[Result], lacks_any: bool) -> CheckStatus:
    causes = {"tf32" if finding.reason == "tf32" else finding.cause for finding in findings}
    if causes - {"tf32", "precision", "nondeterministic"}:
        return "wrong"
    if "precision" in causes:
        return "inexact"
    if any(result.verdict == "inconclusive" for result in results):
        return "unclear"
    return "tf32" if "tf32" in causes else "lacking" if lacks_any else "right"


class _Checker:
    def __init__(self, context: Context, side: SideSpec, scratch: Path, result: Result) -> None:
        self._context, self._side, self._scratch, self._result = context, side, scratch, result
        self._evidence = 0  # bytes kept so far

    def add(self, entry: CatalogueEntry, dtype: str) -> None:
        side, label = self._side.changed("dtype", dtype), f"{entry.name} in {dtype}"
        results, failures = self._compared(entry, list(entry.cases), side)
        findings = [found for result in results for found in result.findings if found.cause not in _NO_FAULT]
        if of_the_cpu := [found for found in findings if found.side == 0]:
            self._note(f"The CPU is the side that is off in {label}: {of_the_cpu[0].detail}.")
        findings = [found for found in findings if found.side != 0]
        checked = Checked(entry.name, dtype, _status(findings, results, bool(failures)))
        rows = [row for result in results for row in result.rows if row.own is not None and row.limit]
        checked.share = max(
            (row.own / row.limit for row in rows if row.own is not None and row.limit), default=None
        )
        checked.lacking = list(failures)
        if working := [name for name in entry.cases if name not in failures]:
            findings += self._repeated(entry, working, side, checked)
        self._enter(checked, findings, results, failures)

    def _compared(
        self, entry: CatalogueEntry, cases: list[str], side: SideSpec
    ) -> tuple[list[Result], dict[str, str]]:
        """The results of the cases that run, and the error of each that does not."""
        same_arithmetic = SideSpec("cpu", tuple(s for s in side.settings if s[0] in ("dtype", "autocast")))
        for reference in (same_arithmetic, _CPU):
            try:
                return [
                    self._run(partial(compare.compare, specs=(reference, side)), entry, cases, entry.job)
                ], {}
            except DivergenceError as error:
                failure = str(error).splitlines()[0]
            if f"failed on {reference}:" not in failure:
                break
        if len(cases) == 1:
            return [], {cases[0]: failure.rpartition(f"failed on {side}: ")[2]}
        each = [self._compared(entry, [name], side) for name in cases]
        return [r for results, _ in each for r in results], {
            k: v for _, failed in each for k, v in failed.items()
        }

    def _repeated(
        self, entry: CatalogueEntry, cases: list[str], side: SideSpec, checked: Checked
    ) -> list[Finding]:
        job = replace(entry.job, share_draws=False)
        try:
            result = self._run(partial(repeat.repeat, side=side, runs=RUNS), entry, cases, job)
        except DivergenceError as error:
            self._result.unchecked.append(
                Unchecked(f"repeats of {entry.name}", str(error).splitlines()[0], True)
            )
            return []
        if not result.findings or result.repeats is None:
            return []
        checked.varies, checked.cure = True, "+".join(result.repeats.remedy or ()) or None
        cure = [Experiment(checked.cure, 1, 0.0, fixed=True)] if checked.cure else []
        return [replace(found, side=1, experiments=cure) for found in result.findings]

    def _run(
        self, work: Callable[[Context, Runners], Result], entry: CatalogueEntry, cases: list[str], job: Job
    ) -> Result:
        """In a file of its own. The operands of its findings are copied to the check's file."""
        with Writer(self._scratch) as writer, Runners(Live(*entry.built(cases)), job, writer) as runners:
            result = work(Context(writer), runners)
        if result.findings:
            with Trace(self._scratch) as trace:
                result.findings = [self._copied(found, trace) for found in _one_of_each_kind(result.findings)]
        return result

    def _copied(self, finding: Finding, trace: Trace) -> Finding:
        """Without what is about the model that held the cases."""
        writer, operands = self._context.writer, finding.op.operands if finding.op else ()
        size = sum(stored.size * storage_of(stored.dtype).itemsize for stored in operands)
        has_room = finding.reason != "tf32" and finding.side != 0 and self._evidence + size <= _EVIDENCE_BYTES
        self._evidence += size if has_room else 0

        def copied(stored: Stored) -> Stored:
            if not (has_room and stored.ref):
                return replace(stored, ref=None)
            with writer.keeping(Key()):
                return replace(stored, ref=writer.put(trace.get(stored), "input").ref)

        op = finding.op and replace(finding.op.with_operands(copied), source=None)
        return replace(
            finding, op=op, operands={}, slots=[], cost=None, fix=None, source=None, type="", layers=[]
        )

    def _enter(
        self, checked: Checked, findings: list[Finding], results: list[Result], failures: dict[str, str]
    ) -> None:
        result, label = self._result, f"{checked.name} in {checked.dtype}"
        result.checked.append(checked)
        for found in _one_of_each_kind(findings):
            name = f"{label} ({found.layer.partition('.')[0]})" if found.layer else label
            result.findings.append(replace(found, layer=name, call=0))
        for reason in dict.fromkeys(failures.values()):
            result.unchecked.append(Unchecked(label, reason))
        for each in results:
            result.calls += each.calls
            blocking = (item for item in each.unchecked if item.essential and not each.findings)
            result.unchecked += [replace(item, what=f"{label}: {item.what}") for item in blocking]
            self._note(*(note for note in each.notes if "ran on the CPU" in note))

    def _note(self, *notes: str) -> None:
        self._result.notes += [note for note in notes if note not in self._result.notes]

    def finish(self) -> Result:
        result = self._result
        result.findings = fold(
            sorted(result.findings, key=lambda found: (found.cause != "kernel", not found.confirmed))
        )
        for finding in result.findings:
            finding.allowed = finding.cause in self._context.allow
        judged = [each for each in result.checked if each.share is not None and each.status != "unclear"]
        result.coverage = len(judged) / len(result.checked)
        if not judged:
            result.unchecked.append(
                Unchecked("every entry", "none of them ran on this device", essential=True)
            )
        if result.findings:
            result.verdict = "diverged"
        elif not any(item.essential for item in result.unchecked):
            result.verdict = "rounding" if any(each.share for each in judged) else "identical"
        return result


def _one_of_each_kind(findings: Sequence[Finding]) -> list[Finding]:
    kinds: dict[object, Finding] = {}
    for found in findings:
        kinds.setdefault((found.reason, found.phase, found.side, found.op and found.op.name), found)
    return list(kinds.values())
