"""What the analyses' figures share. matplotlib and pandas are imported only for their types."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from advbench import format_eps

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, FigureBase
    from pandas import DataFrame

MARKERS = "ovs^DP"


def percent(fraction: float) -> float:
    return round(100 * fraction, 4)


def setting(table: "DataFrame") -> str:
    """The data, the threat and the number of images, for a title."""
    first = table.iloc[0]
    threat = f"{first['norm']} {format_eps(first['eps'])}" if table["eps"].nunique() == 1 else first["norm"]
    return f"{first['dataset']}, {threat}, {first['n']:,} images"


def by_model(table: "DataFrame") -> Iterator[tuple[str, "DataFrame", dict[str, Any]]]:
    """Each model's name and rows, with a colour and a marker of its own."""
    for place, (name, rows) in enumerate(table.groupby("model", sort=False)):
        yield str(name), rows, {"color": f"C{place % 10}", "marker": MARKERS[place % len(MARKERS)], "markersize": 4}


def sections(figure: "Figure", table: "DataFrame", width: float, height: float) -> Iterator[tuple[Any, "DataFrame"]]:
    """A titled part of the figure for each model, one below the other."""
    models = list(by_model(table))
    figure.set_size_inches(width, height * len(models))
    for part, (name, rows, _) in zip(figure.subfigures(len(models), squeeze=False).flat, models, strict=True):
        part.suptitle(f"{name}: {setting(rows)}" if "n" in rows else name)
        yield part, rows


def panels(figure: "FigureBase", count: int, columns: int) -> list["Axes"]:
    grid = math.ceil(count / columns), min(count, columns)
    return [figure.add_subplot(*grid, place + 1) for place in range(count)]


def legend(figure: "Figure", axes: "Axes") -> None:
    # The names are passed by hand, because matplotlib otherwise hides those that start with an underscore.
    lines = axes.get_lines()
    names = [str(line.get_label()) for line in lines]
    # An inch holds about 13 letters, and a line's sample takes the room of 7.
    fitting = int(13 * figure.get_figwidth() / (7 + max(map(len, names))))
    figure.legend(lines, names, loc="outside lower center", ncols=min(3, max(1, fitting)), frameon=False)


def centred(index: int, size: int) -> int:
    """A frequency in −size/2 … size/2 − 1."""
    return (index + size // 2) % size - size // 2


def heat_map(axes: "Axes", rows: "DataFrame", column: str, **options: Any) -> Any:
    """One cell for each frequency, with zero in the centre."""
    cells = rows.pivot(index="vertical", columns="horizontal", values=column)
    left, right, top, bottom = (edge for ticks in (cells.columns, cells.index) for edge in _edges(ticks))
    axes.locator_params(integer=True, nbins=4)
    return axes.imshow(cells.to_numpy(float), extent=(left, right, bottom, top), interpolation="nearest", **options)


def _edges(ticks: Any) -> tuple[float, float]:
    half = (ticks[-1] - ticks[0]) / (len(ticks) - 1) / 2 if len(ticks) > 1 else 0.5
    return ticks[0] - half, ticks[-1] + half


def as_number(text: Any) -> float:
    """An option's value as a number, or NaN."""
    try:
        return float(Fraction(str(text)))
    except (ValueError, ZeroDivisionError):
        return math.nan
