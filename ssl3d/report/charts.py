"""Sheets of small line charts, laid out for the page to draw as SVG, in which labels stay text."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from matplotlib.ticker import EngFormatter, MaxNLocator

from ssl3d.report.intervals import Sample

LEFT, RIGHT, TOP, BOTTOM = 38, 288, 8, 168
Curve = Mapping[float, Sample]


class Line(NamedTuple):
    label: str
    curve: Curve
    is_control: bool = False


class Mark(NamedTuple):
    """A point in the chart's own coordinates, with the ends of one deviation."""

    x: float
    y: float
    low: float
    high: float
    text: str


@dataclass(frozen=True)
class Sheet:
    """Charts that share their colours and their vertical axis."""

    title: str
    across: str
    charts: Mapping[str, list[Line]]
    logarithmic: bool = False
    scale: float = 100

    @cached_property
    def styles(self) -> dict[str, str]:
        """The classes of each label in the style sheet."""
        lines = [line for lines in self.charts.values() for line in lines]
        trained = sorted({line.label for line in lines if not line.is_control})
        controls = sorted({line.label for line in lines if line.is_control})
        styles = {label: f"colour{index % 8} dash{index // 8 % 3}" for index, label in enumerate(trained)}
        return styles | {label: f"control dash{1 + index % 2}" for index, label in enumerate(controls)}

    @cached_property
    def _levels(self) -> list[float]:
        samples = [x for lines in self.charts.values() for line in lines for x in line.curve.values()]
        ends = [self.scale * (x.mean + side * (x.deviation or 0)) for x in samples for side in (-1, 1)]
        low, high = min(ends) - self.scale / 1000, max(ends) + self.scale / 1000
        if all(0 <= x.mean <= 1 for x in samples):  # A deviation can reach where no score can.
            low, high = max(low, 0), min(high, self.scale)
        return list(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(low, high))

    def _y(self, value: float) -> float:
        low, high = self._levels[0], self._levels[-1]
        return _place(min(max(value, low), high), low, high, BOTTOM, TOP)

    def y_ticks(self) -> list[tuple[float, str]]:
        return [(self._y(level), f"{level:g}") for level in self._levels]

    def _x(self, lines: list[Line]) -> Callable[[float], float]:
        warp: Callable[[float], float] = math.log if self.logarithmic else float
        places = [warp(x) for line in lines for x in line.curve]
        return lambda x: _place(warp(x), min(places), max(places), LEFT + 8, RIGHT - 8)

    def x_ticks(self, lines: list[Line]) -> list[tuple[float, str]]:
        """Return ticks at measured values, as many as there is room for."""
        place, short = self._x(lines), EngFormatter(sep="")
        ticks: list[tuple[float, str]] = []
        for x in sorted({x for line in lines for x in line.curve}, reverse=True):
            if not ticks or ticks[-1][0] - place(x) > 32:
                ticks.append((place(x), short.format_eng(float(f"{x:.3g}"))))
        return ticks

    def marks(self, lines: list[Line]) -> list[tuple[Line, list[Mark]]]:
        place = self._x(lines)

        def mark(x: float, sample: Sample) -> Mark:
            mean, reach = self.scale * sample.mean, self.scale * (sample.deviation or 0)
            text = f"{mean:.3g} at {x:,.10g}, n={sample.seeds}"
            return Mark(place(x), self._y(mean), self._y(mean - reach), self._y(mean + reach), text)

        return [(line, [mark(x, line.curve[x]) for x in sorted(line.curve)]) for line in lines]


def _place(value: float, low: float, high: float, start: float, end: float) -> float:
    return round(start + (end - start) * ((value - low) / (high - low) if high > low else 0.5), 1)
