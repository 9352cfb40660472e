"""A board: the tables of one data set, threat and suite."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from advbench.base.errors import InputError
from advbench.leaderboard.boards import board_of
from advbench.leaderboard.versions import mark_versions
from advbench.publishing.credits import Credits
from advbench.publishing.standings import Table, attacks_asked, threat_of
from advbench.results.schema import (
    OVERALL,
    Row,
    grouped,
    without_folders,
)


class Board:
    def __init__(self, rows: Sequence[Row], credits: Credits, overall: Mapping[str, Row]) -> None:
        self.rows, first = _marked(rows), rows[0]
        self.name, self.suite, self.dataset = board_of(first), first["suite"], first["dataset"]
        self.setting = f"{self.dataset}, {threat_of(first)}"
        self.kind = "overall" if self.suite == OVERALL else self.suite
        self.title = f"{self.setting}: {self.kind}" + ("" if self.suite == OVERALL else " suite")
        self.title = self.setting if self.suite == first["norm"] else self.title
        alike = grouped(self.rows, lambda row: (row["n"], row["images"]))
        alike.sort(key=lambda group: (-len(group), -group[0]["n"], group[0]["images"]))
        sizes = Counter(group[0]["n"] for group in alike)
        self.tables = [
            Table(group, sizes[group[0]["n"]] > 1, {} if self.suite == OVERALL else overall) for group in alike
        ]
        for entry in (entry for table in self.tables for entry in table.entries):
            entry.credit = credits.of(entry.first | {"options": without_folders(entry.first["options"])})
        # Only now, since two folders' files of one name are different models.
        for row in self.rows:
            row.update({name: without_folders(row[name]) for name in ("options", "recipe", "attack_options")})


def _marked(rows: Sequence[Row]) -> list[Row]:
    """Rows pasted together from several files have not been checked against each other's versions of the attacks."""
    unflagged = (row for row in rows if not re.search(r"(other-version|mixed-versions):", row["flags"]))
    return mark_versions(rows, {pair: "preferred" for row in unflagged for pair in row["versions"].split(";")})


def _prominence(rows: Sequence[Row]) -> tuple[bool, int, int, float, str]:
    """In a sweep every radius has as many rows, and the one that the models were trained for goes first."""
    trained_elsewhere = sum("train_eps=" in row["recipe"] for row in rows)
    eps = 0 if isinstance(rows[0]["eps"], str) else rows[0]["eps"]
    return rows[0]["suite"] != OVERALL, -len(rows), trained_elsewhere, -eps, board_of(rows[0])


def boards_of(rows: Iterable[Row], credits: Credits) -> list[Board]:
    """Overall boards come first, and among them the one with the most rows."""
    copies = grouped(rows, lambda row: (board_of(row), row["run"], row["defense"], row["options"], attacks_asked(row)))
    for first, *others in copies:
        if any(abs(other["worst"] - first["worst"]) > 0.006 for other in others):
            raise InputError(
                f"{first['run']} is on the board {board_of(first)} twice, with different figures. "
                "Leave out the older copy of the file or of the row."
            )
    alike = grouped((copy[0] for copy in copies), lambda row: (row["dataset"], row["norm"], row["eps"], row["suite"]))
    alike.sort(key=_prominence)
    overall = {first["run"]: first for first, *_ in copies if first["suite"] == OVERALL}
    boards, taken = [Board(group, credits, overall) for group in alike], Counter[str]()
    for board in boards:
        taken[board.name.lower()] += 1
        board.name += f"-{count}" if (count := taken[board.name.lower()]) > 1 else ""
    return boards
