"""The words for a result as a whole: its verdict, what was run, and what to do next."""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from divergence.report import advice, catalogue, sides, tokens, wording
from divergence.report.text import count, elide, listed, number, percent
from divergence.report.wording import Account, Fact
from divergence.terms import Slot
from divergence.trace.files import launch_name
from divergence.trace.result import Curves, Effect, Result, Row


class Verdict(NamedTuple):
    word: str
    text: str  # what follows the word, unless a layer does
    tone: str  # good, warning, bad or neutral
    lead: Account | None = None  # the finding that matters most
    remark: str = ""

    @property
    def headline(self) -> str:
        return self.text + (self.lead.title if self.lead else "")


class Series(NamedTuple):
    name: str
    values: list[float | None]
    control: list[float | None]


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
        return Verdict("Inconclusive", text, "warning", remark="This is not agreement (exit status 2).")
    calls = count(result.calls, "layer call")
    if result.coverage < 1:
        calls = f"{percent(result.coverage)} of {calls}"
    if result.header.command == "repeat" and result.verdict == "identical":
        runs = count(result.repeats.runs, "run") if result.repeats else "every run"
        remark = f"Every bit of {calls} was the same. A rare race may need more --runs to show."
        return Verdict("Identical", f"the results are identical in {runs}", "good", remark=remark)
    if result.verdict == "identical":
        return Verdict("Identical", f"the sides agree bit for bit in {calls}", "good")
    bound = f"within {result.tolerance}" if result.tolerance else "to within rounding"
    remark = "No layer is at fault; the gaps below grow from rounding alone." if result.curves else ""
    if result.curves and not result.curves.control_weight_gap:  # from traces, whose light steps say less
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


def _recorded(result: Result, lead: Account | None) -> Verdict:
    wrote = f"The trace holds {count(result.calls, 'layer call')} of one side; nothing is compared yet."
    if lead and all(map(wording.is_tf32, result.findings)):
        name = wording.tf32_name(result, lead.finding)
        return Verdict("Recorded", f"{name} only, against float64, first in ", "warning", lead, wrote)
    if lead:
        return Verdict("Recorded", "wrong against float64: ", "warning", lead, wrote)
    if not result.coverage:
        return Verdict("Recorded", "no layer was checked against float64", "neutral", remark=wrote)
    share = "" if result.coverage >= 1 else f" ({percent(result.coverage)} checked)"
    return Verdict("Recorded", f"no layer is wrong against float64 here{share}", "neutral", remark=wrote)


def _diverged(result: Result, lead: Account) -> Verdict:
    remarks = []
    if lead.finding.allowed:
        status = result.exit_status
        gap = ", but something essential went unchecked" if status else ""
        remarks.append(f"Every finding is allowed{gap} (exit status {status}).")
    if all(map(wording.is_tf32, result.findings)):
        emulated = wording.tf32_name(result, lead.finding) != "TF32"
        marks = ["emulated"] * emulated + ["suspected"] * (not lead.finding.confirmed)
        word = "TF32 only" + (f" ({', '.join(marks)})" if marks else "")
        if all(any(e.fixed and e.switch == "tf32=off" for e in f.experiments) for f in result.findings):
            layers = count(len({name for f in result.findings for name in f.layers or [f.layer]}), "layer")
            accept = "" if lead.finding.allowed else " To accept it: --allow precision"
            remarks.insert(0, f"In {layers}, with no other fault.{accept}")
        return Verdict(word, "first in ", "warning", lead, " ".join(remarks))
    first = result.findings[0]
    if lead.number > 1 and (first.allowed or wording.is_tf32(first)):
        what = (
            wording.tf32_name(result, first)
            if wording.is_tf32(first)
            else f"an allowed {first.cause} finding"
        )
        remarks.append(f"This stands behind {what}, which starts in {wording.layer_name(first.layer)}.")
    tone = "warning" if lead.finding.allowed else "bad"
    return Verdict("Diverged", "", tone, lead, " ".join(remarks))


def changed(output: Effect) -> str:
    if output.changed is None or output.predictions is None:
        return ""
    return f"{output.changed:,} of {count(output.predictions, 'prediction')} changed"


def effect(output: Effect) -> str:
    return ", ".join(filter(None, [wording.amount(output.difference), changed(output)]))


def _is_cache(output: Effect) -> bool:
    return Slot("", 0, "output", output.name).is_carried


