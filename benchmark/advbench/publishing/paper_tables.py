"""tables.toml, where an author chooses a table's rows and columns from any boards."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from advbench.base.errors import InputError, require, unknown
from advbench.base.storage import read_toml
from advbench.leaderboard.lookup import Families
from advbench.publishing.boards import Board
from advbench.publishing.credits import checked_credit
from advbench.publishing.sheets import Line, Sheet
from advbench.publishing.standings import OF_THE_MODEL, Cell, Entry, Table, heading, threat_of
from advbench.results.run_folder import RunFolder
from advbench.results.schema import MEASURES, attack_columns, percent
from advbench.results.statistics import by_class
from advbench.results.worst_case import flattened, worst_scores

TABLES = "tables.toml"
CAUTIONS = (*OF_THE_MODEL, "disputed", "extra-data", "test-in-training", "generated")
"""The flags that bear on a figure. The others say how it was searched for."""
Choice = dict[str, Any]


def chosen_sheets(out: Path, boards: Sequence[Board], runs: Mapping[str, RunFolder]) -> list[Sheet]:
    sheets, by_name = [], {board.name: board for board in boards}
    for name, choice in read_toml(out / TABLES).items() if (out / TABLES).is_file() else ():
        try:
            require(bool(re.fullmatch(r"[A-Za-z0-9_-]+", name)), "its name may have letters, digits and dashes.")
            require(name.lower() not in map(str.lower, by_name), "a board has that name. Choose another.")
            sheets.append(
                _sheet(name, _fields(choice, "", ("board", "n", "caption", "rows", "columns")), by_name, runs)
            )
        except InputError as error:
            raise InputError(f"In {out / TABLES}, [{name}]: {error}") from None
    return sheets


def _fields(choice: Any, short: str, known: Sequence[str]) -> Choice:
    """Plain text stands for the field `short`."""
    choice = {short: choice} if short and isinstance(choice, str) else choice
    require(isinstance(choice, dict), f"{choice!r} must be a table, with any of {', '.join(known)}.")
    for name in choice.keys() - known:
        raise unknown("field", name, known)
    for name in choice.keys() & {"rows", "columns"}:
        require(isinstance(choice[name], list) and bool(choice[name]), f"{name} must be a list that is not empty.")
    return {name: value if name in ("rows", "columns") else str(value) for name, value in choice.items()}


def _table(column: Choice, boards: Mapping[str, Board]) -> Table:
    if (name := column.get("board", "").removesuffix(".csv")) not in boards:
        raise unknown("board", name, boards)
    sizes = {str(table.entries[0].first["n"]): table for table in reversed(boards[name].tables)}
    if "n" in column and column["n"] not in sizes:
        raise unknown(f"n on {name}", column["n"], sizes)
    return sizes[column["n"]] if "n" in column else boards[name].tables[0]


def _entry(row: Choice, table: Table) -> Entry | None:
    """A defense's bare name means the row with no options, or else its only row."""
    name = row.get("name", "")
    fitting = [
        e for e in table.entries if all(e.first[field] == row[field] for field in row.keys() & {"arch", "recipe"})
    ]
    found = [
        e
        for e in fitting
        if name in (f"{e.first['defense']} {e.first['options']}".strip(), *(r["run"] for r in e.rows))
    ]
    found = found or [entry for entry in fitting if entry.first["defense"] == name]
    listed = "; ".join(f"{e.name}, {e.first['arch']}, {e.first['recipe']} ({e.first['run']})" for e in found)
    require(len(found) < 2, f"{name} could be any of: {listed}. Add its options, arch or recipe, or name a run.")
    return found[0] if found else None


def _same_models(entry: Entry, table: Table) -> Entry | None:
    """The row of the same weights, or else the one of that name."""
    same = (
        each
        for each in table.entries
        if each is entry or (each.name, each.first["model_key"]) == (entry.name, entry.first["model_key"])
    )
    named = {"name": f"{entry.first['defense']} {entry.first['options']}".strip(), "arch": entry.first["arch"]}
    return next(same, None) or _entry(named, table)


