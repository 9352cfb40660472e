"""Turn boards and run folders into the site's files."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from advbench.base.numbers import format_eps
from advbench.leaderboard.lookup import Families
from advbench.publishing.boards import Board
from advbench.publishing.site import plots
from advbench.publishing.site.details import Details, analyses_in
from advbench.publishing.standings import Entry, Table, heading, threat_of
from advbench.results.flags import meaning
from advbench.results.run_files import file_name_of
from advbench.results.run_folder import RunFolder
from advbench.results.schema import MEDIAN, OVERALL, Row, attack_columns, headline_of, without_folders
from advbench.results.worst_case import smallest_breaks

_STATIC = Path(__file__).parent / "static"


class Listing(NamedTuple):
    """One appearance of a run on a board."""

    board: Board
    table: Table
    entry: Entry
    row: Row


class Link(NamedTuple):
    text: str
    board: Board
    current: bool


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class Site:
    """`runs` holds the run folders that are at hand, `packed` the runs that have an evidence archive, and `formats`
    the suffixes under which each board can be downloaded. `withdrawn` pairs a run's record with the reason."""

    def __init__(
        self,
        title: str,
        boards: Sequence[Board],
        runs: Mapping[str, RunFolder],
        *,
        examples: int | None,
        packed: Collection[str],
        formats: Mapping[str, str],
        withdrawn: Sequence[tuple[Mapping[str, Any], str]],
    ) -> None:
        self.boards, self.runs, self.examples, self.packed, self.withdrawn = boards, runs, examples, packed, withdrawn
        self.families = Families()
        self.templates = Environment(
            loader=PackageLoader(__package__),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self.templates.globals.update(title=title, formats=formats, version=version("advbench"), frame=plots)
        self.templates.filters.update(
            public=without_folders,
            file_name=file_name_of,
            meaning=meaning,
            duration=duration,
            eps=format_eps,
            threat=threat_of,
            heading=heading,
        )
        self.by_radius: dict[tuple[str, ...], dict[float, float]] = {}
        for row in (
            row for board in boards for row in board.rows if row["model_key"] and not isinstance(row["eps"], str)
        ):
            curve = self.by_radius.setdefault(_curve_key(row), {})
            curve[row["eps"]] = min(row["worst"], curve.get(row["eps"], 100))

    def files(self) -> Iterator[tuple[str, str | Path]]:
        """Each file's path in the site, with its text or the file to copy."""
        yield ".nojekyll", ""
        yield from ((path.name, path) for path in sorted(_STATIC.iterdir()))
        listings: dict[str, list[Listing]] = {}
        for board in self.boards:
            page = self._board_page(board)
            yield f"{board.name}.html", page
            if board is self.boards[0]:
                yield "index.html", page
            for table in board.tables:
                for listing in (Listing(board, table, entry, row) for entry in table.entries for row in entry.rows):
                    listings.setdefault(listing.row["run"], []).append(listing)
        for run, found in listings.items():
            yield from self._row_files(run, found)

    def _curve(self, rows: Sequence[Row]) -> dict[float, float]:
        """The mean over seeds, at the radii that all of them have."""
        curves = [self.by_radius.get(_curve_key(row), {}) for row in rows]
        radii = set.intersection(*map(set, curves))
        return {eps: fmean(curve[eps] for curve in curves) for eps in radii} if len(radii) > 1 else {}

    def _radii(self, row: Row) -> np.ndarray:
        return smallest_breaks(*self.families.records(self.runs[row["run"]]))

    def _curves(self, lines: Sequence[tuple[str, Sequence[Row]]]) -> plots.Curves | None:
        if lines and headline_of(lines[0][1][0]) == MEDIAN:
            known = [
                (name, rows)
                for name, rows in lines[: plots.MOST_CURVES]
                if all(row["run"] in self.runs for row in rows)
            ]
            radii = [(name, np.concatenate([self._radii(row) for row in rows])) for name, rows in known]
            return plots.Curves.of_radii(radii, len(lines)) if radii else None
        drawn = [(name, curve) for name, rows in lines if (curve := self._curve(rows))]
        return plots.Curves(drawn) if drawn else None

    def _menus(self, current: Board) -> dict[str, list[Link]]:
        """Each link changes one thing about the board, and keeps the rest as far as a board exists for it."""

        def menu(boards: Sequence[Board], text: Any) -> list[Link]:
            links = []
            for name in dict.fromkeys(map(text, boards)):
                offered = (board for board in boards if text(board) == name)
                nearest = max(offered, key=lambda each: (each.setting == current.setting, each.suite == current.suite))
                links.append(Link(name, nearest, name == text(current)))
            return links

        norms = [board.rows[0]["norm"] for board in self.boards]
        same_data = (board for board in self.boards if board.dataset == current.dataset)
        by_threat = sorted(
            same_data,
            key=lambda board: (
                norms.index((first := board.rows[0])["norm"]),
                isinstance(first["eps"], str),
                first["eps"],
            ),
        )
        return {
            "Data": menu(self.boards, lambda board: board.dataset),
            "Threat": menu(by_threat, lambda board: threat_of(board.rows[0])),
            "Board": menu([board for board in self.boards if board.setting == current.setting], lambda each: each.kind),
        }

    def _board_page(self, board: Board) -> str:
        def figures(table: Table) -> tuple[Table, plots.Scatter | None, plots.Curves | None]:
            lines = [(entry.name, entry.rows) for entry in table.ranked]
            return (
                table,
                plots.Scatter(table.ranked) if table.ranked and table.headline != MEDIAN else None,
                self._curves(lines),
            )

        setting = [board.rows[0][name] for name in ("dataset", "norm", "eps")]
        return self.templates.get_template("board.html").render(
            root="",
            board=board,
            overall=board.suite == OVERALL,
            menus=self._menus(board),
            sections=[figures(table) for table in board.tables],
            networks=sorted({row["arch"] for row in board.rows}),
            flags=sorted({flag for table in board.tables for flag in table.flags}),
            withdrawn=[each for each in self.withdrawn if [each[0][k] for k in ("dataset", "norm", "eps")] == setting],
        )

    def _row_files(self, name: str, listings: Sequence[Listing]) -> Iterator[tuple[str, str | Path]]:
        main = min(listings, key=lambda each: (each.board.suite != OVERALL, each.row["worst"]))
        run, page = self.runs.get(name), file_name_of(name)
        details = Details(*self.families.records(run)) if run else None
        analyses = analyses_in(run.path) if run else {}
        for path in (path for files in analyses.values() for path in files.values() if path.suffix != ".txt"):
            yield f"rows/{page}/{path.name}", path
        yield (
            f"rows/{page}.html",
            self.templates.get_template("row.html").render(
                main._asdict(),
                root="../",
                page=page,
                listings=listings,
                columns=sorted(
                    (name for name in attack_columns([main.row]) if main.row[name] is not None),
                    key=main.row.__getitem__,
                ),
                details=details,
                examples=details.examples(self.examples) if details else [],
                curves=self._curves([(main.entry.name, [main.row])]),
                training=plots.TrainingCurve(history) if details and (history := details.history()) else None,
                analyses=analyses,
                packed=name in self.packed,
            ),
        )


def _curve_key(row: Row) -> tuple[str, ...]:
    return row["model_key"], row["images"], row["norm"], row["suite"]