def worst_outputs(result: Result) -> list[Effect]:
    """A model's cache comes after its answers."""

    def order(output: Effect) -> tuple[bool, bool, float, bool]:
        return not output.changed, _is_cache(output), -output.difference.rel, output.difference.identical

    return sorted(result.outputs, key=order)


def _outputs(result: Result) -> str:
    outputs = worst_outputs(result)
    outputs = [output for output in outputs if not _is_cache(output)] or outputs
    if not outputs:
        return ""
    among = f" in {outputs[0].name} (worst of {len(outputs):,})" if len(outputs) > 1 else ""
    return effect(outputs[0]) + among + at_step(result)


def at_step(result: Result) -> str:
    """Of many steps, the rows and outputs are those of the first with a finding, else with a difference."""
    has_one = result.shown_step or (result.curves and (result.findings or result.first_bits))
    return f", at step {result.shown_step}" if has_one else ""


def _followed(result: Result) -> str:
    if (followed := result.followed) is None or followed.steps <= followed.by_layer:
        return ""
    text = f"{followed.steps:,} followed to the end, {followed.by_layer:,} of them by layer"
    if result.findings or result.verdict == "inconclusive":
        return text
    held = [f"the {kind} up to step {step:,}" for kind, step in followed.held_until.items()]
    return f"{text}; the numbers held together" + (f": {', '.join(held)}" if held else " throughout")


def _runs(result: Result) -> str:
    if (repeats := result.repeats) is None:
        return ""
    outcomes = count(repeats.outcomes, "distinct outcome") if repeats.outcomes > 1 else "one outcome"
    return f"{outcomes} in {count(repeats.runs, 'run')}, {repeats.fresh:,} of them in a fresh process"


def _spread(result: Result) -> str:
    if result.repeats is None or (spread := result.repeats.spread) is None:
        return ""
    return wording.amount(spread) + (f"; ULP {wording.ulp(spread)}" if spread.ulp else "")


def _first_bits(result: Result) -> str:
    if (place := result.first_bits) is None or (result.findings and not result.curves and not place.step):
        return ""
    step = f"step {place.step}, " if place.step or result.curves else ""
    return f"first differ in {wording.layer_name(place.layer)}, {step}{wording.pass_name(place.phase)}"


def closest(result: Result) -> Row | None:
    """Where a healthy model comes nearest to being called diverged."""
    loads = [(row.own / row.limit, n) for n, row in enumerate(result.rows) if row.own and row.limit]
    return result.rows[max(loads)[1]] if loads and not result.findings else None


def _closest(result: Result) -> str:
    if (row := closest(result)) is None:
        return ""
    where = f"{wording.layer_name(row.layer, row.call)}, {row.phase}"
    return f"own error {number(row.own)}, limit {number(row.limit)}, in {where}"


def ranking(result: Result) -> list[str]:
    """Each layer in which two models differ, with what it alone does to the outputs."""
    return [
        f"{wording.layer_name(each.layer)} "
        + (f"(own error {number(each.own)})" if each.effect is None else f"({number(each.effect)})")
        for each in result.ranking
    ]


def pairing(result: Result) -> list[str]:
    return [f"{each.layer} = {each.other} ({each.how})" for each in result.pairing]


def _pairing(result: Result) -> str:
    if not result.pairing:
        return ""
    renamed = [f"{each.layer}={each.other}" for each in result.pairing if each.layer != each.other]
    named = f"{count(len(result.pairing) - len(renamed), 'layer')} by name"
    return f"{named}, and {listed(renamed, 3)}; correct it with --pair" if renamed else named


def _mode(result: Result) -> str:
    header = result.header
    words = [{True: "train mode", False: "eval mode", None: "its own mode"}[header.train]]
    words.append("forward and backward" if header.backward else "forward only")
    if header.generate:
        words.append(f"up to {count(header.generate, 'new token')}")
    if header.training:
        words.append(f"{header.training.get('steps')} steps of {header.training.get('optimizer')}")
    return ", ".join(words)


