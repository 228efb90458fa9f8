"""What lies below the first screen: findings, layers, outputs and environments."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from divergence.report import advice, catalogue, headline, overview, sides, wording
from divergence.report.html import evidence
from divergence.report.html.markup import Markup, fold, join, left_out, row, table, tag
from divergence.report.text import count, cut, elide, number, severity, tail, whole
from divergence.report.wording import Fact, FindingText
from divergence.trace.result import Finding, Partners, Result, Row

DETAILED = 12  # findings with all their evidence
_OPEN = 3
LISTED = 200
_ROWS, _ROW_BYTES = 3000, 800_000
_STATUSES = ("diverged", "inherited", "unchecked", "rounding", "identical")
_UNBROKEN = re.compile(r"(--allow \w+|(?<![\w-])--[a-z][a-z-]*|\d\.\de-\d+)")


def section(id_: str, title: str, *parts: Markup) -> Markup:
    return tag("section", tag("h2", title), *parts, id=id_) if any(parts) else Markup()


def prose(text: str) -> Markup:
    """A browser would break a line after the hyphen in a flag or an exponent."""
    if isinstance(text, Markup):
        return text
    parts = _UNBROKEN.split(text)
    return join(tag("span", part, class_="whole") if n % 2 else part for n, part in enumerate(parts))


def facts(items: Iterable[Fact]) -> Markup:
    pairs = (
        (tag("dt", f.label), tag("dd", tag("code", prose(cut(f.text, 900))) if f.code else prose(f.text)))
        for f in items
    )
    return tag("dl", *(part for pair in pairs for part in pair))


def code(lines: Sequence[str]) -> Markup:
    button = tag("button", "Copy", type="button", hidden="")
    return tag("div", tag("pre", "\n".join(lines)), button, class_="code") if lines else Markup()


def remedy(told: FindingText) -> Markup:
    more = tag("p", prose(told.remedy.advice), class_="muted") if told.remedy.advice else ""
    return join([tag("p", prose(told.remedy.text)), code(told.remedy.lines), more])


def bullets(items: Sequence[str]) -> Markup:
    if not items:
        return Markup()
    return join(
        [tag("ul", *(tag("li", prose(item)) for item in items[:50])), left_out(len(items) - 50, "items")]
    )


def ranking(result: Result, most: int) -> Markup:
    rows = [
        row(tag("code", tail(wording.layer_name(each.layer), 120)), number(each.effect), number(each.own))
        for each in result.ranking[:most]
    ]
    heading = ["Costliest layers", "Output error from it alone", "Error that it adds"]
    return table(heading, rows) if rows else Markup()


def findings(result: Result, told: Sequence[FindingText], kept: Container[int]) -> Markup:
    """`kept` has the positions in `result.rows` that the table of layers shows."""
    rest = headline.ranked(result)[len(told) :]
    rows = [
        row(
            f"#{one.number}",
            _link(elide(wording.brief(result, one), 200), overview.row_of(result, one), kept),
        )
        for one in (wording.account(result, position) for position in rest[:LISTED])
    ]
    return join([
        *(_finding(result, one, kept, n < _OPEN) for n, one in enumerate(told)),
        table(["", "More findings"], rows) if rows else "", left_out(len(rest) - LISTED, "findings"),
    ])  # fmt: skip


def _link(text: str, position: int | None, kept: Container[int]) -> str:
    return tag("a", text, href=f"#row-{position + 1}") if position is not None and position in kept else text


def _folded_layers(result: Result, names: Sequence[str], kept: Container[int]) -> Markup:
    first = {one.layer: n for n, one in reversed(list(enumerate(result.rows))) if one.status == "diverged"}
    links = (_link(elide(wording.layer_name(name), 120), first.get(name), kept) for name in names[:LISTED])
    listing = tag("ul", *(tag("li", link) for link in links))
    return fold(
        f"{count(len(names), 'layer')} with this cause", listing, left_out(len(names) - LISTED, "layers")
    )


def _finding(result: Result, told: FindingText, kept: Container[int], unfolded: bool) -> Markup:
    finding, items = told.finding, []
    for fact in told.facts:
        if fact.label == "Layers":
            fact = fact._replace(text=_folded_layers(result, finding.layers, kept))
        elif fact.label == "ULP" and finding.difference and finding.difference.ulp:
            fact = fact._replace(text=join([fact.text, "; ", tag("a", _basis(finding), href="#terms")]))
        items.append(fact)
    if (position := overview.row_of(result, told)) is not None and position in kept:
        items.append(Fact("Row", _link(f"row {position + 1} of the table of layers", position, kept)))
    ulp = finding.difference and finding.difference.ulp
    pictures = [
        evidence.histogram(ulp) if ulp else "",
        evidence.heatmap(finding.pattern) if finding.pattern else "",
    ]
    return tag(
        "details",
        tag("summary", tag("b", f"#{told.number} {told.title}"), tag("span", told.cause, class_="chip")),
        facts([*items, Fact("Fix", remedy(told))]),
        tag("div", *pictures, _experiments(result, told), _worst(result, told), class_="pair"),
        id=f"finding-{told.number}", class_="card", open="" if unfolded else None,
    )  # fmt: skip


def _basis(finding: Finding) -> str:
    """Which error a finding's figures describe. The table's ULP are always those of the total error."""
    if finding.cause == "amplified" or advice.is_quantisation(finding):
        return "total error"
    if finding.cause == "tolerance":  # which may be either
        return "the error that breaks the tolerance"
    return "added error, " + ("against float64" if finding.against_float64 else "on the same inputs")


def _experiments(result: Result, told: FindingText) -> Markup:
    tried = advice.experiments(result, told.finding)
    rows = [
        row(
            tag("code", cut(e.switch, 80)), sides.name(result, e.side), number(e.error),
            ("\u2713 " if e.fixed else "") + cut(advice.outcome(e), 160), class_="cure" if e.fixed else None,
        )
        for e in tried[:20]
    ]  # fmt: skip
    listing = table(["Switch", "Side", "Error with it", "Outcome"], rows)
    hidden = left_out(len(tried) - 20, "switches")
    return tag("div", tag("h4", "Experiments"), listing, hidden) if rows else Markup()


def _worst(result: Result, told: FindingText) -> Markup:
    worst = told.finding.pattern.worst[: wording.WORST_VALUES] if told.finding.pattern else ()
    rows = [row(tag("code", str(list(one.index[:12]))), *wording.values(one.values)) for one in worst]
    listing = table(["Index", *wording.value_names(result, told.finding)], rows)
    return tag("div", tag("h4", "Worst elements"), listing) if rows else Markup()


def _paired(pair: Partners | None) -> Markup:
    """The counterpart, above each model's line of source."""
    if pair is None:
        return Markup("-")
    sources = (tag("small", cut(source, 160)) for source in (pair.source, pair.other_source) if source)
    return join([tag("code", tail(pair.other, 120)), f" ({elide(pair.how, 20)})", *sources])


