"""Mark the rows of a board that did not meet the same version of an attack as the others."""

from collections.abc import Mapping, Sequence

from advbench.base.storage import slug
from advbench.results.schema import Row, flagged

_MARKS = ("other-version:", "mixed-versions:")


def _versions(row: Row) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for pair in filter(None, row["versions"].split(";")):
        found.setdefault(pair.rpartition("=")[0], set()).add(pair)
    return found


def unmarked(row: Row) -> Row:
    return row | {"flags": " ".join(flag for flag in row["flags"].split() if not flag.startswith(_MARKS))}


def mark_versions(rows: Sequence[Row], last_run: Mapping[str, str]) -> list[Row]:
    """The board's own version of an attack is the highest declared one, and among its edits the one that ran last.

    `last_run` gives that time for each `attack=version` of which there is a record.
    """

    def recency(pair: str) -> tuple[int, str, str]:
        declared = pair.rpartition("=")[2].partition("-")[0]
        return int(declared) if declared.isdecimal() else 0, last_run.get(pair, ""), pair

    met = [_versions(row) for row in rows]
    seen = {pair for versions in met for pairs in versions.values() for pair in pairs}
    newest = {pair.rpartition("=")[0]: pair for pair in sorted(seen, key=recency)}
    return [
        flagged(
            unmarked(row),
            (_MARKS[newest[name] in pairs] + slug(name) for name, pairs in versions.items() if pairs != {newest[name]}),
        )
        for row, versions in zip(rows, met, strict=True)
    ]
