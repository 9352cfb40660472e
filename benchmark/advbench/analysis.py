"""The contract of an analysis."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from advbench.options import Configurable

if TYPE_CHECKING:
    from collections.abc import Sequence

    from advbench.runs.experiment import Experiment

__all__ = ["Analysis"]


class Analysis(Configurable):
    """Explains models rather than scoring them. It returns a table, and draws that table as a figure."""

    def measure(self, experiments: "Sequence[Experiment]") -> Any:
        raise NotImplementedError

    def draw(self, table: Any, path: Path) -> None:
        raise NotImplementedError
