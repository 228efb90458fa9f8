"""The charts of a whole result: error by layer, and two trainings step by step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest

from divergence.numerics.limits import Limit
from divergence.report import advice, overview, sides, wording
from divergence.report.html.axes import AxisScale, Panel, numbered, pooled
from divergence.report.html.markup import Markup, fold, join, left_out, row, table, tag
from divergence.report.text import count, elide, number, severity, tail
from divergence.report.wording import FindingText
from divergence.trace.result import Curves, Finding, Result, Row

_LABELLED = 3  # findings named in the chart
_LABEL = 16  # pixels for each of their names
_STEPS = 2000  # in the table of a training
_SHAPES = {
    "own": tag("circle", r=3.5, class_="own"),
    "dot": tag("circle", r=1.5, class_="dot"),
    "fault": tag("path", d="M0-6l6 6-6 6-6-6z", class_="fault"),
    "tf32": tag("path", d="M0-6l6 10h-12z", class_="fault tf32"),
}


def _figure(panels: Sequence[Markup], legend: dict[str, str], caption: str, id_: str) -> Markup:
    """A key of the legend is a shape, or else the class of a line."""
    keys = []
    for key, text in legend.items():
        sample = _SHAPES.get(key) or tag("path", d="M-12 0H12", class_=key)
        keys.append(tag("span", tag("svg", sample, viewBox="-13 -7 26 14"), text))
    return tag(
        "figure", tag("div", *keys, class_="legend"), tag("div", *panels, class_="panels"),
        tag("figcaption", caption), id=id_, class_="card chart",
    )  # fmt: skip


def error_by_layer(result: Result, told: Sequence[FindingText]) -> Markup:
    """`told` has the findings to point out, the most important first."""
    # `repeat` and a user's tolerance do not go by the rounding limit.
    limited = result.header.command != "repeat" and not result.tolerance
    scale = AxisScale.of(v for r in result.rows for v in (r.built_up, r.own, r.limit if limited else None))
    panels, told = [], told[:_LABELLED]
    for phase in ("forward", "backward"):
        places = [n for n, one in enumerate(result.rows) if one.phase == phase]
        if len(places) > 1:  # a model that is compiled whole is one call, which makes no curve
            panel = Panel(scale, len(places), top=12 + _LABEL * len(told))
            panels.append(_pass(result, places, told, panel, limited))
    legend = {"built": "total error so far", "own": "error that the layer adds"}
    if result.header.command == "diff":  # two traces cannot be run again on the same inputs
        legend["own"] = "error that the layer adds, on the worse side against float64"
    legend |= {"limit": "rounding limit"} if limited else {}
    for finding in result.findings:
        expected = _expected_as(result, finding)
        legend["tf32" if expected else "fault"] = expected or "diverged"
    caption = f"Relative error of each layer call, by its row in the table{overview.at_step(result)}."
    caption += " Only the error that a layer adds is held to the limit." if limited else ""
    return _figure(panels, legend, caption, "chart") if panels else Markup()


def _expected_as(result: Result, finding: Finding) -> str | None:
    """The name of a loss that was asked for. It gets a quieter mark than a real fault."""
    if wording.is_tf32(finding):
        return wording.tf32_name(result, finding)
    return "quantised" if advice.is_quantisation(finding) else None


def _only_expected(result: Result) -> set[str]:
    """The layers that have no other finding."""
    expected, faulty = set[str](), set[str]()
    for finding in result.findings:
        (expected if _expected_as(result, finding) else faulty).update([finding.layer, *finding.layers])
    return expected - faulty


def _error(call: Row) -> float:
    """Other weights or another mode add no error against float64, so there the total shows the fault."""
    is_only_rounding = (call.own or 0.0) <= Limit.nominal("float32").rel
    if call.own is None or (call.status == "diverged" and is_only_rounding):
        return call.built_up or 0.0
    return call.own


def _pass(
    result: Result, places: list[int], told: Sequence[FindingText], panel: Panel, limited: bool
) -> Markup:
    """`places` are the pass's positions in `result.rows`."""
    rows, quiet = [result.rows[n] for n in places], _only_expected(result)
    named = {places.index(at): one for one in told if (at := overview.row_of(result, one)) in places}

    def claim(n: int) -> tuple[bool, bool, bool, float]:
        call = rows[n]
        return n in named, call.status == "diverged", call.layer not in quiet, severity(call.own)

    marks = [panel.line([call.limit or None for call in rows], "limit", stepped=True)] if limited else []
    marks.append(panel.line([call.built_up for call in rows], "built"))
    for span in pooled(len(rows)):
        call = rows[n := max(span, key=claim)]
        if call.status == "diverged":
            shape = "tf32" if call.layer in quiet else "fault"
        elif call.own is not None or call.built_up is not None:
            shape = "dot" if call.own is None else "own"
        else:
            continue
        name = elide(wording.layer_name(call.layer, call.call), 120)
        words = f"{name}, {call.phase}: {elide(call.status, 12)}; adds {number(call.own)}, "
        words += f"total {number(call.built_up)}, limit {number(call.limit)}"
        words += f" (the worst of {len(span)} calls)" if len(span) > 1 else ""
        marks.append(panel.mark(n, _error(call), _SHAPES[shape], words, f"row-{places[n] + 1}"))
    for level, (n, one) in enumerate(named.items()):
        marks.append(_callout(result, one, panel, panel.x(n), panel.y(_error(rows[n])), 12 + _LABEL * level))
    title = f"{rows[0].phase.capitalize()}, {count(len(rows), 'call')}"
    return panel.draw(title, numbered([place + 1 for place in places]), *marks)


