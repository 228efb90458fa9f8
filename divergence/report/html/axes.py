"""A logarithmic SVG panel, with lanes of their own for exact zero and for inf or NaN."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from divergence.report.html.markup import Markup, tag
from divergence.report.overview import severity

_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 10, 26, 24
_LANE = 20
_COLUMNS = 240


def pooled(length: int) -> list[range]:
    """Which positions share each column. A column shows its largest value, so no culprit is lost."""
    columns = min(length, _COLUMNS)
    return [range(n * length // columns, (n + 1) * length // columns) for n in range(columns)]


def largest(values: Iterable[float | None]) -> float | None:
    return max(values, key=severity, default=None)


@dataclass(frozen=True)
class Scale:
    low: int
    high: int
    nonfinite: bool

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Scale:
        known = [severity(value) for value in values]
        logs = [math.log10(value) for value in known if 0 < value < math.inf] or [-7.5]
        low = math.floor(min(logs))
        return cls(low, max(math.ceil(max(logs)), low + 2), math.inf in known)


@dataclass(frozen=True)
class Panel:
    scale: Scale
    columns: int
    width: int
    height: int

    @property
    def step(self) -> float:
        return (self.width - _LEFT - _RIGHT) / max(self.columns, 1)

    @property
    def floor(self) -> int:
        return self.height - _BOTTOM

    def x(self, column: float) -> float:
        return round(_LEFT + (column + 0.5) * self.step, 1)

    def _decade(self, exponent: float) -> float:
        top, bottom = _TOP + 18 + _LANE * self.scale.nonfinite, self.floor - _LANE - 4
        share = (exponent - self.scale.low) / (self.scale.high - self.scale.low)
        return round(bottom - share * (bottom - top), 1)

    def y(self, value: float) -> float:
        if severity(value) == math.inf:
            return _TOP + 18
        return self._decade(math.log10(value)) if value > 0 else self.floor - 8

    def line(self, values: Sequence[float | None], class_: str, stepped: bool = False) -> Markup:
        """A missing value breaks the line."""
        path, reach = [], 0.5 if stepped else 0.0
        for n, value in enumerate(values):
            if value is not None:
                start = "L" if n and values[n - 1] is not None else "M"
                path.append(f"{start}{self.x(n - reach)} {self.y(value)}H{self.x(n + reach)}")
        return tag("path", d="".join(path), class_=class_)

    def band(self, column: int, *children: str, class_: str) -> Markup:
        box = {"x": self.x(column - 0.5), "y": _TOP, "width": self.step, "height": self.floor - _TOP}
        return tag("rect", *children, class_=class_, **box)

    def _lane(self, y: float, label: str) -> list[Markup]:
        box = {"x": _LEFT, "y": y - 8, "width": self.width - _LEFT - _RIGHT, "height": 16}
        return [tag("rect", class_="lane", **box), tag("text", label, x=_LEFT - 6, y=y + 4, class_="end")]

    def draw(self, title: str, ends: tuple[str, str], marks: Iterable[Markup]) -> Markup:
        scale, right = self.scale, self.width - _RIGHT
        frame = self._lane(self.y(0), "0") + (
            self._lane(self.y(math.inf), "inf/NaN") if scale.nonfinite else []
        )
        for exponent in range(scale.high, scale.low - 1, -math.ceil((scale.high - scale.low) / 7)):
            y = self._decade(exponent)
            frame.append(tag("path", d=f"M{_LEFT} {y}H{right}", class_="grid"))
            frame.append(
                tag(
                    "text",
                    {0: "1", 1: "10"}.get(exponent, f"1e{exponent}"),
                    x=_LEFT - 6,
                    y=y + 4,
                    class_="end",
                )
            )
        frame.append(tag("text", title, x=_LEFT, y=14, class_="title"))
        frame.append(tag("text", ends[0], x=_LEFT, y=self.height - 7))
        frame.append(tag("text", ends[1], x=right, y=self.height - 7, class_="end"))
        return tag(
            "svg", *frame, *marks, viewBox=f"0 0 {self.width} {self.height}", role="img", aria_label=title
        )
