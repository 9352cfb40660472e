"""Keep the CSV boards of an output folder in step with its run records."""

import glob
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from advbench.base.numbers import format_eps
from advbench.base.storage import locked, slug
from advbench.leaderboard.board_file import read_board, write_board
from advbench.leaderboard.row_cache import Derived, derived_rows
from advbench.leaderboard.versions import mark_versions
from advbench.results.schema import OVERALL, Row


def board_name(dataset: str, norm: str, eps: float, suite: str = OVERALL) -> str:
    return "_".join(map(slug, [dataset, norm, format_eps(eps), *([suite] if suite else [])]))


def board_of(row: Row) -> str:
    return board_name(row["dataset"], row["norm"], row["eps"], row["suite"])


def board_files(folder: Path, prefix: str = "") -> list[Path]:
    """The CSV files in a folder, less editors' and spreadsheets' scratch files."""
    found = folder.glob(f"{glob.escape(prefix)}*.csv")
    return sorted(path for path in found if not path.name.startswith((".", "~")))


def _stored(out: Path, overall: str) -> dict[str, list[Row]]:
    """The boards of one data set and threat. A copy that the user keeps under another name is not among them."""
    paths = board_files(out / "leaderboards", overall)
    named = (path for path in paths if path.stem == overall or path.stem.startswith(f"{overall}_"))
    boards = {path.stem: read_board(path, to_rewrite=True) for path in named}
    return {name: rows for name, rows in boards.items() if any(board_of(row) == name for row in rows)}


def check_boards(out: Path, dataset: str, norm: str, radii: Iterable[float]) -> None:
    """Fail now, not after training, if the records cannot be read or the boards cannot be read or written."""
    with locked(out / "leaderboards" / "boards"):
        derived_rows(out)
        for eps in radii:
            _stored(out, board_name(dataset, norm, eps))


class Updated(NamedTuple):
    """`rows` are by run and suite record, and `paths` by suite."""

    rows: dict[tuple[str, str], Row]
    paths: dict[str, Path]


def update_boards(out: Path, dataset: str, norm: str, eps: float) -> Updated:
    """Rewrite the boards of one data set and threat."""
    with locked(out / "leaderboards" / "boards"):
        return _update(out, board_name(dataset, norm, eps), derived_rows(out))


def update_all_boards(out: Path, also: Sequence[str] = ()) -> list[Path]:
    """Rewrite every board that has a row on record. `also` names overall boards that may have lost their last row."""
    with locked(out / "leaderboards" / "boards"):
        derived = derived_rows(out)
        names = {_overall_of(row) for each in derived.values() for row in each.rows.values()}
        return [path for name in sorted({*names, *also}) for path in _update(out, name, derived).paths.values()]


def _overall_of(row: Row) -> str:
    return board_name(row["dataset"], row["norm"], row["eps"])


def _update(out: Path, overall: str, derived: dict[str, Derived]) -> Updated:
    """A row whose run folder is not here cannot be derived again, so it is carried over as it stands."""
    keyed: dict[str, dict[tuple[str, str], Row]] = {}
    last_run: dict[str, str] = {}
    for run, each in derived.items():
        if each.rows and _overall_of(next(iter(each.rows.values()))) == overall:
            last_run |= {pair: max(when, last_run.get(pair, "")) for pair, when in each.last_run.items()}
            for record, row in each.rows.items():
                keyed.setdefault(board_of(row), {})[run, record] = row
    stored, updated = _stored(out, overall), Updated({}, {})
    for name in sorted({*keyed, *stored}):
        own, path = keyed.get(name, {}), out / "leaderboards" / f"{name}.csv"
        absent = (row for row in stored.get(name, []) if row["run"] not in derived)
        carried = [row for row in absent if not (out / "runs" / row["run"] / "run.json").exists()]
        if rows := mark_versions([*own.values(), *carried], last_run):
            write_board(path, rows)
            updated.rows.update(zip(own, rows, strict=False))
            updated.paths[rows[0]["suite"]] = path
        else:
            path.unlink()
    return updated
