"""What lies below the first screen: findings, layers, outputs and environments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from divergence.report import advice, overview, sides, wording
from divergence.report.html import evidence
from divergence.report.html.markup import Markup, join, left_out, row, table, tag
from divergence.report.text import cut, elide, listed, number, whole
from divergence.report.wording import Account, Fact
from divergence.trace.result import Result, Row

DETAILED = 12  # findings with all their evidence
_OPEN = 3
_LISTED = 200
_ROWS, _ROW_BYTES = 3000, 800_000
_STATUSES = ("diverged", "inherited", "unchecked", "rounding", "identical")


def section(id_: str, title: str, *parts: Markup) -> Markup:
    return tag("section", tag("h2", title), *parts, id=id_) if any(parts) else Markup()


def facts(items: Iterable[Fact]) -> Markup:
    pairs = (
        (tag("dt", f.label), tag("dd", tag("code", cut(f.text, 900)) if f.code else f.text)) for f in items
    )
    return tag("dl", *(part for pair in pairs for part in pair))


def code(lines: Sequence[str]) -> Markup:
    button = tag("button", "Copy", type="button", hidden="")
    return tag("div", tag("pre", "\n".join(lines)), button, class_="code") if lines else Markup()


def remedy(told: Account) -> Markup:
    more = tag("p", told.remedy.advice, class_="muted") if told.remedy.advice else ""
    return join([tag("p", told.remedy.text), code(told.remedy.lines), more])


def bullets(items: Sequence[str]) -> Markup:
    if not items:
        return Markup()
    return join([tag("ul", *(tag("li", item) for item in items[:50])), left_out(len(items) - 50, "items")])


def findings(result: Result, told: Sequence[Account]) -> Markup:
    rest = overview.ranked(result)[len(told) :]
    briefs = [wording.account(result, position) for position in rest[:_LISTED]]
    rows = [row(f"#{one.number}", elide(wording.brief(result, one), 200)) for one in briefs]
    return join([
        *(_finding(result, one, n < _OPEN) for n, one in enumerate(told)),
        table(["", "More findings"], rows) if rows else "", left_out(len(rest) - _LISTED, "findings"),
    ])  # fmt: skip


def _finding(result: Result, told: Account, unfolded: bool) -> Markup:
    finding = told.finding
    every = listed([elide(wording.layer_name(name), 60) for name in finding.layers], 80)
    items = [fact._replace(text=every) if fact.label == "Layers" else fact for fact in told.facts]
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


def _experiments(result: Result, told: Account) -> Markup:
    tried = advice.experiments(result, told.finding)
    rows = [
        row(
            tag("code", cut(e.switch, 80)), str(e.side), number(e.error),
            ("\u2713 " if e.fixed else "") + cut(advice.outcome(e), 160), class_="cure" if e.fixed else None,
        )
        for e in tried[:20]
    ]  # fmt: skip
    listing = table(["Switch", "Side", "Error left", "Outcome"], rows)
    return (
        tag("div", tag("h4", "Experiments"), listing, left_out(len(tried) - 20, "switches"))
        if rows
        else Markup()
    )


def _worst(result: Result, told: Account) -> Markup:
    worst = told.finding.pattern.worst[: wording.WORST_VALUES] if told.finding.pattern else ()
    rows = [row(tag("code", str(list(one.index[:12]))), *wording.values(one.values)) for one in worst]
    listing = table(["Index", *wording.value_names(result, told.finding)], rows)
    return tag("div", tag("h4", "Worst elements"), listing) if rows else Markup()


def _layer(position: int, one: Row) -> Markup:
    ulp = [whole(n) for n in (one.ulp.median, one.ulp.p99, one.ulp.max)] if one.ulp else ["-"] * 3
    return row(
        str(position + 1), elide(wording.layer_name(one.layer, one.call), 120), elide(one.type, 40),
        elide(one.phase, 12), elide(one.status, 12), *map(number, (one.built_up, one.own, one.limit)), *ulp,
        class_=one.status if one.status in _STATUSES[:3] else None,
    )  # fmt: skip


def _kept(rows: list[Row]) -> list[Markup]:
    """As many rows as fit: culprits and their neighbours, then those nearest to their limit."""
    near = {n + offset for n, one in enumerate(rows) if one.status == "diverged" for offset in range(-3, 4)}

    def claim(n: int) -> tuple[bool, bool, bool, float]:
        load = overview.severity(rows[n].own) / (rows[n].limit or 1.0)
        return rows[n].status != "diverged", n not in near, rows[n].status != "unchecked", -load

    kept, room = {}, _ROW_BYTES
    for n in sorted(range(len(rows)), key=claim)[:_ROWS]:
        written = _layer(n, rows[n])
        if (room := room - len(written.encode())) < 0:
            break
        kept[n] = written
    return [kept[n] for n in sorted(kept)]


def _choice(id_: str, everything: str, options: Iterable[str]) -> Markup:
    choices = (tag("option", option) for option in options)
    return tag("select", tag("option", everything, value=""), *choices, id=id_, aria_label=id_)


def layers(result: Result) -> Markup:
    if not result.rows:
        return Markup()
    kept, present = _kept(result.rows), {one.status for one in result.rows}
    controls = tag(
        "div",
        tag("input", id="filter", type="search", placeholder="Filter by name or type", aria_label="filter"),
        _choice("pass", "Both passes", ("forward", "backward")),
        _choice("status", "Any status", (status for status in _STATUSES if status in present)),
        tag("output", id="matches", class_="muted"),
        id="controls", hidden="",
    )  # fmt: skip
    heading = ["#", "Layer", "Type", "Pass", "Status", "Built up", "Own", "Limit", "ULP median", "p99", "max"]
    hidden = left_out(len(result.rows) - len(kept), "rows, those furthest below their limit,")
    return join([controls, table(heading, kept, id="rows"), hidden])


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
        rows.append(row("\u2260 differs", *cells, class_="differs") if setting.differs else row("", *cells))
    heading = ["", "Setting", *(f"Side {n}: {sides.title(s)}" for n, s in enumerate(sides.distinct(result)))]
    return join([table(heading, rows), left_out(len(settings) - 100, "settings")]) if rows else Markup()
