"""Where things go in the site's plots. templates/plots.html draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from advbench.base.numbers import format_eps
from advbench.publishing.standings import Entry

WIDTH, HEIGHT = 480, 330
LEFT, RIGHT, TOP, BOTTOM = 48, 462, 14, 284
MOST_LABELS, LONGEST_LABEL = 30, 26
MOST_CURVES = 8
_LETTER_WIDTH, _LINE_HEIGHT = 7.2, 14


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` onto pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    ticks: Mapping[float, str]

    @classmethod
    def of_percentages(cls, low: float, high: float, start: float, end: float) -> "Axis":
        step = next(step for step in (1, 2, 5, 10, 20) if (high - low) / step <= 6)
        first, last = max(0, math.ceil(low / step) - 1), min(100 // step, math.floor(high / step) + 1)
        return cls(first * step, last * step, start, end, {k * step: str(k * step) for k in range(first, last + 1)})

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)


class Label(NamedTuple):
    text: str
    x: float
    y: float
    width: float

    def distance(self, point: tuple[float, float]) -> float:
        """A reader takes a label for that of the nearest point."""
        return math.hypot(max(self.x - point[0], 0, point[0] - self.x - self.width), self.y - point[1])

    def collides(self, other: "Label") -> bool:
        across = self.x < other.x + other.width and other.x < self.x + self.width
        return across and abs(self.y - other.y) < _LINE_HEIGHT


class Scatter:
    """Clean against worst-case accuracy. The leading entries are named, where their names find room."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        cleans = [entry.mean("clean") for entry in entries]
        lows, highs = zip(*(entry.interval for entry in entries), strict=True)
        self.x = Axis.of_percentages(min(cleans), max(cleans), LEFT, RIGHT)
        self.y = Axis.of_percentages(min(lows), max(highs), BOTTOM, TOP)
        self.points = [(self.x(entry.mean("clean")), self.y(entry.mean("worst"))) for entry in entries]
        taken = [Label("", x - 4, y, 8) for x, y in self.points]
        self.labels: dict[int, Label] = {}
        for place, (entry, (x, y)) in enumerate(zip(entries[:MOST_LABELS], self.points, strict=False)):
            text = entry.name if len(entry.name) <= LONGEST_LABEL else entry.name[: LONGEST_LABEL - 1] + "…"
            width = _LETTER_WIDTH * len(text)
            spots = (Label(text, at, y + rise, width) for rise in (0, -15, 15) for at in (x + 9, x - 9 - width))
            inside = (spot for spot in spots if LEFT <= spot.x <= WIDTH - width and TOP - 6 <= spot.y <= BOTTOM)
            free = (spot for spot in inside if not any(map(spot.collides, taken)))
            if label := next((spot for spot in free if min(self.points, key=spot.distance) == (x, y)), None):
                taken.append(label)
                self.labels[place] = label


class Curves:
    """Worst-case accuracy against the radius. `lines` holds each name with its accuracy at each radius."""

    def __init__(self, lines: Sequence[tuple[str, Mapping[float, float]]]) -> None:
        self.lines = [(name, sorted(points.items())) for name, points in lines[:MOST_CURVES]]
        self.left_out = len(lines) - len(self.lines)
        radii = sorted({eps for _, points in self.lines for eps, _ in points})
        ticks: dict[float, str] = {}
        for eps in radii:
            if not ticks or eps - max(ticks) > (radii[-1] - radii[0]) / 10:
                ticks[eps] = format_eps(eps)
        self.x = Axis(radii[0], radii[-1], LEFT + 10, RIGHT - 10, ticks)
        self.y = Axis.of_percentages(0, max(worst for _, points in self.lines for _, worst in points), BOTTOM, TOP)

    @classmethod
    def of_radii(cls, lines: Sequence[tuple[str, np.ndarray]], total: int) -> "Curves":
        """From each image's smallest break, as far as a round radius that breaks nearly all of them."""
        far = max(float(np.quantile(np.append(radii[np.isfinite(radii)], 0), 0.95)) for _, radii in lines) or 1
        unit = 10 ** math.floor(math.log10(far / 5))
        step = unit * next(each for each in (1, 2, 5, 10) if 5 * each * unit >= far)
        grid = np.linspace(0, step * math.ceil(far / step), 61).tolist()
        plot = cls([(name, {eps: 100 * float((radii > eps).mean()) for eps in grid}) for name, radii in lines])
        plot.x = replace(plot.x, ticks={k * step: f"{k * step:.3g}" for k in range(math.ceil(far / step) + 1)})
        plot.left_out = total - len(lines)
        return plot


class TrainingCurve:
    """The monitor's accuracies after each epoch, and the loss as a share of its largest value."""

    def __init__(self, history: Sequence[Mapping[str, Any]]) -> None:
        most = max(abs(epoch["loss"]) for epoch in history) or 1
        series = {
            "clean": ("clean", 100),
            "PGD-7": ("many_steps", 100),
            f"loss, as % of {most:.3g}": ("loss", 100 / most),
        }
        self.lines = [
            (name, [(epoch["number"], max(0, scale * epoch[field])) for epoch in history])
            for name, (field, scale) in series.items()
        ]
        last = history[-1]["number"]
        self.x = Axis(0, last, LEFT, RIGHT, {each: str(each) for each in range(0, last + 1, math.ceil(last / 10))})
        self.y = Axis.of_percentages(0, 100, BOTTOM, TOP)
