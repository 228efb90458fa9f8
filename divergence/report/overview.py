"""The words for a result as a whole: its outputs, what was run, and what to do next."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from divergence.report import catalogue, sides, tokens, wording
from divergence.report.headline import ranked
from divergence.report.text import count, listed, number, severity
from divergence.report.wording import Fact, FindingText
from divergence.terms import Slot
from divergence.trace.files import launch_name
from divergence.trace.result import Curves, Effect, Ranked, Result, Row


class Series(NamedTuple):
    name: str
    values: list[float | None]
    control: list[float | None]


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
    if not outputs or result.generation:  # those are one step's, which would mislead beside the tokens
        return ""
    if result.verdict == "inconclusive" and outputs[0].difference.identical:  # they may be equal NaN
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
    layer = wording.layer_name(place.layer)
    return f"the sides start to differ in {layer}, {step}{wording.pass_name(place.phase)}"


def closest(result: Result) -> Row | None:
    """Where a healthy model comes nearest to being called diverged."""
    loads = [(row.own / row.limit, n) for n, row in enumerate(result.rows) if row.own and row.limit]
    return result.rows[max(loads)[1]] if loads and not result.findings else None


def _closest(result: Result) -> str:
    if (row := closest(result)) is None:
        return ""
    where = f"{wording.layer_name(row.layer, row.call)}, {row.phase}"
    return f"nearest to its limit is {where}: it adds {number(row.own)}, and may add {number(row.limit)}"


def ranking(result: Result) -> list[str]:
    """Each layer in which two models differ, with what it alone does to the outputs."""
    return [_ranked_layer(place, each) for place, each in enumerate(result.ranking, 1)]


def _ranked_layer(place: int, ranked: Ranked) -> str:
    start = f"{place}. {wording.layer_name(ranked.layer)}"
    if ranked.effect is None:
        return f"{start} adds an error of {number(ranked.own)}"
    return f"{start} alone moves the outputs by {number(ranked.effect)}"


def _pairing(result: Result) -> str:
    if not result.pairing:
        return ""
    renamed = [f"{each.layer}={each.other}" for each in result.pairing if each.layer != each.other]
    text = count(len(result.pairing), "pair") + " of layers"
    return f"{text}, such as {renamed[0]}; --all lists them, and --pair corrects one" if renamed else ""


def _mode(result: Result) -> str:
    header = result.header
    words = [{True: "train mode", False: "eval mode", None: "its own mode"}[header.train]]
    words.append("forward and backward" if header.backward else "forward only")
    if header.generate:
        words.append(f"up to {count(header.generate, 'new token')}")
    if header.training:
        words.append(f"{header.training.get('steps')} steps of {header.training.get('optimizer')}")
    return ", ".join(words)


def outcome(result: Result) -> list[Fact]:
    """How far apart the sides end up."""
    lacking = listed(result.repeats.no_deterministic_version, 8) if result.repeats else ""
    found = [
        Fact("Runs", _runs(result)),
        Fact("Spread", _spread(result)),
        Fact("No cure", lacking and f"these have no deterministic version: {lacking}"),
        Fact("Tokens", tokens.summary(result)),
        Fact("Outputs", _outputs(result)),
        Fact("Steps", _followed(result)),
        Fact("Settings", "" if result.findings else sides.changed_settings(result, result.changed_settings)),
        Fact("Estimate", "figures from sketches are estimates, not exact" if result.estimated else ""),
    ]
    return [fact for fact in found if fact.text]


def circumstances(result: Result) -> list[Fact]:
    """What was compared, and how."""
    titles = sides.titles(result)
    differences = [f"{s.name} {' vs '.join(s.values)}" for s in sides.unstated_differences(result)]
    found = [
        Fact("Side" if len(titles) == 1 else "Sides", "  vs  ".join(titles)),
        Fact("Differs", listed(differences, 6)),
        Fact("Pairing", _pairing(result)),
        Fact("Batch", result.header.batch),
        Fact("Model", f"{result.header.model}; {_mode(result)}".removeprefix("; ")),
        Fact("Bits", _first_bits(result)),
        Fact("Margin", _closest(result) or catalogue.nearest(result)),
    ]
    return [fact for fact in found if fact.text]


def answer(result: Result, lead: FindingText) -> list[Fact]:
    """After the headline of a finding: where, why and how large. It repeats nothing."""
    said = {"Tokens"} if lead.finding.reason == "token_tie" else set()
    entry = [Fact("Entry", lead.title)] if result.checked else []  # the headline only counts those
    return [*entry, *lead.facts, *(fact for fact in outcome(result) if fact.label not in said)]


def notes(result: Result) -> list[str]:
    return list(dict.fromkeys([*result.notes, *result.header.notes]))


def unchecked(result: Result) -> list[str]:
    """The essential items first: those leave the comparison inconclusive."""
    items = sorted(result.unchecked, key=lambda item: not item.essential)
    return [f"{i.what}{' (essential)' if i.essential else ''}: {i.reason}" for i in items]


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


def row_of(result: Result, told: FindingText) -> int | None:
    """The position in `rows` of the call that a finding blames."""
    finding = told.finding
    place = told.layer, finding.call, "forward" if finding.phase == "setup" else finding.phase
    rows = enumerate(result.rows)
    return next((n for n, r in rows if (r.layer, r.call, r.phase) == place and r.status == "diverged"), None)


def neighbours(result: Result, told: FindingText, reach: int) -> list[Row]:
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


def ticket_command(result: Result, quote: Callable[[str], str] = shlex.quote) -> str | None:
    """The next command, unless it only makes a report: the reader has one."""
    command = next_command(result, quote)
    return None if command and command.startswith("divergence report ") else command
