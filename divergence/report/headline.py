"""The first lines of every report: is anything broken, and where."""

from __future__ import annotations

from typing import NamedTuple

from divergence.report import advice, catalogue, tokens, wording
from divergence.report.text import count, listed, percent, severity
from divergence.report.wording import FindingText
from divergence.terms import Cause
from divergence.trace.result import Result

_A_FAULT = "This is a real fault, not rounding."
_IS_IT_BROKEN: dict[Cause, str] = {
    "inputs": "The sides were given different data. No layer is at fault.",
    "weights": "This is not rounding: the sides have different weights.",
    "mode": "This is not rounding: one side is in train mode.",
    "code": "This is not rounding: the sides compute different things.",
    "random": "This is not rounding: the random numbers differ.",
    "precision": "This is more than rounding: one side computes with too few digits.",
    "overflow": _A_FAULT,
    "kernel": _A_FAULT,
    "nondeterministic": "The same side gives other results from run to run.",
    "amplified": "No layer is wrong, but the model magnifies rounding until it matters.",
}


class Verdict(NamedTuple):
    word: str
    text: str  # what follows the word, before any layer
    tone: str  # good, warning, bad or neutral
    lead: FindingText | None = None  # the finding that matters most
    remark: str = ""
    names_its_layer: bool = True

    @property
    def named(self) -> FindingText | None:
        """The finding whose layer follows the text."""
        return self.lead if self.names_its_layer else None

    @property
    def headline(self) -> str:
        return self.text + (self.named.title if self.named else "")


def ranked(result: Result) -> list[int]:
    """Positions in `findings`, by claim on the reader: real faults, then TF32, then what is allowed.

    Between two checkpoints, the layer that matters most comes first.
    """

    def claim(position: int) -> tuple[bool, bool, float]:
        finding = result.findings[position]
        effect = finding.cost.before if finding.cost and finding.cost.of == "alone" else 0.0
        is_expected = wording.is_tf32(finding) or advice.is_quantisation(finding)
        return finding.allowed, is_expected, -severity(effect)

    return sorted(range(len(result.findings)), key=claim)


def verdict(result: Result) -> Verdict:
    lead = wording.account(result, ranked(result)[0]) if result.findings else None
    if result.verdict == "recorded":
        return _recorded(result, lead)
    if result.checked:
        return _of_a_check(result)
    if lead:
        return _diverged(result, lead)
    missing = [item.what for item in result.unchecked if item.essential]
    if missing or result.verdict not in ("identical", "rounding"):
        text = f"could not check {listed(missing, 2)}" if missing else "the sides could not be compared"
        remark = "This is not agreement: something may be broken."
        return Verdict("Inconclusive", text, "warning", remark=remark)
    calls = count(result.calls, "layer call")
    if result.coverage < 1:
        calls = f"{percent(result.coverage)} of {calls}"
    if not result.header.backward:
        calls += ", forward only"
    if result.header.command == "repeat" and result.verdict == "identical":
        runs = count(result.repeats.runs, "run") if result.repeats else "every run"
        remark = f"Every bit of {calls} was the same. A rare race may need more --runs to show."
        return Verdict("Identical", f"the results are identical in {runs}", "good", remark=remark)
    if result.verdict == "identical":
        return Verdict("Identical", f"the sides agree bit for bit in {calls}", "good")
    bound = f"within {result.tolerance}" if result.tolerance else "to within rounding"
    remark = "Nothing is broken."
    if result.curves and result.curves.control_weight_gap:
        remark += " The gaps below grow from rounding alone."
    elif result.curves:  # from traces, which hold less of most steps
        remark = "No fault was found in what these traces hold of each step."
    return Verdict("Rounding", f"the sides agree {bound} in {calls}", "good", remark=remark)


