"""credits.toml, where people say whose a row is. advbench reads it and never writes it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from advbench.base.errors import InputError, require, unknown
from advbench.base.progress import say
from advbench.base.storage import read_toml
from advbench.results.schema import Row

CREDITS = "credits.toml"


@dataclass(frozen=True)
class Credit:
    """`title` is shown in place of the row's name, and `citation` is a BibTeX key."""

    title: str = ""
    authors: str = ""
    venue: str = ""
    link: str = ""
    citation: str = ""


def _names(row: Row) -> tuple[str, ...]:
    """From the widest to the narrowest."""
    return row["defense"], f"{row['defense']} {row['options']}", row["run"]


class Credits:
    """A table of the file is named after a defense, a defense with its options, or a run. The narrowest wins."""

    def __init__(self, homes: Iterable[Path] = ()) -> None:
        self.tables: dict[str, dict[str, str]] = {}
        for path in filter(Path.is_file, (home / CREDITS for home in homes)):
            self.tables |= {name: checked_credit(table, f"{path}, [{name}]") for name, table in read_toml(path).items()}

    def of(self, row: Row) -> Credit:
        wide, *narrow = (self.tables.get(name, {}) for name in _names(row))
        # A title for a whole defense must not hide what tells its variants apart.
        title = {"title": f"{wide['title']} {row['options']}".strip()} if wide.get("title") else {}
        return Credit(**wide | title | narrow[0] | narrow[1])

    def report_unused(self, rows: Sequence[Row]) -> None:
        if unused := self.tables.keys() - {name for row in rows for name in _names(row)}:
            say(f"{CREDITS} names no published row in: {', '.join(sorted(unused))}")


def checked_credit(table: object, where: str) -> dict[str, str]:
    if not isinstance(table, Mapping):
        raise InputError(f'{where} must be a table, as in [phaseat] and then authors = "…" on the next line.')
    for name in table.keys() - (known := [each.name for each in fields(Credit)]):
        raise unknown(f"field of {where}", name, known, ' Put a name with dots in quotes: ["net.v2"].')
    texts = {name: ", ".join(map(str, each)) if isinstance(each, list) else str(each) for name, each in table.items()}
    require(bool(re.fullmatch(r"(https?://\S+)?", texts.get("link", ""))), f"{where}: a link starts with https://.")
    is_key = re.fullmatch(r"[\w:.+/, -]*", texts.get("citation", ""))
    require(bool(is_key), f"{where}: citation is a BibTeX key, such as madry2018towards.")
    return texts
