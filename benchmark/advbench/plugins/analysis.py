"""The contract of an analysis."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from advbench.base.options import Configurable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

Rows = Iterable[Mapping[str, Any]]


class Analysis(Configurable):
    """Measures each model as rows of a table, and draws the table. Annotated fields are options, as for a defense.

    Each model comes as an `AnalyzedModel`. The harness puts `model`, `dataset`, `norm`, `eps` and `seed` in front of
    every row, and writes the files.
    """

    default_n: ClassVar[int | None] = None
    """How many test images to use at most, unless `--n` says."""
    compares: ClassVar[bool] = False
    """If true, each model's run folder gets the whole table and figure, and not only that model's share."""
    takes_attacks: ClassVar[bool] = False
    """True if it runs the attacks that `--suite` or `--attack` name. Otherwise those options are refused."""

    def check(self, models: Sequence[Any]) -> None:
        """Raise InputError for what cannot be analysed. Nothing has been trained yet, so do not touch the models."""

    def measure(self, analyzed: Any) -> Rows:
        raise NotImplementedError

    def measure_all(self, models: Sequence[Any]) -> list[Rows]:
        """The rows of each model. Override this instead of `measure` to share work between models."""
        return [list(self.measure(analyzed)) for analyzed in models]

    def draw(self, table: "DataFrame", figure: "Figure") -> None:
        """Draw on an empty figure. The table's text is already escaped for matplotlib."""
        raise NotImplementedError

    def summarize(self, table: "DataFrame") -> "DataFrame":
        """What the command prints."""
        return table.drop(columns=["dataset", "norm", "eps", "seed"])
