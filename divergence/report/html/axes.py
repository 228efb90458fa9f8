"""One SVG panel. Heights are pixels and widths are shares, so its text keeps its size on any screen."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from divergence.report.html.markup import Markup, tag
from divergence.report.overview import severity

_BOTTOM, _LANE = 22, 22
_COLUMNS = 400


def pooled(length: int) -> list[range]:
    """Which positions share each column. A column shows its worst value, so no culprit is lost."""
    columns = min(length, _COLUMNS)
    return [range(n * length // columns, (n + 1) * length // columns) for n in range(columns)]


def _stride(span: float) -> float:
    """The round number that cuts `span` into five parts at most."""
    unit = 10.0 ** math.floor(math.log10(span / 5))
    return next((unit * n for n in (1, 2, 5) if span <= 5 * unit * n), unit * 10)


def numbered(numbers: Sequence[int]) -> dict[int, str]:
    """Ticks for positions that have these numbers."""
    stride = round(_stride(max(len(numbers), 5)))
    return {n: f"{numbers[n]:,}" for n in range(-numbers[0] % stride, len(numbers), stride)}


@dataclass(frozen=True)
class AxisScale:
    """Logarithmic unless `linear`. Zero, and inf or NaN, get lanes of their own if they occur."""

    ticks: dict[float, str]
    linear: bool
    zero: bool
    nonfinite: bool

    @classmethod
    def of(cls, values: Iterable[float | None], linear: bool = False) -> AxisScale:
        known = [value for value in values if value is not None]
        finite = [value for value in known if math.isfinite(value)]
        linear = linear and all(abs(value) < 1e30 for value in finite)
        places = [v if linear else math.log10(v) for v in finite if linear or v > 0] or [0.0]
        low, high = min(places), max(places)
        if linear:
            stride = _stride(max(high - low, abs(high) / 1000, 1e-30))
        else:
            stride = max(1, math.ceil((high - low) / 7))
        first = math.floor(low / stride)
        marks = [n * stride for n in range(first, max(math.ceil(high / stride), first + 2) + 1)]
        ticks = {at: f"{at:.5g}" if linear else {0: "1", 1: "10"}.get(int(at), f"1e{at}") for at in marks}
        zero = not linear and any(value <= 0 for value in finite)
        return cls(ticks, linear, zero, len(finite) < len(known))


@dataclass(frozen=True)
class Panel:
    scale: AxisScale
    length: int  # how many positions lie side by side
    height: int = 230
    top: int = 12  # room for labels above the highest mark

    @property
    def floor(self) -> int:
        return self.height - _BOTTOM

    def x(self, position: float) -> float:
        """In percent."""
        return round(100 * (position + 0.5) / self.length, 2)

    def _level(self, place: float) -> float:
        top, bottom = self.top + _LANE * self.scale.nonfinite, self.floor - 8 - _LANE * self.scale.zero
        low, high = min(self.scale.ticks), max(self.scale.ticks)
        return round(bottom - (place - low) / (high - low) * (bottom - top), 1)

    def y(self, value: float) -> float:
        if not math.isfinite(value):
            return self.top
        if self.scale.linear:
            return self._level(value)
        return self._level(math.log10(value)) if value > 0 else self.floor - 8

    def line(self, values: Sequence[float | None], class_: str, stepped: bool = False) -> Markup:
        """A missing value breaks the line."""
        path, start = [], "M"
        for span in pooled(len(values)):
            if known := [value for n in span if (value := values[n]) is not None]:
                middle, reach = (span[0] + span[-1]) / 2, len(span) / 2 * stepped
                y = self.y(max(known, key=severity))
                path.append(f"{start}{self.x(middle - reach)} {y}H{self.x(middle + reach)}")
            start = "L" if known else "M"
        stroke = tag("path", d="".join(path), class_=class_)
        return tag("svg", stroke, viewBox=f"0 0 100 {self.height}", preserveAspectRatio="none")

    def mark(self, position: int, value: float, shape: Markup, words: str, row: str | None = None) -> Markup:
        """What charts.js snaps to and reads out. `row` is the id of the table row with the same figures."""
        x, y = f"{self.x(position)}%", self.y(value)
        return tag("svg", tag("title", words), shape, x=x, y=y, class_="mark", data_row=row)

    def draw(self, title: str, ticks: dict[int, str], *marks: Markup) -> Markup:
        scale = self.scale
        lanes = [(self.y(0), "0")] if scale.zero else []
        if scale.nonfinite:
            lanes.append((self.y(math.inf), "inf/NaN"))
        levels = [(self._level(place), label) for place, label in scale.ticks.items()]
        frame = [tag("rect", y=y - 8, width="100%", height=16, class_="lane") for y, _ in lanes]
        frame += [tag("line", x2="100%", y1=y, y2=y, class_="grid") for y, _ in levels]
        frame += [tag("text", label, x=-6, y=y + 4, class_="end") for y, label in lanes + levels]
        for position, label in ticks.items():
            x = f"{self.x(position)}%"
            frame.append(tag("line", x1=x, x2=x, y1=self.floor, y2=self.floor + 5, class_="tick"))
            frame.append(tag("text", label, x=x, y=self.height - 5, class_="middle"))
        picture = tag("svg", *frame, *marks, height=self.height, role="img", aria_label=title, class_="plot")
        return tag("div", tag("h4", title), picture, class_="panel")
