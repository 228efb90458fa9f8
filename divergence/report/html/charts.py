"""The charts of a whole result: error by layer, and the gaps between two trainings."""

from __future__ import annotations

from collections.abc import Sequence

from divergence.report import overview, wording
from divergence.report.html.axes import Panel, Scale, largest, pooled
from divergence.report.html.markup import Markup, tag
from divergence.report.text import count, elide, number
from divergence.report.wording import Account
from divergence.trace.result import Curves, Result, Row

_WIDTH, _HEIGHT = 1120, 270
_LABELLED = 3  # findings named in the chart


def _diamond(x: float, y: float, size: float = 6) -> Markup:
    return tag("path", d=f"M{x} {y - size:.1f}l{size} {size}-{size} {size}-{size}-{size}z", class_="fault")


def _triangle(x: float, y: float, size: float = 6) -> Markup:
    return tag("path", d=f"M{x} {y - size:.1f}l{size} {1.7 * size:.1f}h-{2 * size}z", class_="fault tf32")


_KEYS = {
    "built": tag("path", d="M1 7H25", class_="built"),
    "own": tag("circle", cx=13, cy=7, r=3.5, class_="own"),
    "limit": tag("path", d="M1 7H25", class_="limit"),
    "fault": _diamond(13, 7),
    "tf32": _triangle(13, 7),
}


def _figure(panels: Sequence[Markup], legend: dict[str, str], caption: str, id_: str) -> Markup:
    keys = (tag("span", tag("svg", _KEYS[key], viewBox="0 0 26 14"), text) for key, text in legend.items())
    return tag(
        "figure", tag("div", *keys, class_="legend"), tag("div", *panels, class_="panels"),
        tag("figcaption", caption), id=id_, class_="card chart",
    )  # fmt: skip


