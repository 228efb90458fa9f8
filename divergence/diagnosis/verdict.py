"""Gathers the steps of a comparison into one `Result`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from divergence.diagnosis import drift, table
from divergence.diagnosis.pair import Pair
from divergence.numerics.measure import has_nan
from divergence.spec import Tolerance
from divergence.terms import PHASES, CallKey
from divergence.trace.result import Finding, Place, Result
from divergence.trace.schema import Call, Entry, Header, Unchecked


@dataclass
class Judgement:
    """What one step showed about each layer's own code."""

    findings: list[Finding] = field(default_factory=list)
    own: dict[tuple[CallKey, str], tuple[float, float]] = field(default_factory=dict)  # error and limit
    unchecked: list[Unchecked] = field(default_factory=list)
    shared_faults: list[str] = field(default_factory=list)  # wrong against float64, alike on both sides
    unsettled: bool = False

    def note_own(self, key: CallKey, phase: str, error: float, limit: float) -> None:
        before = self.own.get((key, phase), (0.0, 0.0))
        self.own[key, phase] = max(before[0], error), max(before[1], limit)


def listed(names: list[str], most: int = 3) -> str:
    unique = list(dict.fromkeys(name or "the model" for name in names))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most} more" if len(unique) > most else "")


def selected(pair: Pair, header: Header) -> list[Call]:
    """The calls to judge. Under --layers, the model's own code holds all that was left out."""
    return [call for call in pair.shared if call.parent >= 0 or not header.layers]