def _layer(position: int, one: Row, partners: dict[str, Partners]) -> Markup:
    ulp = " / ".join(map(whole, (one.ulp.median, one.ulp.p99, one.ulp.max))) if one.ulp else "-"
    return row(
        str(position + 1), tail(wording.layer_name(one.layer, one.call), 120), elide(one.type, 40),
        elide(one.phase, 12), elide(one.status, 12), *map(number, (one.built_up, one.own, one.limit)), ulp,
        *([_paired(partners.get(one.layer))] if partners else []),
        class_=one.status if one.status in _STATUSES[:3] else None, id=f"row-{position + 1}",
    )  # fmt: skip


def kept_rows(result: Result) -> dict[int, Markup]:
    """As many rows as fit: culprits and their neighbours, then those nearest to their limit."""
    rows, partners = result.rows, wording.partners(result)
    near = {n + offset for n, one in enumerate(rows) if one.status == "diverged" for offset in range(-3, 4)}

    def claim(n: int) -> tuple[bool, bool, bool, float]:
        load = severity(rows[n].own) / (rows[n].limit or 1.0)
        return rows[n].status != "diverged", n not in near, rows[n].status != "unchecked", -load

    kept, room = {}, _ROW_BYTES
    for n in sorted(range(len(rows)), key=claim)[:_ROWS]:
        written = _layer(n, rows[n], partners)
        if (room := room - len(written.encode())) < 0:
            break
        kept[n] = written
    return dict(sorted(kept.items()))


def _choice(id_: str, everything: str, options: Iterable[str]) -> Markup:
    choices = (tag("option", option) for option in options)
    return tag("select", tag("option", everything, value=""), *choices, id=id_, aria_label=id_)


def layers(result: Result, kept: dict[int, Markup]) -> Markup:
    if not result.rows:
        return Markup()
    present = {one.status for one in result.rows}
    controls = tag(
        "form",
        tag("input", id="filter", type="search", placeholder="Filter by name or type", aria_label="filter"),
        _choice("pass", "Both passes", ("forward", "backward")),
        _choice("status", "Any status", (status for status in _STATUSES if status in present)),
        tag("output", id="tally", class_="muted"), tag("a", "What the words mean", href="#terms"),
        id="controls", autocomplete="off", hidden="",
    )  # fmt: skip
    heading = ["#", "Layer", "Type", "Pass", "Status", "Total", "Added", "Limit"]
    heading.append("Total ULP: median / p99 / max")
    if result.pairing:
        heading.append(f"Paired with, {sides.at(result, 1)}")
    listing = table(heading, kept.values(), id="rows")
    hidden = left_out(len(result.rows) - len(kept), "rows, those furthest below their limit,")
    return join([controls, listing, hidden])


def terms() -> Markup:
    lines = Path(__file__).with_name("glossary.txt").read_text("utf-8").splitlines()
    pairs = (line.partition(": ") for line in lines)
    return tag("div", facts(Fact(term, meaning) for term, _, meaning in pairs), class_="card")


def entries(result: Result) -> Markup:
    listing = catalogue.table(result)
    return table(listing.heading, (row(*cells) for cells in listing.rows)) if listing.rows else Markup()


def outputs(result: Result) -> Markup:
    rows = [
        row(tag("code", elide(one.name, 80)), overview.effect(one), wording.ulp(one.difference) or "-")
        for one in overview.worst_outputs(result)[:20]
    ]
    hidden = left_out(len(result.outputs) - 20, "outputs")
    return join([table(["Output", "Difference", "ULP"], rows), hidden]) if rows else Markup()


def environments(result: Result) -> Markup:
    settings = sides.table(result)
    rows = []
    for setting in settings[:100]:
        cells = (cut(text, 160) for text in (setting.name, *setting.values))
        rows.append(row(*cells, class_="differs" if setting.differs else None))
    heading = ["Setting", *sides.titles(result)]
    return join([table(heading, rows), left_out(len(settings) - 100, "settings")]) if rows else Markup()
