"""The HTML report: one file that loads nothing, and reads well without colour or scripts."""

from __future__ import annotations

from base64 import b64encode
from hashlib import sha256
from pathlib import Path

from divergence.report import headline, overview, privacy, sides, tokens, wording
from divergence.report.html import charts, sections
from divergence.report.html.markup import Markup, join, tag
from divergence.report.text import count, elide, tail
from divergence.report.wording import Fact, FindingText
from divergence.trace.result import Result

_SIGNS = {"good": "\u2713", "warning": "!", "bad": "\u2715", "neutral": "\u25cf"}
_BELOW_THE_ANSWER = ("Op", "Pattern")  # these wait for the section of findings


def render(result: Result) -> str:
    result = privacy.readable(result)
    verdict = headline.verdict(result)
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


def _page(result: Result, verdict: headline.Verdict) -> list[Markup]:
    told = [wording.account(result, position) for position in headline.ranked(result)[: sections.DETAILED]]
    kept = sections.kept_rows(result)
    parts = [
        ("entries", "Entries", sections.entries(result)),
        ("findings", "Findings", sections.findings(result, told, kept)),
        ("tokens", "Tokens", sections.bullets(tokens.rows(result))),
        ("ranking", "Ranking", sections.ranking(result, sections.LISTED)),
        ("unchecked", "Not checked", sections.bullets(overview.unchecked(result))),
        ("notes", "Notes", sections.bullets(overview.notes(result))),
        ("run", "This run", _run(result)),
        ("outputs", "Outputs", sections.outputs(result)),
        ("layers", "Layers", sections.layers(result, kept)),
        ("terms", "Terms", sections.terms()),
        ("environment", "Environment", sections.environments(result)),
    ]
    links = [tag("a", title, href=f"#{id_}") for id_, title, content in parts if content]
    theme = tag("button", "Light / dark", id="theme", type="button", hidden="")
    plots = [charts.error_by_layer(result, told), charts.training(result)]
    return [
        tag("nav", tag("b", "divergence"), *links, theme),
        _header(result, verdict),
        _answer(result, told) if told else _without_a_finding(result),
        *(plots if told else reversed(plots)),
        *(sections.section(*part) for part in parts),
    ]


def _header(result: Result, verdict: headline.Verdict) -> Markup:
    badge = tag("span", f"{_SIGNS[verdict.tone]} {verdict.word}", class_=f"badge {verdict.tone}")
    lead = verdict.named
    title = [tag("code" if lead.layer else "b", tail(lead.name, 120)), lead.place] if lead else []
    names = [tag("code", elide(title, 100)) for title in sides.titles(result)]
    pair = [names[0], " against ", names[1]] if len(names) > 1 else names
    is_named = any(side.model for side in result.header.sides)
    model = [elide(result.header.model, 80), " \u00b7 "] if result.header.model and not is_named else []
    gaps = tag("a", f"Not checked: {count(len(result.unchecked), 'item')}", href="#unchecked")
    return tag(
        "header",
        tag("h1", badge, " ", verdict.text, *title),
        tag("p", verdict.remark, class_="remark") if verdict.remark else "",
        tag("p", *model, *pair, *([" \u00b7 ", gaps] if result.unchecked else []), class_="muted"),
    )


def _answer(result: Result, told: list[FindingText]) -> Markup:
    """Where, why and how large, beside what to do."""
    lead = told[0]
    why = [fact for fact in overview.answer(result, lead) if fact.label not in _BELOW_THE_ANSWER]
    if result.ranking:
        why.append(Fact("Ranking", sections.ranking(result, 3)))
    what_to_do = [Fact("Fix", sections.remedy(lead))]
    if command := overview.ticket_command(result):
        what_to_do.append(Fact("Next", command, code=True))
    if len(told) > 1:
        more = f", and {len(result.findings) - 2:,} more" if len(result.findings) > 2 else ""
        link = tag("a", f"#{told[1].number}", href=f"#finding-{told[1].number}")
        what_to_do.append(Fact("Also", join([link, f" {elide(wording.brief(result, told[1]), 140)}{more}"])))
    cards = (tag("div", sections.facts(facts), class_="card") for facts in (why, what_to_do))
    return tag("div", *cards, id="answer", class_="pair")


def _without_a_finding(result: Result) -> Markup:
    essential = overview.unchecked(result)[: min(sum(item.essential for item in result.unchecked), 3)]
    facts = [*(Fact("Unchecked", text) for text in essential), *overview.outcome(result)]
    if command := overview.ticket_command(result):
        facts.append(Fact("Next", command, code=True))
    return tag("div", sections.facts(facts), id="answer", class_="card") if facts else Markup()


def _run(result: Result) -> Markup:
    commands = {"Command": result.header.command_line, "Next": overview.ticket_command(result)}
    blocks = [Fact(label, sections.code([command])) for label, command in commands.items() if command]
    return tag("div", sections.facts([*overview.circumstances(result), *blocks]), class_="card")
