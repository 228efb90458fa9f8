"""The pictures of one finding: how large its errors are, and where they lie."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import groupby

from divergence.numerics.pattern import Pattern
from divergence.numerics.ulp import Ulp
from divergence.report.html.axes import AxisScale, Panel
from divergence.report.html.markup import Markup, tag
from divergence.report.text import count, number, severity, whole

_OCTAVES = 66
_CELLS = 48
_SHADES = 8  # equal steps of the logarithm, from the smallest error to the largest


def _distances(bin_: int) -> str:
    return str(bin_) if bin_ < 2 else f"{whole(2 ** (bin_ - 1))} to {whole(2**bin_ - 1)}"


def histogram(ulp: Ulp) -> Markup:
    """Counts are on a logarithmic scale, so that a single wrong element shows."""
    counts = [min(max(n, 0), 10**18) for n in ulp.histogram[:_OCTAVES]]
    if not any(counts):
        return Markup()
    panel = Panel(AxisScale.of([1, *filter(None, counts)]), max(len(counts), 8), 190)
    marks, ticks = [], {}
    for bin_, n in enumerate(counts):
        if n:
            across = {"x": f"{-40 / panel.length:.1f}%", "width": f"{80 / panel.length:.1f}%"}
            bar = tag("rect", height=panel.floor - panel.y(n), class_="bar", **across)
            marks.append(panel.mark(bin_, n, bar, f"{_distances(bin_)} ULP: {count(n, 'element')}"))
        if bin_ % math.ceil(len(counts) / 7) == 0:
            start = 2**bin_ // 2
            ticks[bin_] = str(start) if start < 10_000 else f"{start:.0e}".replace("+0", "").replace("+", "")
    caption = f"Elements by their distance in {ulp.dtype} ULP. Both scales are logarithmic."
    picture = panel.draw("ULP histogram", ticks, *marks)
    return tag("figure", picture, tag("figcaption", caption), class_="histogram")


def _swatch(class_: str, *inner: Markup) -> Markup:
    return tag("svg", tag("path", d="M0 .5h1", class_=class_), *inner, viewBox="0 0 1 1", class_="swatch")


def heatmap(pattern: Pattern) -> Markup:
    grid = [[severity(value) for value in line[:_CELLS]] for line in pattern.heatmap[:_CELLS] if line]
    if not grid:
        return Markup()
    finite = [value for line in grid for value in line if 0 < value < math.inf]
    top = math.log10(max(finite, default=1.0))
    decades = min(max(top - math.log10(min(finite, default=1.0)), 1.0), 8.0)
    if any(math.inf in line for line in grid) and top < 0:  # beside a NaN, mere rounding must look faint
        top, decades = 0.0, min(decades - top, 8.0)

    def shade(value: float) -> str:
        if value <= 0 or value == math.inf:
            return "nonfinite" if value > 0 else "zero"
        return f"shade{min(_SHADES - 1, int((top - math.log10(value)) / decades * _SHADES))}"

    # Each run of equal cells is one stroke, as thick as a row.
    strokes: dict[str, list[str]] = defaultdict(list)
    crosses = []
    for row, line in enumerate(grid):
        column = 0
        for name, run in groupby(map(shade, line)):
            length = len(list(run))
            strokes[name].append(f"M{column} {row}.5h{length}")
            column += length
        crosses += [f"M{n} {row}l1 1m0-1-1 1" for n, value in enumerate(line) if value == math.inf]
    cells = [tag("path", d="".join(path), class_=f"cell {name}") for name, path in strokes.items()]
    picture = tag(
        "svg", *cells, tag("path", d="".join(crosses), class_="cross"), preserveAspectRatio="none",
        viewBox=f"0 0 {max(map(len, grid))} {len(grid)}", role="img", aria_label=pattern.text, class_="map",
    )  # fmt: skip
    ramp = (_swatch(f"cell shade{n}") for n in reversed(range(_SHADES)))
    ends = f"\u2264 {number(10 ** (top - decades))}", number(10 ** min(top, 308))
    keys = [tag("span", ends[0], tag("span", *ramp, class_="ramp"), ends[1])] if finite else []
    keys += [tag("span", _swatch("cell zero"), "0")] if "zero" in strokes else []
    if crosses:
        cross = tag("path", d="M0 0l1 1m0-1-1 1", class_="cross")
        keys.append(tag("span", _swatch("cell nonfinite", cross), "inf or NaN"))
    caption = (
        f"Down: {pattern.axes[0]}. Across: {pattern.axes[1]}. A cell shows its worst element's error, over "
        "that element's size plus the tensor's RMS."
    )
    return tag(
        "figure", tag("h4", "Where the error lies"), picture, tag("div", *keys, class_="legend"),
        tag("figcaption", caption), class_="heatmap",
    )  # fmt: skip
