"""Keep the CSV boards of an output folder in step with its run records."""

import glob
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from advbench.base.numbers import ANY_RADIUS, format_eps
from advbench.base.storage import locked, slug
from advbench.leaderboard.board_file import BoardFile, read_board_file, write_board
from advbench.leaderboard.notes import notes_for
from advbench.leaderboard.row_cache import Derived, derived_rows
from advbench.leaderboard.versions import mark_versions
from advbench.results.run_folder import RunFolder
from advbench.results.schema import OVERALL, Row


def board_name(dataset: str, norm: str, eps: float | str, suite: str = OVERALL) -> str:
    radius = [] if eps == ANY_RADIUS else [format_eps(eps).replace("+", "_")]
    return "_".join(map(slug, [dataset, norm, *radius, *([] if suite in (OVERALL, norm) else [suite])]))


def board_of(row: Row) -> str:
    return board_name(row["dataset"], row["norm"], row["eps"], row["suite"])


def board_files(folder: Path, prefix: str = "") -> list[Path]:
    """The CSV files in a folder, less editors' and spreadsheets' scratch files."""
    found = folder.glob(f"{glob.escape(prefix)}*.csv")
    return sorted(path for path in found if not path.name.startswith((".", "~")))


def _stored(out: Path, overall: str) -> dict[str, BoardFile]:
    """The boards of one data set and threat. A copy that the user keeps under another name is not among them."""
    paths = board_files(out / "leaderboards", overall)
    named = (path for path in paths if path.stem == overall or path.stem.startswith(f"{overall}_"))
    boards = {path.stem: read_board_file(path) for path in named}
    return {
        name: board
        for name, board in boards.items()
        if any(board_of(row) == name and _overall_of(row) == overall for row in board.rows)
    }


def check_boards(out: Path, names: Iterable[str]) -> None:
    """Fail now, not after training, if the records cannot be read or the boards cannot be read or written."""
    with locked(out / "leaderboards" / "boards"):
        derived_rows(out)
        for name in names:
            _stored(out, name)


class Updated(NamedTuple):
    """`rows` are by run and suite record, as their commands asked for them, and `paths` by board."""

    rows: dict[tuple[str, str], Row]
    paths: dict[str, Path]


def update_boards(out: Path, run: RunFolder) -> Updated:
    """Rewrite the boards that a run bears on: its own, and those of the same model at other radii."""
    with locked(out / "leaderboards" / "boards"):
        derived = derived_rows(out)
        family = [each for each in derived.values() if each.family == derived[run.name].family]
        return _update_all(out, derived, family, [_overall_of(run.record)])


def update_all_boards(out: Path, also: Sequence[str] = ()) -> list[Path]:
    """Rewrite every board that has a row on record. `also` names overall boards that may have lost their last row."""
    with locked(out / "leaderboards" / "boards"):
        derived = derived_rows(out)
        return list(_update_all(out, derived, derived.values(), also).paths.values())


def _update_all(out: Path, derived: dict[str, Derived], runs: Iterable[Derived], also: Sequence[str]) -> Updated:
    updated = Updated({}, {})
    for name in sorted({*also, *(_overall_of(row) for each in runs for row in each.listed.values())}):
        _update(out, name, derived, updated)
    return updated


def _overall_of(row: Row) -> str:
    return board_name(row["dataset"], row["norm"], row["eps"])


def _update(out: Path, overall: str, derived: dict[str, Derived], updated: Updated) -> None:
    """A row whose run folder is not here cannot be derived again, so it is carried over as it stands."""
    keyed: dict[str, dict[tuple[str, str], Row]] = {}
    last_run: dict[str, str] = {}
    for run, each in derived.items():
        if each.listed and _overall_of(next(iter(each.listed.values()))) == overall:
            last_run |= {pair: max(when, last_run.get(pair, "")) for pair, when in each.last_run.items()}
            for key, row in each.listed.items():
                keyed.setdefault(board_of(row), {})[run, key] = row
    stored = _stored(out, overall)
    for name in sorted({*keyed, *stored}):
        own, path = keyed.get(name, {}), out / "leaderboards" / f"{name}.csv"
        before = stored.get(name, BoardFile([], []))
        absent = (row for row in before.rows if row["run"] not in derived)
        carried = [row for row in absent if not (out / "runs" / row["run"] / "run.json").exists()]
        rows = mark_versions([*own.values(), *carried], last_run)
        notes = notes_for(rows, before, path)
        if not rows:
            path.unlink()
            continue
        write_board(path, rows, notes)
        updated.paths[name] = path
        for (run, key), row in zip(own, rows, strict=False):
            asked = derived[run].asked.items()
            updated.rows.update({(run, record): row | cells for record, (listed, cells) in asked if listed == key})
