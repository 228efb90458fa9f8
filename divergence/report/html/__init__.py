"""The HTML report: one file that loads nothing, and reads well without colour or scripts."""

from __future__ import annotations

from base64 import b64encode
from hashlib import sha256
from pathlib import Path

from divergence.report import overview, privacy, sides, tokens, wording
from divergence.report.html import charts, sections
from divergence.report.html.markup import Markup, join, tag
from divergence.report.text import count, elide, number, percent, whole
from divergence.report.wording import Account
from divergence.trace.result import Curves, Result

_SIGNS = {"good": "\u2713", "warning": "!", "bad": "\u2715", "neutral": "\u25cf"}
_Tile = tuple[str, str, str]  # what it is, the figure, and what to hold it against


def render(result: Result) -> str:
    result = privacy.readable(result)
    verdict = overview.verdict(result)
    style, script = (
        _assets("page.css", "charts.css", "tables.css"),
        _assets("page.js", "charts.js", "rows.js"),
    )
    digest = b64encode(sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("title", f"{verdict.word}: {verdict.headline}"),
        tag("style", Markup(style)),
    )
    body = tag("body", tag("main", *_page(result, verdict)), tag("script", Markup(script)))
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _assets(*names: str) -> str:
    return "\n".join(Path(__file__).with_name(name).read_text("utf-8") for name in names)


def _page(result: Result, verdict: overview.Verdict) -> list[Markup]:
    told = [wording.account(result, position) for position in overview.ranked(result)[: sections.DETAILED]]
    kept = sections.kept_rows(result.rows)
    parts = [
        ("entries", "Entries", sections.entries(result)),
        ("findings", "Findings", sections.findings(result, told, kept)),
        ("tokens", "Tokens", sections.bullets(tokens.rows(result))),
        ("ranking", "Ranking", sections.bullets(overview.ranking(result))),
        ("unchecked", "Not checked", sections.bullets(overview.unchecked(result))),
        ("notes", "Notes", sections.bullets(overview.notes(result))),
        ("run", "This run", _run(result)),
        ("outputs", "Outputs", sections.outputs(result)),
        ("layers", "Layers", sections.layers(result, kept)),
        ("pairing", "Pairing", sections.bullets(overview.pairing(result))),
        ("terms", "Terms", sections.terms()),
        ("environment", "Environment", sections.environments(result)),
    ]
    links = [tag("a", title, href=f"#{id_}") for id_, title, content in parts if content]
    theme = tag("button", "Light / dark", id="theme", type="button", hidden="")
    plots = [charts.error_by_layer(result, told), charts.training(result.curves or Curves())]
    return [
        tag("nav", tag("b", "divergence"), *links, theme),
        _header(result, verdict),
        tag("div", *map(_tile, _tiles(result, verdict.lead)), class_="tiles"),
        _answer(result, told) if told else Markup(),
        *(plots if told else reversed(plots)),
        *(sections.section(*part) for part in parts),
    ]


def _header(result: Result, verdict: overview.Verdict) -> Markup:
    badge = tag("span", f"{_SIGNS[verdict.tone]} {verdict.word}", class_=f"badge {verdict.tone}")
    lead, shown = verdict.lead, sides.distinct(result)
    title = [tag("code" if lead.finding.layer else "b", elide(lead.name, 90)), lead.place] if lead else []
    names = [tag("code", elide(sides.title(side), 80)) for side in shown]
    pair = ["Side 0 ", names[0], " against side 1 ", names[1]] if len(names) > 1 else names
    model = [elide(result.header.model, 80), " \u00b7 "] if result.header.model else []
    estimates = " Figures from sketches are estimates." if result.estimated else ""
    gaps = tag("a", f"Not checked: {count(len(result.unchecked), 'item')}.", href="#unchecked")
    remarks = [f". {verdict.remark}{estimates} ", gaps if result.unchecked else ""]
    heading = tag("h1", badge, " ", verdict.text, *title)
    return tag("header", heading, tag("p", *model, *pair, *remarks, class_="muted"))


def _answer(result: Result, told: list[Account]) -> Markup:
    lead = told[0]
    why = [fact for fact in lead.facts if fact.label in ("Cause", "Source", "Wrong")]
    why.sort(key=lambda fact: fact.label != "Cause")
    if len(told) > 1:
        more = f", and {len(result.findings) - 2:,} more" if len(result.findings) > 2 else ""
        link = tag("a", f"#{told[1].number}", href=f"#finding-{told[1].number}")
        why.append(wording.Fact("Also", join([link, f" {elide(wording.brief(result, told[1]), 140)}{more}"])))
    return tag(
        "div", tag("div", sections.facts(why), class_="card"),
        tag("div", sections.facts([wording.Fact("Fix", sections.remedy(lead))]), class_="card"),
        id="answer", class_="pair",
    )  # fmt: skip


def _tile(tile: _Tile) -> Markup:
    label, figure, note = tile
    return tag("div", tag("span", label), tag("strong", figure), tag("span", elide(note, 80)), class_="card")


def _tiles(result: Result, lead: Account | None) -> list[_Tile]:
    """The four most telling figures that this result has."""
    tiles: list[_Tile] = []
    finding = lead and lead.finding
    if repeats := result.repeats:
        tiles.append(("Distinct outcomes", f"{repeats.outcomes:,}", f"in {count(repeats.runs, 'run')}"))
    if finding and (difference := finding.difference) and finding.cause != "tie":
        label = "Error against float64" if finding.against_float64 else "Relative error"
        note = f"rounding limit {number(finding.limit.rel)}" if finding.limit else finding.tensor
        tiles.append((label + " (estimated)" * difference.estimated, wording.relative(difference), note))
        if (ulp := difference.ulp) and not difference.nonfinite:
            note = f"p99 {whole(ulp.p99)}, max {whole(ulp.max)}"
            tiles.append((f"Median ULP in {elide(ulp.dtype, 16)}", whole(ulp.median), note))
    for output in overview.worst_outputs(result)[:1]:
        label = f"Output error{overview.at_step(result)}" + " (estimated)" * output.difference.estimated
        tiles.append((label, wording.relative(output.difference), overview.changed(output) or output.name))
    if finding and finding.cost and (share := wording.removed(finding)) is not None:
        note = f"{number(finding.cost.after)} is left once it is repaired"
        tiles.append((f"Share of the error in the {finding.cost.of}", percent(share), note))
    if row := overview.closest(result):
        tiles.append(("Own error nearest its limit", number(row.own), f"limit {number(row.limit)}"))
    checked = "checked against float64" if result.verdict == "recorded" else "compared"
    tiles.append(("Layer calls", f"{result.calls:,}", f"{percent(result.coverage)} {checked}"))
    gaps = count(len(result.unchecked), "item")
    tiles.append(("Findings", f"{len(result.findings):,}", f"{gaps} not checked"))
    return tiles[:4]


def _run(result: Result) -> Markup:
    commands = {"Command": result.header.command_line, "Next": overview.ticket_command(result)}
    blocks = [wording.Fact(label, sections.code([command])) for label, command in commands.items() if command]
    return tag("div", sections.facts([*overview.facts(result), *blocks]), class_="card")
