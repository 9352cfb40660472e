"""A table as it is printed, whatever the format."""

from collections.abc import Sequence
from statistics import mode
from typing import NamedTuple

from advbench.publishing.boards import Board
from advbench.publishing.credits import Credit
from advbench.publishing.standings import Cell, Table, heading


class Line(NamedTuple):
    """`about` is the network and the recipe, where those are not the usual ones."""

    name: str
    credit: Credit
    flags: Sequence[str]
    cells: Sequence[Cell]
    about: str = ""
    rank: str = ""


class Sheet(NamedTuple):
    """The last `leading` columns matter most, so they stay in the first part of a table that must be split."""

    label: str
    caption: str
    notes: Sequence[str]
    header: Sequence[str]
    lines: Sequence[Line]
    leading: int = 0


def _majority(values: Sequence[str]) -> str:
    return usual if 2 * values.count(usual := mode(values)) > len(values) else ""


def sheet_of(board: Board, table: Table) -> Sheet:
    described = {"arch": "Network", "recipe": "Recipe"}
    usual = {name: _majority([entry.first[name] for entry in table.entries]) for name in described}
    common = [
        f"{title}: {usual[name]}"
        + ("." if all(e.first[name] == usual[name] for e in table.entries) else ", unless stated.")
        for name, title in described.items()
        if usual[name]
    ]
    seeds, place = ["Seeds"] * table.has_seeds, board.tables.index(table)
    lines = [
        Line(
            entry.name,
            entry.credit,
            entry.flags,
            [
                *(Cell(str(len(entry.rows))) for _ in seeds),
                *(table.cell(entry, column) for column in table.columns),
                Cell(table.interval_text(entry)),
            ],
            ", ".join(entry.first[name] or f"no {name}" for name in described if entry.first[name] != usual[name]),
            entry.rank,
        )
        for entry in table.entries
    ]
    label = board.name.replace("_", "-") + (f"-{place + 1}" if place else "")
    header = [*seeds, *map(heading, table.columns), "95% interval"]
    return Sheet(
        label, f"{board.title}, {table.caption}", [*common, *table.notes], header, lines, 2 + len(table.others)
    )
