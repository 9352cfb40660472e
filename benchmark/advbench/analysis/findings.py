"""An analysis's table, and the CSV and PNG files made from it."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from advbench.base.storage import FORMAT_VERSION, write_bytes
from advbench.leaderboard.board_file import as_text
from advbench.plugins.analysis import Analysis

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


def _escaped(table: "DataFrame", escape: Callable[[str], str]) -> "DataFrame":
    return table.map(lambda cell: escape(cell) if isinstance(cell, str) else cell).rename(columns=escape)


@dataclass
class Findings:
    """`table` is a pandas DataFrame, and `paths` lists the files written so far."""

    analysis: Analysis
    table: "DataFrame"
    paths: list[Path] = field(default_factory=list)

    @property
    def summary(self) -> "DataFrame":
        return self.analysis.summarize(self.table)

    def figure(self) -> "Figure":
        """A new matplotlib figure. It does not go through pyplot, so it needs no screen and leaves no state behind."""
        from matplotlib import style
        from matplotlib.figure import Figure

        with style.context(["default", {"font.size": 9, "axes.titlesize": 10, "figure.titlesize": 11}]):
            figure = Figure(layout="constrained")
            self.analysis.draw(_escaped(self.table, lambda text: text.replace("$", r"\$")), figure)
        return figure

    def save(self, *stems: str | Path) -> None:
        """Write STEM.csv and STEM.png for each stem. The table goes first, so a faulty figure cannot lose it."""

        table = _escaped(self.table, as_text)
        text = table.assign(format_version=FORMAT_VERSION).to_csv(index=False, lineterminator="\r\n")
        self._write(stems, "csv", text.encode())
        self.figure().savefig(picture := io.BytesIO(), format="png", dpi=100)
        self._write(stems, "png", picture.getvalue())

    def _write(self, stems: tuple[str | Path, ...], suffix: str, content: bytes) -> None:
        for stem in stems:
            write_bytes(path := Path(f"{stem}.{suffix}"), content)
            self.paths.append(path)
