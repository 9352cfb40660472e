"""The columns of a board's row."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

LEADING = ("defense", "options", "arch", "parameters", "recipe", "dataset", "norm", "eps", "seed", "n", "clean")
TRAILING = (
    *("worst", "worst_low", "worst_high", "flags", "passes", "train_seconds", "attack_seconds", "run"),
    *("suite", "versions", "images", "model_key", "method", "attack_options"),
)
MEDIAN = "median_radius"
RADII = (MEDIAN, "median_low", "median_high")
MEASURES = ("worst_class", "refused", "mean", "mce", *RADII)
"""Figures that are no attack's. A board has these columns only where they apply."""
ATTACKS_COLUMN = "attacks"
"""In a board's file, it tells the attacks' columns from the user's own."""
VERSION_COLUMN = "format_version"
OVERALL = ""
DISPUTE = "dispute"
"""The column of images that somebody brought to `judge`."""
ON_RECORD = "on_record"
"""The column of breaks that the row's own attacks missed, and other attacks on the same weights found."""
BROUGHT = (ON_RECORD, DISPUTE)
UNRELIABLE = "unreliable"
"""The flag of a figure that is only an upper bound, and has no rank."""
Row = dict[str, Any]
_FIXED = frozenset((*LEADING, *TRAILING, *MEASURES, ATTACKS_COLUMN, VERSION_COLUMN))


def attack_columns(rows: Iterable[Row]) -> list[str]:
    return [name for name in dict.fromkeys(name for row in rows for name in row) if name not in _FIXED]


def attacks_met(row: Row) -> list[str]:
    return [name for name, value in row.items() if name not in _FIXED and name not in BROUGHT and value is not None]


def attack_column(name: str) -> str:
    return f"{name} (attack)" if name in _FIXED else name


def on_one_line(text: str) -> str:
    """Spreadsheets pad cells and swap one kind of space for another, so a board holds only single plain ones."""
    return " ".join(text.split())


def percent(fraction: Any) -> float:
    return round(100 * float(fraction), 4)


def flagged(row: Row, flags: Iterable[str]) -> Row:
    return row | {"flags": " ".join(sorted({*row["flags"].split(), *flags}))}


def grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def method_of(row: Mapping[str, Any]) -> str:
    """Only rows that agree in this are seeds of one thing. A model that was brought, with no recipe, is its own."""
    return str(row.get("method") or ("" if row["recipe"] else row["model_key"]))


def headline_of(row: Mapping[str, Any]) -> str:
    """The column that a row's board is ranked by."""
    return MEDIAN if MEDIAN in row else "mean" if "mean" in row else "worst"


def is_unreliable(row: Mapping[str, Any]) -> bool:
    return UNRELIABLE in row["flags"].split()


def without_folders(options: str) -> str:
    """`name=value` pairs, with only the last part of any path that leads out of the current folder."""
    return re.sub(r"=(?:(?:~|\.\.)?/|[A-Za-z]:[/\\])(?:[^=]*[/\\](?=[^=/\\]))?", "=", options)
