"""Reads the verdict, the coverage and the unchecked list from the ledgers of a comparison's steps."""

from __future__ import annotations

from dataclasses import replace

from divergence.diagnosis import table
from divergence.diagnosis.checks import optimizer
from divergence.diagnosis.explain import rounding
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit, output_limit
from divergence.spec import Tolerance
from divergence.terms import PHASES
from divergence.trace.result import Curves, Finding, Place, Result
from divergence.trace.schema import COMPILED, Header, Unchecked


class Summary:
    def __init__(
        self, header: Header, allow: tuple[str, ...] = (), tolerance: Tolerance | None = None
    ) -> None:
        self.result = Result(header, tolerance=str(tolerance) if tolerance else None)
        self.tolerance, self.allow = tolerance, allow
        self.curves = Curves()
        self.unsettled: tuple[int, int] | None = None  # the first step and part with an unknown layer
        self.light: set[tuple[int, int]] = set()  # the steps and parts that had no float64 check
        self._reasons: set[tuple[str, bool]] = set()
        self.differs = False  # in any bit
        self._compared = self._calls = self._calls_in_step = 0
        self._shown: tuple[bool, bool] | None = None

    def note(self, *notes: str) -> None:
        self.result.notes += [note for note in dict.fromkeys(notes) if note not in self.result.notes]

    def skip(self, *items: Unchecked) -> None:
        for item in items:
            if item not in self.result.unchecked:
                self.result.unchecked.append(item)

    def skip_calls(self, count: int, item: Unchecked) -> None:
        """Layer calls that have no ledger, and still count against the coverage."""
        self._calls += count
        self.skip(item)

    def add(self, pair: Pair, ledger: Ledger, rank: int = 0) -> list[Finding]:
        """Take in one step, and give the findings that are new in it."""
        result, first = self.result, pair.first_difference
        seen = {(f.model, f.layer, f.call, f.phase, f.cause) for f in result.findings if f.rank == rank}
        own = [
            f for f in ledger.findings if (f.model, pair.named(f.layer), f.call, f.phase, f.cause) not in seen
        ]
        new = [replace(finding, rank=rank, layer=pair.named(finding.layer)) for finding in own]
        result.findings += new
        if first is not None and result.first_bits is None:
            owner = pair.sides[1].recording.calls[first.owner].layer if first.is_own_work else first.layer
            result.first_bits = Place(pair.step, first.phase, pair.named(owner))
        differs = first is not None or bool(pair.structure.extra)
        self.differs |= differs or len({side.recording.unwatched for side in pair.sides}) > 1
        # The table and outputs are those of the first step with a finding, else with any difference.
        if self._shown is None or (bool(new), differs) > self._shown:
            self._shown = bool(new), differs
            result.rows, result.outputs = table.rows(pair, ledger, own), rounding.effects(pair)
            self.note(
                *_blind_spots(pair, ledger, any(side.backend for side in self.result.header.sides))
                if differs and not self.tolerance
                else ()
            )
        compared, calls = ledger.coverage()
        self._compared, self._calls = self._compared + compared, self._calls + calls
        self._calls_in_step = calls + (self._calls_in_step if pair.part else 0)
        result.calls = max(result.calls, self._calls_in_step)
        result.estimated |= pair.estimated and any(
            e.tensor.ref is None for s in pair.sides for e in s.recording.outputs()
        )
        if self.unsettled is None and compared < len(ledger.selected):
            self.unsettled = pair.step, pair.part
        made = pair.sides[0].recording.calls
        if not any(call.checked for call in made) and COMPILED not in made[0].ops:  # that may have no check
            self.light.add((pair.step, pair.part))
        if not rank and (
            pair.step not in self.curves.steps or (pair.part and pair.sides[1].recording.ends_in_loss)
        ):
            optimizer.extend_curves(self.curves, pair)
        self._take_gaps(pair, ledger, has_findings=bool(result.findings or ledger.is_explained))
        return new

    def _take_gaps(self, pair: Pair, ledger: Ledger, has_findings: bool) -> None:
        self.skip(*ledger.unchecked(has_findings, self._reasons))
        self.note(*ledger.notes)
        for side in pair.sides:
            self.skip(*side.recording.unchecked)
            self.note(*side.recording.notes)
        if pair.padding and pair.padding.spans and pair.first_difference:
            self.skip(Unchecked("the padded positions", "what a model leaves there is undefined"))
        if absorbed := [key.layer for key in pair.structure.absorbed]:
            reason = "one side fuses or compiles these; they were compared as part of their parent"
            self.skip(Unchecked(listed(absorbed), reason))

    def finish(self) -> Result:
        result, header = self.result, self.result.header
        result.findings = fold(in_order(result.findings))
        for finding in result.findings:
            finding.allowed = finding.cause in self.allow
        result.coverage = self._compared / self._calls if self._calls else 0.0
        has_losses = any(loss is not None for loss in self.curves.losses[0])
        result.curves = (
            self.curves if header.training or (len(self.curves.steps) > 1 and has_losses) else None
        )
        if header.layers:
            self.skip(Unchecked(f"everything outside --layers {' '.join(header.layers)}", "it was left out"))
        if header.depth is not None:
            self.skip(
                Unchecked(
                    f"layers below --depth {header.depth}", "they were compared as part of their parents"
                )
            )
        if not self._compared:
            self.skip(Unchecked("every layer", "no selected layer call could be compared", essential=True))
        if result.findings:
            result.verdict = "diverged"
        elif not any(item.essential for item in result.unchecked):
            result.verdict = "rounding" if self.differs else "identical"
        return result


def _blind_spots(pair: Pair, ledger: Ledger, has_opaque_side: bool) -> list[str]:
    """Where a fault could have passed for rounding in this very comparison.

    Where a side's ops cannot be reached, a rounded constant inside a layer cannot be told from a lean.
    """
    notes, dtype = [], coarsest([pair.coarsest_precision, "float32"])
    if (f := format_of(dtype)) and f.mantissa < 23:
        limit = Limit.nominal(dtype)
        lean = "" if has_opaque_side else f" ({limit.lean:.2%} if it leans one way)"
        notes.append(f"In {dtype}, a fault under {limit.rel:.1%}{lean} is not found.")
        if any(COMPILED in call.ops for side in pair.sides for call in side.recording.calls):
            notes.append("That holds for what a fault does to the results of the whole compiled part.")
    noisy = [
        line.what
        for line in ledger.calls.values()
        if line.status == "agreed" and line.limit > output_limit(dtype)
    ]
    if noisy:
        notes.append(
            f"Rounding is so large in some results of {listed(noisy)} that a fault there could hide in it."
        )
    if pair.estimated and any(e.tensor.ref is None for side in pair.sides for e in side.recording.outputs()):
        notes.append("Sketches cannot show a few wrong elements among many; full traces can.")
    return notes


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