def _add_class(entry: Entry, column: str, runs: Mapping[str, RunFolder], families: Families) -> None:
    for row in entry.rows:
        require(
            row["run"] in runs and not row["suite"], f"{column} needs an overall board, and {row['run']}'s records."
        )
        run = runs[row["run"]]
        accuracy = by_class(worst_scores(flattened(families.pooled(run))), run.record["labels"]).get(int(column[6:]))
        entry.supplied.setdefault(column, []).extend([] if accuracy is None else [percent(accuracy)])


def _cells(column: str, table: Table, entries: Sequence[Entry | None], runs: Mapping[str, RunFolder]) -> list[Cell]:
    present = [entry for entry in entries if entry]
    known = {*table.columns, "worst", *MEASURES, *attack_columns(entry.first for entry in table.entries)}
    if re.fullmatch(r"class \d+", column):
        families = Families()
        for entry in (each for each in present if column not in each.supplied):
            _add_class(entry, column, runs, families)
    elif column == "interval":
        return [Cell(table.interval_text(entry) if entry else "–") for entry in entries]
    elif column not in known:
        raise unknown("column", column, [*known, "interval", "class K"])
    return [table.cell(entry, column, present) if entry else Cell("–") for entry in entries]


def _sheet(name: str, choice: Choice, boards: Mapping[str, Board], runs: Mapping[str, RunFolder]) -> Sheet:
    shared = {field: choice[field] for field in choice.keys() & {"board", "n"}}
    asked = choice.get("columns", ["clean", {}])
    columns = [shared | _fields(each, "column", ("board", "n", "column", "title")) for each in asked]
    tables = [_table(column, boards) for column in columns]
    rows = [_fields(each, "name", ("name", "arch", "recipe", "title", "citation")) for each in choice.get("rows", ())]
    if rows:
        found = [[_entry(row, table) for row in rows] for table in tables]
    else:
        rows = [{"name": entry.name} for entry in tables[0].entries]
        found = [[_same_models(entry, table) for entry in tables[0].entries] for table in tables]
    cells = [
        _cells(column.get("column", table.headline), table, entries, runs)
        for column, table, entries in zip(columns, tables, found, strict=True)
    ]
    lines = []
    for place, row in enumerate(rows):
        if not (entries := [entry for each in found if (entry := each[place])]):
            raise unknown("row", row.get("name", ""), {e.first["defense"] for table in tables for e in table.entries})
        given = checked_credit({field: row[field] for field in row.keys() & {"citation"}}, row["name"])
        flags = sorted({flag for entry in entries for flag in entry.flags if flag in CAUTIONS})
        line = Line(
            row.get("title", entries[0].name),
            replace(entries[0].credit, **given),
            flags,
            [each[place] for each in cells],
        )
        lines.append(line)
    header = [
        column.get("title") or _title(column, table, tables) for column, table in zip(columns, tables, strict=True)
    ]
    settings = dict.fromkeys(
        f"{boards[column['board'].removesuffix('.csv')].setting}, {table.caption}"
        for column, table in zip(columns, tables, strict=True)
    )
    return Sheet(name, choice.get("caption") or f"Accuracy (%) on {'; '.join(settings)}", [], header, lines)


def _title(column: Choice, table: Table, tables: Sequence[Table]) -> str:
    """What sets the column's board apart from the others, and its own name unless it is the headline."""
    first, name = table.entries[0].first, column.get("column", table.headline)
    parts = [
        describe(first)
        for describe in (lambda row: row["dataset"], threat_of)
        if len({describe(each.entries[0].first) for each in tables}) > 1
        and (name != "clean" or describe is not threat_of)
    ]
    return ", ".join([*parts, *([] if parts and name == table.headline else [heading(name)])])