class Summary:
    def __init__(
        self, header: Header, allow: tuple[str, ...] = (), tolerance: Tolerance | None = None
    ) -> None:
        self.result = Result(header, tolerance=str(tolerance) if tolerance else None)
        self._allow = allow
        self._identical = True
        self._compared = self._calls = 0
        self._shown: tuple[bool, bool] | None = None

    def note(self, *notes: str) -> None:
        self.result.notes += [note for note in dict.fromkeys(notes) if note not in self.result.notes]

    def skip(self, *items: Unchecked) -> None:
        self.result.unchecked += [item for item in dict.fromkeys(items) if item not in self.result.unchecked]

    def known(self) -> set[tuple[CallKey, str]]:
        return {(CallKey(f.layer, f.call), f.phase) for f in self.result.findings if f.setting != "tf32"}

    def add(self, pair: Pair, judgement: Judgement, rank: int = 0) -> list[Finding]:
        """Take in one step, and give the findings that are new in it."""
        result, calls = self.result, selected(pair, self.result.header)
        first = pair.first_difference
        differs = first is not None or bool(pair.structure.extra)
        outputs = (
            drift.effects(pair)
            if self._shown is None or judgement.findings or (differs and self._identical)
            else []
        )
        found = judgement.findings
        if not found and not result.findings and differs and (pair.step == 0 or pair.tolerance):
            found = drift.unexplained(pair, outputs, {call.key for call in calls})
        seen = {(f.layer, f.call, f.phase, f.cause) for f in result.findings}
        new = [replace(f, rank=rank) for f in found if (f.layer, f.call, f.phase, f.cause) not in seen]
        result.findings += new
        if first is not None and result.first_bits is None:
            owner = pair.sides[1].recording.calls[first.owner].layer if first.is_own_work else first.layer
            result.first_bits = Place(pair.step, first.phase, owner)
        self._identical &= not differs
        # The table and outputs are those of the first step with a finding, else with any difference.
        if self._shown is None or (bool(new), differs) > self._shown:
            self._shown = bool(new), differs
            result.rows, result.outputs = table.rows(pair, calls, judgement.own, new), outputs
        lone = [
            c
            for side in (0, 1)
            for c in pair.sides[side].recording.calls
            if c.key not in pair.sides[1 - side].calls
        ]
        missing = [call for call in lone if call.key not in pair.structure.absorbed]
        self._compared, self._calls = self._compared + len(calls), self._calls + len(calls) + len(missing)
        result.calls = max(result.calls, len(calls) + len(missing))
        result.estimated |= pair.estimated and any(
            e.tensor.ref is None for s in pair.sides for e in s.recording.outputs()
        )
        self._gaps(pair, missing)
        self.skip(*judgement.unchecked)
        if judgement.shared_faults:
            self.note(
                f"Both sides are far from float64 in the same way in {listed(judgement.shared_faults)}."
            )
        return new

    def _gaps(self, pair: Pair, missing: list[Call]) -> None:
        header, recordings = self.result.header, [side.recording for side in pair.sides]
        for recording in recordings:
            self.skip(*recording.unchecked)
            self.note(*recording.notes)
        if missing:
            self.skip(Unchecked(listed([call.layer for call in missing]), "only one side made these calls"))
        if absorbed := [key.layer for key in pair.structure.absorbed]:
            self.skip(
                Unchecked(
                    listed(absorbed),
                    "one side runs these inside a fused kernel; they were compared as part of their parent",
                )
            )
        outputs = [{entry.slot for entry in recording.outputs()} for recording in recordings]
        if not outputs[0] or outputs[0] != outputs[1]:
            reason = (
                "the sides return different structures" if any(outputs) else "the model returns no tensor"
            )
            self.skip(Unchecked("the model's outputs", reason, essential=True))
        if pair.step == 0 and (
            spoiled := [e.path or "output" for e in recordings[1].outputs() if _nan_on_both(pair, e)]
        ):
            self.note(f"Both sides give NaN in the model's {listed(spoiled)}; those elements count as equal.")
        ran = [any(e.role == "grad" for e in recording.entries) for recording in recordings]
        if header.backward and not all(ran):
            reason = (
                f"side {ran.index(False)} has none"
                if any(ran)
                else "nothing has a gradient; pass --no-backward"
            )
            self.skip(Unchecked("the backward pass", reason, essential=True))
        elif not header.backward and not any(
            item.what == "the backward pass" for item in self.result.unchecked
        ):
            self.skip(Unchecked("the backward pass", "it was not run"))
        elif header.backward and not pair.structure.extra and not pair.structure.reordered:
            slots = [{e.slot for e in recording.role("param_grad")} for recording in recordings]
            if lone := sorted(slots[0] ^ slots[1]):
                names = listed([f"{slot.layer}.{slot.path}" for slot in lone])
                self.skip(
                    Unchecked(f"the gradients of {names}", "only one side computed them", essential=True)
                )
        if header.layers:
            self.skip(Unchecked(f"everything outside --layers {' '.join(header.layers)}", "it was left out"))
        if header.depth is not None:
            self.skip(
                Unchecked(
                    f"layers below --depth {header.depth}", "they were compared as part of their parents"
                )
            )

    def finish(self) -> Result:
        result = self.result
        ordered = sorted(result.findings, key=lambda f: (f.step, PHASES.index(f.phase), f.order, f.rank))
        result.findings = fold(ordered)
        for finding in result.findings:
            finding.allowed = finding.cause in self._allow
        result.coverage = self._compared / self._calls if self._calls else 0.0
        if not self._compared:
            self.skip(
                Unchecked("every layer", "the sides have no selected layer call in common", essential=True)
            )
        if result.findings:
            result.verdict = "diverged"
        elif not any(item.essential for item in result.unchecked):
            result.verdict = "identical" if self._identical else "rounding"
        return result


def _nan_on_both(pair: Pair, entry: Entry) -> bool:
    both = [other.tensor for side in pair.sides if (other := side.entries.get(entry.slot))]
    return len(both) == 2 and all(t.ref and has_nan(pair.store.get(t)) for t in both)


def fold(findings: list[Finding]) -> list[Finding]:
    """Make one finding of all those that one setting explains. The first keeps its place."""
    kept: list[Finding] = []
    heads: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        head = (
            heads.setdefault((finding.setting, finding.cause, finding.side), finding)
            if finding.setting
            else finding
        )
        if head is finding:
            kept.append(finding)
            finding.layers = finding.layers or [finding.layer]
        else:
            head.layers = list(dict.fromkeys([*head.layers, *(finding.layers or [finding.layer])]))
            head.slots = [*head.slots, *finding.slots]
    return kept