def _callout(result: Result, told: FindingText, panel: Panel, x: float, y: float, height: float) -> Markup:
    expected = _expected_as(result, told.finding)
    what = expected or told.finding.cause
    name = tag("tspan", f"{tail(told.name, 40)}: ", class_="wide")
    anchor = "start" if x < 33 else "middle" if x < 67 else "end"
    label = tag("text", f"#{told.number} ", name, elide(what, 16), y=height, class_=f"culprit {anchor}")
    return tag(
        "svg", tag("path", d=f"M0 {min(y, height + 4)}V{panel.floor}", class_="pin"),
        tag("circle", cy=y, r=10, class_="ring"), tag("a", label, href=f"#finding-{told.number}"),
        x=f"{x}%", class_="tf32" if expected else None,
    )  # fmt: skip


def training(result: Result) -> Markup:
    """The losses and the gaps, then the same figures as a table."""
    curves = result.curves or Curves()
    losses = {f"loss {sides.at(result, n)}": values for n, values in enumerate(curves.losses) if any(values)}
    columns = {name: ["-" if v is None else f"{v:.7g}" for v in values] for name, values in losses.items()}
    plots = [("Loss", *curves.losses)] if losses else []
    for name, gap, control in overview.series(curves):
        plots.append((f"{name.capitalize()}: {overview.growth(gap)}", gap, control))
        columns[name] = list(map(number, gap))
        columns |= {f"simulated {name}": list(map(number, control))} if control else {}
    if not (figures := list(zip_longest(*columns.values(), fillvalue="-"))):
        return Markup()
    steps = curves.steps if len(curves.steps) == len(figures) else range(len(figures))

    panels = []
    for title, first, second in plots:
        # Losses may be negative, and seldom span the decades that a logarithmic scale needs.
        finite = [v for v in [*first, *second] if v is not None and math.isfinite(v)] or [0.0]
        linear = title == "Loss" and not 0 < 100 * min(finite) < max(finite)
        panel = Panel(AxisScale.of([*first, *second], linear), len(steps), 190)
        marks = [panel.line(second, "second" if title == "Loss" else "limit"), panel.line(first, "built")]
        for span in pooled(len(first)):
            if known := {n: value for n in span if (value := first[n]) is not None}:
                n = max(known, key=lambda n: severity(known[n]))
                words = f"step {steps[n]}: " + ", ".join(map(" ".join, zip(columns, figures[n])))
                marks.append(panel.mark(n, known[n], _SHAPES["dot"], words, f"step-{n}"))
        panels.append(panel.draw(title, numbered(steps), *marks))

    legend = {"built": "gap between the sides"}
    if losses:
        legend["built"] = f"loss {sides.at(result, 0)}, or the gap between the sides"
        legend["second"] = f"loss {sides.at(result, 1)}"
    caption = "The two trainings, by step."
    if curves.control_loss_gap or curves.control_weight_gap:
        legend["limit"] = "simulated rounding"
        caption += " Simulated rounding is the same training with rounding noise in every op."
    rows = [row(str(steps[n]), *cells, id=f"step-{n}") for n, cells in enumerate(figures[:_STEPS])]
    listing = table([name[0].upper() + name[1:] for name in ("step", *columns)], rows, id="steps")
    listing = fold("Figures for each step", listing, left_out(len(figures) - _STEPS, "steps"))
    return join([_figure(panels, legend, caption, "curves"), tag("div", listing, class_="card chart")])