def facts(result: Result) -> list[Fact]:
    """What holds for the whole result, the outcome before the circumstances."""
    shown, repeats = sides.distinct(result), result.repeats
    lacking = listed(repeats.no_deterministic_version, 8) if repeats else ""
    differences = [f"{s.name} {' vs '.join(s.values)}" for s in sides.unstated_differences(result)]
    numbered = [f"{n}: {sides.title(side)}" for n, side in enumerate(shown)]
    found = [
        Fact("Runs", _runs(result)),
        Fact("Spread", _spread(result)),
        Fact("No cure", lacking and f"these have no deterministic version: {lacking}"),
        Fact("Tokens", tokens.summary(result)),
        Fact("Outputs", _outputs(result)),
        Fact("Steps", _followed(result)),
        Fact("Settings", "" if result.findings else sides.changed_settings(result, result.changed_settings)),
        Fact("Ranking", listed(ranking(result), 6)),
        Fact("Pairing", _pairing(result)),
        Fact("Bits", _first_bits(result)),
        Fact("Closest", _closest(result) or catalogue.nearest(result)),
        Fact("Estimate", "figures from sketches are estimates, not exact" if result.estimated else ""),
        Fact("Side", sides.title(shown[0])) if len(shown) == 1 else Fact("Sides", "  vs  ".join(numbered)),
        Fact("Differs", listed(differences, 6)),
        Fact("Batch", result.header.batch),
        Fact("Model", f"{result.header.model}; {_mode(result)}".removeprefix("; ")),
    ]
    return [fact for fact in found if fact.text]


def notes(result: Result) -> list[str]:
    return list(dict.fromkeys([*result.notes, *result.header.notes]))


def unchecked(result: Result, cells: int = 500) -> list[str]:
    """The essential items first. `cells` bounds what each is, to leave room for why."""
    items = sorted(result.unchecked, key=lambda item: not item.essential)
    return [f"{elide(i.what, cells)}{' (essential)' if i.essential else ''}: {i.reason}" for i in items]


def series(curves: Curves) -> list[Series]:
    both = [
        Series("loss gap", curves.loss_gap, curves.control_loss_gap),
        Series("weight gap", curves.weight_gap, curves.control_weight_gap),
    ]
    return [one for one in both if any(value is not None for value in one.values)]


def growth(values: list[float | None]) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return "not measured"
    peak = max(known, key=severity)
    return f"{number(known[0])} to {number(known[-1])}" + (
        f", peak {number(peak)}" if peak > 1.1 * known[-1] else ""
    )


def severity(value: float | None) -> float:
    """A key by which NaN is the worst of all, and a missing value the least."""
    return -1.0 if value is None else math.inf if math.isnan(value) else value


def row_of(result: Result, told: Account) -> int | None:
    """The position in `rows` of the call that a finding blames."""
    finding = told.finding
    place = finding.layer, finding.call, "forward" if finding.phase == "setup" else finding.phase
    rows = enumerate(result.rows)
    return next((n for n, r in rows if (r.layer, r.call, r.phase) == place and r.status == "diverged"), None)


def neighbours(result: Result, told: Account, reach: int) -> list[Row]:
    if (position := row_of(result, told)) is None:
        return []
    near = result.rows[max(0, position - reach) : position + reach + 1]
    return [row for row in near if row.phase == result.rows[position].phase]


def next_command(result: Result, quote: Callable[[str], str] = shlex.quote) -> str | None:
    # A stored command is quoted afresh and must be one of ours: the file may be a stranger's.
    with suppress(ValueError):
        if (words := shlex.split(result.next_command or ""))[:1] == ["divergence"]:
            return " ".join(map(quote, words))
    if not result.path:
        return None
    is_a_rank = result.verdict == "recorded" and result.header.world_size > 1
    path = str(launch_name(Path(result.path), result.header.rank)) if is_a_rank else result.path
    file = quote(f"./{path}" if path.startswith("-") else path)
    if result.verdict == "recorded":
        if result.header.command == "run":
            return f"divergence diff {file} OTHER.h5"
        return f"divergence compare MODEL --against {file}"
    lead = result.findings[ranked(result)[0]] if result.findings else None
    has_operands = lead and lead.op and lead.op.operands and all(each.ref for each in lead.op.operands)
    if lead and (lead.graph or has_operands) and not wording.is_tf32(lead):
        return f"divergence repro {file} -o repro"
    return f"divergence report {file} --html report.html"


def ticket_command(result: Result) -> str | None:
    """The next command, unless it only makes a report: the reader has one."""
    command = next_command(result)
    return None if command and command.startswith("divergence report ") else command