def error_by_layer(result: Result, told: Sequence[Account]) -> Markup:
    """`told` has the findings to point out, the most important first."""
    phases = [phase for phase in ("forward", "backward") if any(row.phase == phase for row in result.rows)]
    if not phases:
        return Markup()
    # `repeat` and a user's tolerance do not go by the rounding limit.
    limited = result.header.command != "repeat" and not result.tolerance
    scale = Scale.of(
        v for row in result.rows for v in (row.built_up, row.own, row.limit if limited else None)
    )
    culprits = [(one, at) for one in told[:_LABELLED] if (at := overview.row_of(result, one)) is not None]
    panels = []
    for phase in phases:
        places = [n for n, row in enumerate(result.rows) if row.phase == phase]
        named = [(one, places.index(at)) for one, at in culprits if at in places]
        rows = [result.rows[n] for n in places]
        panels.append(
            _pass(
                result,
                rows,
                named,
                Panel(scale, len(pooled(len(rows))), _WIDTH // len(phases), _HEIGHT),
                limited,
            )
        )
    legend = {"built": "built up: both sides run free", "own": "own error: same inputs on both sides"}
    if result.header.command == "diff":  # two traces cannot be run again on the same inputs
        legend["own"] = "own error: the worse side against float64"
    legend |= {"limit": "rounding limit"} if limited else {}
    for finding in result.findings:
        legend |= (
            {"tf32": wording.tf32_name(result, finding)}
            if wording.is_tf32(finding)
            else {"fault": "diverged"}
        )
    caption = f"Relative error of each layer call in the order of execution{overview.at_step(result)}."
    caption += " Only a layer's own error is held to the limit." if limited else ""
    caption += " Point at a call for its figures."
    return _figure(panels, legend, caption, "chart")


def _only_tf32(result: Result) -> set[str]:
    """The layers that TF32 alone explains. They get a quieter mark than real faults."""
    blamed: dict[bool, set[str]] = {True: set(), False: set()}
    for finding in result.findings:
        blamed[wording.is_tf32(finding)].update([finding.layer, *finding.layers])
    return blamed[True] - blamed[False]


def _tip(row: Row, others: int) -> str:
    figures = f"own {number(row.own)}, built up {number(row.built_up)}, limit {number(row.limit)}"
    among = f"\nthe worst of {others} calls" if others > 1 else ""
    return f"{elide(wording.layer_name(row.layer, row.call), 80)}: {elide(row.status, 12)}\n{figures}{among}"


def _pass(
    result: Result, rows: list[Row], named: list[tuple[Account, int]], panel: Panel, limited: bool
) -> Markup:
    spans = pooled(len(rows))
    groups = [rows[span.start : span.stop] for span in spans]
    quiet = _only_tf32(result)

    def claim(row: Row) -> tuple[bool, bool, float]:
        return row.status == "diverged", row.layer not in quiet, overview.severity(row.own)

    worst = [max(group, key=claim) for group in groups]
    marks = [panel.line([row.limit or None for row in worst], "limit", stepped=True)] if limited else []
    marks.append(panel.line([largest(row.built_up for row in group) for group in groups], "built"))
    radius, heights = min(3.5, max(1.5, panel.step / 2.5)), {}
    for n, row in enumerate(worst):
        if row.status == "diverged":
            heights[n] = panel.y((row.built_up or 0.0) if row.own is None else row.own)
        elif row.own is not None:
            marks.append(tag("circle", cx=panel.x(n), cy=panel.y(row.own), r=radius, class_="own"))
    size = 6 if len(heights) < 20 else 4
    marks += [
        (_triangle if worst[n].layer in quiet else _diamond)(panel.x(n), y, size) for n, y in heights.items()
    ]
    for level, (one, position) in enumerate(named):
        column = next(n for n, span in enumerate(spans) if position in span)
        marks.append(_callout(result, one, panel, panel.x(column), heights[column], 34 + 24 * level))
    marks += [
        panel.band(n, tag("title", _tip(row, len(groups[n]))), class_="hover") for n, row in enumerate(worst)
    ]
    first, last = (elide(wording.layer_name(row.layer), 30) for row in (rows[0], rows[-1]))
    return panel.draw(f"{rows[0].phase.capitalize()}, {count(len(rows), 'call')}", (first, last), marks)


def _callout(result: Result, told: Account, panel: Panel, x: float, y: float, height: float) -> Markup:
    leftwards, tf32 = x > panel.width / 2, wording.is_tf32(told.finding)
    what = wording.tf32_name(result, told.finding) if tf32 else told.finding.cause
    label = f"#{told.number} {elide(told.name, 26)}: {elide(what, 16)}"
    return tag(
        "g",
        tag("path", d=f"M{x} {min(y, height - 10)}V{panel.floor}", class_="pin"),
        tag("circle", cx=x, cy=y, r=10, class_="ring"),
        tag("text", label, x=x + (-8 if leftwards else 8), y=height, class_="culprit" + " end" * leftwards),
        class_="tf32" if tf32 else None,
    )


def training(curves: Curves) -> Markup:
    both = overview.series(curves)
    panels = []
    for one in both:
        spans = pooled(len(one.values))
        panel = Panel(Scale.of([*one.values, *one.control]), len(spans), _WIDTH // len(both), 220)
        control, gap = (
            [largest(values[s.start : s.stop]) for s in spans] for values in (one.control, one.values)
        )
        first, last = (curves.steps[0], curves.steps[-1]) if curves.steps else (0, len(one.values) - 1)
        title = f"{one.name.capitalize()}: {overview.growth(one.values)}"
        marks = [panel.line(control, "limit"), panel.line(gap, "built")]
        panels.append(panel.draw(title, (f"step {first}", f"step {last}"), marks))
    legend, caption = {"built": "between the sides"}, "How far apart the two trainings are at each step."
    if any(one.control for one in both):
        legend["limit"] = "rounding control: the same training with rounding noise in every op"
        caption += " The control shows what rounding alone grows to."
    return _figure(panels, legend, caption, "curves") if panels else Markup()
