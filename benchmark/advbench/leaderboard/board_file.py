"""A board as a CSV file."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from advbench.leaderboard.rows import LEADING, TRAILING, Row
from advbench.storage import FORMAT_VERSION, check_version, write_bytes

TEXT_COLUMNS = ("defense", "options", "arch", "recipe", "dataset", "norm", "flags", "run", "images")


def attack_columns(rows: Sequence[Row]) -> list[str]:
    return [name for name in dict.fromkeys(name for row in rows for name in row) if name not in LEADING + TRAILING]


def write_board(path: Path, rows: Sequence[Row]) -> None:
    table = pd.DataFrame(list(rows), columns=[*LEADING, *attack_columns(rows), *TRAILING])
    table = table.sort_values(["worst", "clean", "run", "options"], ascending=[False, False, True, True])
    for name in TEXT_COLUMNS:
        # A leading apostrophe keeps a spreadsheet from running a name as a formula.
        table[name] = table[name].astype(str).str.replace(r"^(?=[=+\-@\t\r'])", "'", regex=True)
    write_bytes(path, table.assign(format_version=FORMAT_VERSION).to_csv(index=False, lineterminator="\n").encode())


def read_board(path: Path) -> list[Row]:
    table = pd.read_csv(path, dtype=dict.fromkeys(TEXT_COLUMNS, str), keep_default_na=False, na_values=[""])
    for version in table.pop("format_version"):
        check_version(version, path)
    for name in TEXT_COLUMNS:
        table[name] = table[name].fillna("").str.removeprefix("'")
    return [
        {str(name): None if pd.isna(value) else value for name, value in row.items()}
        for row in table.to_dict("records")
    ]
