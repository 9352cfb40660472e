"""The PhaseAT paper's Table 4, and the attacks that it did not try."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from advbench import Analysis, AnalyzedModel, Attack, interval, require
from advbench_plugins.analyses.drawing import percent, sections
from advbench_plugins.attacks.frequency import Frequency
from advbench_plugins.attacks.pgd import PGD

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

COLOURS = {"clean": "0.7", "paper": "C0", "view": "C1", "worst": "C3"}


class AdaptiveAttacks(Analysis):
    """PGD with and without EOT and frequency selection (the PhaseAT paper's Table 4), then on each view."""

    name = "adaptive-attacks"
    default_n = 1000
    steps: int = 50
    draws: int = 10

    def __post_init__(self) -> None:
        require(min(self.steps, self.draws) >= 1, f"{self.name}.steps and {self.name}.draws must be at least 1.")

    def measure(self, analyzed: AnalyzedModel) -> Iterator[dict[str, Any]]:
        with analyzed.running() as target:
            views, randomized = list(target.views), target.randomized
        pgd = f"PGD-{self.steps}"
        with_eot = {"": 1, " + EOT": self.draws} if randomized else {"": 1}
        paper: dict[str, Attack] = {
            f"{pgd}{eot}{suffix}": kind(steps=self.steps, draws=draws)
            for kind, suffix in ((PGD, ""), (Frequency, " + Frequency"))
            for eot, draws in with_eot.items()
        }
        strongest = f"{pgd}{list(with_eot)[-1]}"
        on_views = {f"{strongest} on {view}": (paper[strongest], view) for view in views}
        report = analyzed.report({**paper, **on_views})
        rows = [
            ("none", "clean", report.clean_accuracy),
            *((name, "paper" if name in paper else "view", value) for name, value in report.accuracies.items()),
            ("worst case of these", "worst", report.robust_accuracy),
        ]
        count = len(analyzed.images)
        for attack, kind, accuracy in rows:
            if accuracy is not None:
                low, high = map(percent, interval([accuracy] * count))
                yield {
                    "n": count,
                    "attack": attack,
                    "kind": kind,
                    "accuracy": percent(accuracy),
                    "low": low,
                    "high": high,
                }

    def summarize(self, table: "DataFrame") -> "DataFrame":
        return table[["model", "attack", "accuracy", "low", "high"]].round(1)

    def draw(self, table: "DataFrame", figure: "Figure") -> None:
        for part, rows in sections(figure, table, 7.5, 1.1 + 0.26 * table.groupby("model").size().max()):
            axes, places = part.subplots(), range(len(rows))
            axes.barh(places, rows["accuracy"], color=rows["kind"].map(COLOURS))
            axes.hlines(places, rows["low"], rows["high"], color="black", linewidth=1)
            for place, (accuracy, high) in enumerate(rows[["accuracy", "high"]].values):
                axes.text(high + 1, place, f"{accuracy:.1f}", va="center")
            axes.set_yticks(places, rows["attack"])
            axes.set(xlim=(0, 110), ylim=(len(rows) - 0.4, -0.6), xlabel="accuracy (%), with 95% interval")
