"""Line charts in SVG, with one line for each run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10
from xml.etree.ElementTree import Element

import numpy as np

from mstrain.report.markup import run_class, tag
from mstrain.report.runs import Points

WIDTH, HEIGHT = 480, 270
LEFT, RIGHT, TOP, BOTTOM = 58, 462, 10, 230
MOST_POINTS, MOST_DOTS = 400, 40
LOGARITHMIC_FROM = 100
"""Values that span this factor get a logarithmic axis."""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """Return how far along the axis the value lies, from 0 to 1."""
        return ((log10(value) if self.logarithmic else value) - self.low) / (self.high - self.low)


def linear_axis(values: Sequence[float], whole: bool = False) -> Axis:
    """Put ticks at 1, 2 or 5 times a power of ten. A count's axis ends where its values do."""
    low, high = min(values), max(values)
    if high - low <= 1e-9 * abs(high) + 1e-30:
        margin = 1 if whole else abs(high) / 10 + 1e-30 * (high != 0) or 1
        low, high = low - margin, high + margin
    rough = max((high - low) / 5, 1 if whole else 0)
    power = 10.0 ** floor(log10(rough))
    step = next(power * each for each in (1, 2, 5, 10, 20) if power * each >= rough)
    if not whole:
        low, high = floor(low / step + 1e-6) * step, ceil(high / step - 1e-6) * step
    counts = range(ceil(low / step - 1e-6), floor(high / step + 1e-6) + 1)
    return Axis(low, high, [count * step for count in counts])


def logarithmic_axis(values: Sequence[float]) -> Axis:
    low, high = log10(min(values)), log10(max(values))
    powers = range(ceil(low), floor(high) + 1, ceil((high - low) / 6))
    return Axis(low, high, [10.0**power for power in powers], logarithmic=True)


def thinned(points: Points) -> Points:
    """Average neighbouring points if there are more than a chart can show."""
    if len(points) <= MOST_POINTS:
        return points
    means = (part.mean(axis=0) for part in np.array_split(np.array(points), MOST_POINTS))
    return [(float(x), float(y)) for x, y in means]


def chart(
    title: str,
    x_name: str,
    lines: Sequence[tuple[str, Points]],
    shown: Callable[[float], str],
    may_be_logarithmic: bool,
) -> Element:
    """Draw a line chart. `lines` has each run's name and points, and at least one point."""
    averaged = any(len(points) > MOST_POINTS for _, points in lines)
    lines = [(name, thinned(points)) for name, points in lines]
    xs, ys = zip(*(point for _, points in lines for point in points), strict=True)
    wide = may_be_logarithmic and min(ys) > 0 and max(ys) >= LOGARITHMIC_FROM * min(ys)
    across, up = linear_axis(xs, whole=True), logarithmic_axis(ys) if wide else linear_axis(ys)

    def left(x: float) -> float:
        return round(LEFT + across.share(x) * (RIGHT - LEFT), 1)

    def top(y: float) -> float:
        return round(BOTTOM - up.share(y) * (BOTTOM - TOP), 1)

    svg = tag("svg", viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=title)
    for y in up.ticks:
        svg.append(tag("line", x1=LEFT, x2=RIGHT, y1=top(y), y2=top(y)))
        svg.append(tag("text", shown(y), x=LEFT - 6, y=top(y) + 4, text_anchor="end"))
    for x in across.ticks:
        svg.append(tag("text", f"{x:,.0f}", x=left(x), y=BOTTOM + 17, text_anchor="middle"))
    svg.append(tag("text", x_name, x=(LEFT + RIGHT) / 2, y=HEIGHT - 5, text_anchor="middle"))
    for position, (name, points) in enumerate(lines):
        path = " ".join(f"{left(x)},{top(y)}" for x, y in points)
        line = tag(
            "g", tag("polyline", tag("title", name), points=path), class_=run_class(position)
        )
        for x, y in points if len(points) <= MOST_DOTS else ():
            tip = tag("title", f"{name}: {shown(y)} at {x_name} {x:,.0f}")
            line.append(tag("circle", tip, cx=left(x), cy=top(y), r=2.5))
        svg.append(line)
    remarks = ["logarithmic"] * wide + [f"neighbouring {x_name}s averaged"] * averaged
    return tag("figure", tag("figcaption", title, " ", tag("small", ", ".join(remarks))), svg)
