"""The PhaseAT paper's Figures 3 and 5."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from advbench import Analysis, AnalyzedModel, require, say
from advbench_plugins.analyses.drawing import by_model, legend, percent, setting

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Convergence(Analysis):
    """Clean and robust test accuracy after each epoch, against epochs and against training time."""

    name = "convergence"
    compares = True
    takes_attacks = True
    default_n = 1000
    every: int = 1

    def __post_init__(self) -> None:
        require(self.every >= 1, f"convergence.every must be at least 1, not {self.every}.")

    def check(self, models: Sequence[AnalyzedModel]) -> None:
        require(
            all(analyzed.has_history for analyzed in models),
            "convergence follows a training run, and this model is already trained. Give --defense, not --model.",
        )

    def measure(self, analyzed: AnalyzedModel) -> Iterator[dict[str, Any]]:
        for log, load in analyzed.history():
            if log["number"] % self.every and log["number"] != log["total"]:
                continue
            report = load().report()
            say(f"{analyzed.title}: epoch {log['number']}, robust accuracy {report.robust_accuracy:.1%}")
            low, high = report.interval
            yield {
                "n": len(analyzed.images),
                "epoch": log["number"],
                "train_seconds": round(log["seconds"], 2),
                "clean": percent(report.clean_accuracy),
                "worst": percent(report.robust_accuracy),
                "worst_low": percent(low),
                "worst_high": percent(high),
                "attacks": " ".join(name for name, accuracy in report.accuracies.items() if accuracy is not None),
                "flags": " ".join(report.flags),
            }

    def summarize(self, table: "DataFrame") -> "DataFrame":
        best = table.loc[table.groupby("model", sort=False)["worst"].idxmax()]
        return best[["model", "epoch", "train_seconds", "clean", "worst", "flags"]].rename(
            columns={"epoch": "most robust epoch"}
        )

    def draw(self, table: "DataFrame", figure: "Figure") -> None:
        figure.set_size_inches(8, 5.6)
        figure.suptitle(f"Accuracy during training: {setting(table)}")
        grid = figure.subplots(2, 2, sharex="col", sharey="row")
        for column, (x, label) in enumerate([("epoch", "epoch"), ("train_seconds", "training time (s)")]):
            clean, robust = grid[:, column]
            for name, rows, look in by_model(table):
                clean.plot(rows[x], rows["clean"], label=name, **look)
                robust.plot(rows[x], rows["worst"], **look)
                robust.fill_between(
                    rows[x], rows["worst_low"], rows["worst_high"], color=look["color"], alpha=0.15, lw=0
                )
            robust.set_xlabel(label)
        grid[0, 0].set_ylabel("clean accuracy (%)")
        grid[1, 0].set_ylabel("robust accuracy (%), 95% band")
        grid[1, 0].locator_params("x", integer=True)
        for axes in grid.flat:
            axes.grid(alpha=0.3)
        legend(figure, grid[0, 0])
