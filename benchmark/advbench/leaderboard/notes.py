"""The user's own columns of a board. They follow their rows through every rewrite, and are never published."""

from collections.abc import Sequence
from pathlib import Path

from advbench.base.progress import say
from advbench.base.storage import read_record, write_record
from advbench.leaderboard.board_file import BoardFile
from advbench.results.schema import OVERALL, Row, attacks_met


def _key(row: Row) -> str:
    return " ".join([row["run"], *([] if row["suite"] == OVERALL else sorted(attacks_met(row)))])


def notes_for(rows: Sequence[Row], stored: BoardFile, board: Path) -> list[dict[str, str]]:
    """The cells for these rows. Those of a row that leaves the board wait in a file beside it, until it is back."""
    aside = board.with_name(f"{board.stem}.notes.json")
    waiting: dict[str, dict[str, str]] = read_record(aside)["rows"] if aside.exists() else {}
    found: dict[str, dict[str, str]] = {}
    for row, cells in zip(*stored, strict=True):
        # Rows that differ only in their attacks' options have become one.
        known = found.setdefault(_key(row), {})
        known |= {name: "; ".join(dict.fromkeys(filter(None, [known.get(name), cell]))) for name, cell in cells.items()}
    keys = [*map(_key, rows)]
    if leaving := {key: cells for key, cells in found.items() if key not in keys and any(cells.values())}:
        write_record(aside, {"rows": waiting | leaving})
        say(f"Your own cells of the rows that left {board.name} are kept in {aside}.")
    columns = dict.fromkeys((name for cells in stored.notes for name in cells), "")
    return [columns | found.get(key, waiting.get(key, {})) for key in keys]