def _of_a_check(result: Result) -> Verdict:
    if not result.findings:
        word, tone = ("Inconclusive", "warning") if result.exit_status else ("Right", "good")
    elif all(map(wording.is_tf32, result.findings)):
        word, tone = "TF32 only", "warning"
    elif any(each.status == "wrong" for each in result.checked):
        word, tone = "Wrong", "bad"
    else:
        word, tone = "Varies" if any(each.varies for each in result.checked) else "Inexact", "warning"
    return Verdict(word, f"{result.header.sides[1].spec}: {catalogue.summary(result)}", tone)


def _recorded(result: Result, lead: FindingText | None) -> Verdict:
    wrote = f"The trace holds {count(result.calls, 'layer call')} of one side; nothing is compared yet."
    if lead and all(map(wording.is_tf32, result.findings)):
        name = wording.tf32_name(result, lead.finding)
        return Verdict("Recorded", f"{name} only, against float64, starting in ", "warning", lead, wrote)
    if lead:
        return Verdict("Recorded", "wrong against float64: ", "warning", lead, wrote)
    if not result.coverage:
        return Verdict("Recorded", "no layer was checked against float64", "neutral", remark=wrote)
    share = "" if result.coverage >= 1 else f" ({percent(result.coverage)} checked)"
    return Verdict("Recorded", f"no layer is wrong against float64 here{share}", "neutral", remark=wrote)


def _diverged(result: Result, lead: FindingText) -> Verdict:
    found = _expected(result, lead) or _broken(result, lead)
    if not lead.finding.allowed:
        return found
    gap = ", but something essential went unchecked" if result.exit_status else ""
    remark = f"{found.remark} Every finding is allowed{gap} (exit status {result.exit_status})."
    return found._replace(tone="warning", remark=remark.strip())


def _expected(result: Result, lead: FindingText) -> Verdict | None:
    """For differences that are no fault: TF32, quantisation and ties. To say so takes evidence."""
    findings = result.findings
    is_shown = all(f.confirmed for f in findings) and not any(item.essential for item in result.unchecked)
    if all(map(wording.is_tf32, findings)):
        return _only_tf32(result, lead)
    if all(map(advice.is_quantisation, findings)):
        text = "the largest error comes from " if result.ranking else "it starts in "
        remark = "Nothing is broken: each layer loses no more than its bit width explains."
        return Verdict("Quantised", text, "warning", lead, remark if is_shown else "")
    if any(finding.cause != "tie" for finding in findings):
        return None
    if lead.finding.reason == "token_tie":
        remark = "Nothing is broken." if is_shown else ""
        return Verdict("Tie", f"{tokens.summary(result)}.", "warning", lead, remark, names_its_layer=False)
    return Verdict(
        "Tie", "", "warning", lead, "Nothing is broken: both results are valid." if is_shown else ""
    )


def _only_tf32(result: Result, lead: FindingText) -> Verdict:
    marks = [] if wording.tf32_name(result, lead.finding) == "TF32" else ["emulated"]
    if not lead.finding.confirmed:
        marks.append("suspected")
    word, remark = "TF32 only" + (f" ({', '.join(marks)})" if marks else ""), ""
    is_cured = all(any(e.fixed and e.switch == "tf32=off" for e in f.experiments) for f in result.findings)
    if is_cured and not any(item.essential for item in result.unchecked):
        layers = count(len({name for f in result.findings for name in f.layers or [f.layer]}), "layer")
        remark = f"Nothing is broken: TF32, which is faster and less exact, explains it all in {layers}."
    return Verdict(word, "it starts in ", "warning", lead, remark)


def _broken(result: Result, lead: FindingText) -> Verdict:
    remark, first = _IS_IT_BROKEN.get(lead.finding.cause, ""), result.findings[0]
    if lead.number > 1 and (first.allowed or wording.is_tf32(first)):
        what = f"An allowed {first.cause} finding"
        if wording.is_tf32(first):
            what = wording.tf32_name(result, first).replace("emulated", "Emulated")
        remark += f" {what} comes before it, in {wording.layer_name(first.layer)}."
    return Verdict("Diverged", "", "bad", lead, remark.strip())
