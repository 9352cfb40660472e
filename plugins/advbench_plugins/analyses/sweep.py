"""The PhaseAT paper's Figure 4 and Table 6: a board's rows against the options that vary between them."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from advbench import Analysis, AnalyzedModel, require, run
from advbench_plugins.analyses.drawing import MARKERS, as_number, legend, panels, setting

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


def _settings(analyzed: AnalyzedModel) -> dict[str, str]:
    pairs = analyzed.experiment.request.set if analyzed.experiment else ()
    return dict(pair.rpartition("=")[::2] for pair in pairs)


def _swept(table: "DataFrame") -> list[str]:
    """The columns of the options that take several values, and of the radius if that does."""
    return [name for name in table.columns if (name == "eps" or name.startswith("set:")) and table[name].nunique() > 1]


class Sweep(Analysis):
    """Runs each value of `--set NAME.option=A,B,C` or of `--eps`, and plots the rows against it."""

    name = "sweep"
    compares = True
    takes_attacks = True

    def check(self, models: Sequence[AnalyzedModel]) -> None:
        values = {pair for each in models for pair in [*_settings(each).items(), ("eps", str(each.threat.eps))]}
        require(
            len(values) > len(dict(values)),
            "Nothing is swept. Give several values, as in --set phaseat.heads=1,2,3,5 or --eps 2/255,4/255.",
        )

    def measure(self, analyzed: AnalyzedModel) -> Iterator[dict[str, Any]]:
        assert analyzed.experiment is not None
        done = run(analyzed.experiment.request)
        for error in done.failures.values():
            raise error
        options = {f"set:{name}": value for name, value in _settings(analyzed).items()}
        for row in done.rows:
            if math.isclose(row["eps"], analyzed.threat.eps):
                yield options | row

    def summarize(self, table: "DataFrame") -> "DataFrame":
        return table[["model", "clean", "worst", "worst_low", "worst_high", "flags"]]

    def draw(self, table: "DataFrame", figure: "Figure") -> None:
        swept = _swept(table)
        figure.set_size_inches(max(6, 4 * min(len(swept), 3)), 3.8 * math.ceil(len(swept) / 3))
        figure.suptitle(setting(table))
        for axes, option in zip(panels(figure, len(swept), 3), swept, strict=True):
            self._panel(axes, table, option, [other for other in swept if other != option])
        if len(swept) == 1:
            legend(figure, axes)

    def _panel(self, axes: "Axes", table: "DataFrame", option: str, others: list[str]) -> None:
        """Values are evenly spaced, since sweeps mix scales. Lines join means over seeds; bars are intervals."""
        table = table.dropna(subset=option)
        values = sorted(table[option].unique(), key=lambda value: (math.isnan(n := as_number(value)), n))
        table = table.assign(place=table[option].map(values.index))
        for place, (key, rows) in enumerate(table.groupby(["defense", *others], sort=False, dropna=False)):
            held = [f"{name.removeprefix('set:')}={value}" for name, value in zip(others, key[1:], strict=True)]
            label = " ".join([str(key[0]), *(each for each in held if not each.endswith("=nan"))])
            look: dict[str, Any] = {"color": f"C{place % 10}", "marker": MARKERS[place % len(MARKERS)], "markersize": 4}
            means = rows.groupby("place")[["clean", "worst"]].mean()
            axes.plot(means.index, means["clean"], "--", label=f"{label}, clean", markerfacecolor="none", **look)
            axes.plot(means.index, means["worst"], label=f"{label}, worst case", **look)
            axes.vlines(rows["place"], rows["worst_low"], rows["worst_high"], color=look["color"], alpha=0.4)
        axes.set_xticks(range(len(values)), [value if isinstance(value, str) else f"{value:.3g}" for value in values])
        axes.set(xlabel=option.removeprefix("set:"), ylabel="accuracy (%)")
        axes.grid(alpha=0.3)
        if others:
            axes.legend(fontsize=7)
