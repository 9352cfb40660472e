"""Keep the CSV boards of an output folder in step with its run records."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from advbench.leaderboard.board_file import read_board, write_board
from advbench.leaderboard.rows import OVERALL, Row, board_rows
from advbench.options import format_eps
from advbench.records import RunFolder
from advbench.storage import locked, slug

if TYPE_CHECKING:
    from advbench.threat import Threat


def board_path(out: Path, dataset: str, threat: "Threat", suite: str = OVERALL) -> Path:
    parts = [slug(dataset), threat.norm, slug(format_eps(threat.eps)), *([slug(suite)] if suite else [])]
    return out / "leaderboards" / ("_".join(parts) + ".csv")


def _existing(out: Path, dataset: str, threat: "Threat") -> list[Path]:
    overall = board_path(out, dataset, threat)
    return [path for path in (overall, *overall.parent.glob(f"{glob.escape(overall.stem)}_*.csv")) if path.exists()]


def check_boards(out: Path, dataset: str, threats: Sequence["Threat"]) -> None:
    """Fail now, not after training, if the boards cannot be read or written."""
    with locked(out / "leaderboards" / "boards"):
        for threat in threats:
            for path in _existing(out, dataset, threat):
                read_board(path)


def update_boards(out: Path, dataset: str, threat: "Threat") -> tuple[dict[tuple[str, str], Row], dict[str, Path]]:
    """Rewrite the boards of one data set and threat. Returns the rows by run and suite record, and the paths by suite.

    A row whose run folder is not here cannot be derived again, so it is carried over as it stands.
    """
    with locked(out / "leaderboards" / "boards"):
        runs, wanted = RunFolder.all_in(out), (slug(dataset), threat.norm, threat.eps)
        listed = [run for run in runs if not run.withdrawal_path.exists()]
        boards = board_rows(
            [run for run in listed if (slug(run.record["dataset"]), run.record["norm"], run.record["eps"]) == wanted]
        )
        paths = {suite: board_path(out, dataset, threat, suite) for suite in boards}
        contents = {paths[suite]: list(rows.values()) for suite, rows in boards.items()}
        present = {run.name for run in runs}
        for path in _existing(out, dataset, threat):
            contents.setdefault(path, []).extend(row for row in read_board(path) if row["run"] not in present)
        for path, rows in contents.items():
            write_board(path, rows)
    return {key: row for rows in boards.values() for key, row in rows.items()}, paths
