"""A board as a CSV file, which may have been through a spreadsheet since it was written."""

import csv
import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from advbench.base.errors import InputError
from advbench.base.storage import FORMAT_VERSION, check_version, write_bytes
from advbench.results.schema import LEADING, TRAILING, VERSION_COLUMN, Row, attack_columns, is_unreliable, on_one_line

TEXT_COLUMNS = frozenset(
    (
        "defense",
        "options",
        "arch",
        "recipe",
        "dataset",
        "norm",
        "flags",
        "run",
        "suite",
        "versions",
        "images",
        "model_key",
    )
)
_WHOLE = frozenset(("parameters", "seed", "n", VERSION_COLUMN))
_UNBOUNDED = _WHOLE | {"eps", "passes", "train_seconds", "attack_seconds"}
_NEVER_EMPTY = _WHOLE | {"defense", "dataset", "norm", "eps", "clean", "worst", "worst_low", "worst_high", "run"}
_COLUMNS = (*LEADING, *TRAILING, VERSION_COLUMN)
_REMEDY = "Correct it, or delete the file and rebuild it from the run folders with `advbench merge`."


def as_text(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"[=+\-@\s']", value) else value


def board_text(rows: Sequence[Row]) -> str:
    ranked = sorted(
        rows, key=lambda row: (is_unreliable(row), -row["worst"], -row["clean"], row["run"], row["options"])
    )
    columns = [*LEADING, *attack_columns(ranked), *TRAILING]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(as_text, [*columns, VERSION_COLUMN]))
    writer.writerows([*(as_text(row.get(name)) for name in columns), FORMAT_VERSION] for row in ranked)
    return text.getvalue()


def write_board(path: Path, rows: Sequence[Row]) -> None:
    content = board_text(rows).encode()
    if not path.exists() or path.read_bytes() != content:
        write_bytes(path, content)


def read_board(path: str | Path, *, to_rewrite: bool = False) -> list[Row]:
    """The rows of a board. An empty numeric cell is None.

    A column of the user's notes is passed over, unless the board is read `to_rewrite` it, which would lose them.
    """
    path = Path(path)
    header, lines = _table(path)
    # A board of another format may have other columns, so its version is the first thing to look at.
    if VERSION_COLUMN in header:
        for stated in {cells[header.index(VERSION_COLUMN)] for _, cells in lines}:
            if version := re.fullmatch(r"(\d+)([.,]0*)?", stated):
                check_version(int(version[1]), path)
    if missing := [name for name in _COLUMNS if name not in header]:
        raise InputError(f"{path} lacks the column {', '.join(missing)}. {_REMEDY}")
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise InputError(f"{path} has the column {', '.join(sorted(repeated))} twice. {_REMEDY}")
    fractions = [header.index(name) for name in ("eps", "worst_low", "worst_high")]
    decimal_comma = any("," in cells[place] for _, cells in lines for place in fractions)
    others = attack_columns([dict.fromkeys(filter(None, header))])
    notes = [name for name in others if _are_words([cells[header.index(name)] for _, cells in lines])]
    if notes and to_rewrite:
        raise InputError(
            f"{path} is about to be rewritten, which would lose its column {notes[0]}. Move the file away."
        )
    order = [*LEADING, *(name for name in others if name not in notes), *TRAILING]
    rows = []
    for line, cells in lines:
        row: Row = {}
        for name, cell in zip(header, cells, strict=True):
            try:
                row[name] = cell if name in notes else _value(name, cell, decimal_comma)
            except ValueError as error:
                where = f"{path}, line {line}, column {name or 'without a name'}"
                raise InputError(f"{where}: {cell!r} {error}. {_REMEDY}") from None
        rows.append({name: row[name] for name in order} | {"eps": _unrounded(row["eps"], path)})
    return rows


def _are_words(cells: Sequence[str]) -> bool:
    """Whether a column holds text and no figure. A spreadsheet's errors, such as #VALUE!, were figures."""
    return any(cells) and not any(re.fullmatch(r"#.*|[-+\d.,% ]+", cell) for cell in cells)


def _unrounded(eps: float, path: Path) -> float:
    """A spreadsheet saves 8/255 as it shows it, in ten digits or in two. The board's name still has it whole."""
    if math.isclose(levels := round(eps * 255) / 255, eps, rel_tol=1e-6) and round(eps * 255) % 51:
        return levels
    named = re.search(r"_(\d+)-255", path.stem)
    if named and eps and any(round(int(named[1]) / 255, digits) == eps for digits in range(2, 9)):
        return int(named[1]) / 255
    return eps


def _table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, and the number and cells of each line under it that is not blank."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    except (FileNotFoundError, IsADirectoryError):
        raise InputError(f"{path} is not a file. Check the path.") from None
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, list(map(on_one_line, cells))) for cells in reader]
        except csv.Error:
            continue
        for place, (_, cells) in enumerate(lines):
            header = [cell.lower() if cell.lower() in _COLUMNS else cell.removeprefix("'") for cell in cells]
            if len(set(header).intersection(_COLUMNS)) > 2:
                body = [(line, each) for line, each in lines[place + 1 :] if any(each) and each != cells]
                width = max([len(header), *(len(each) for _, each in body)])
                return _padded(header, width), [(line, _padded(each, width)) for line, each in body]
    raise InputError(
        f"{path} is not a board: no line names columns such as defense, clean and worst, "
        f"separated by commas, semicolons or tabs. {_REMEDY}"
    )


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _value(name: str, cell: str, decimal_comma: bool) -> Any:
    if not cell:
        if name in _NEVER_EMPTY:
            raise ValueError("must not be empty")
        return "" if name in TEXT_COLUMNS else None
    if not name:
        raise ValueError("lies outside the board's columns")
    if name in TEXT_COLUMNS:
        return cell.removeprefix("'")
    number = _number(cell if name in _UNBOUNDED else cell.removesuffix("%").rstrip(), decimal_comma)
    if name in _WHOLE:
        if not number.is_integer() or (name == "n" and not number):
            raise ValueError("is not a whole number" if number else "is too few images")
        return int(cell) if cell.isdecimal() else int(number)
    if name not in _UNBOUNDED and number > 100:
        raise ValueError("is not a percentage")
    return number


def _number(cell: str, decimal_comma: bool) -> float:
    grouping = r"[.\s'’]" if decimal_comma else r"[,\s'’]"
    if not cell.replace("," if decimal_comma else ".", "", 1).isdecimal():
        cell = re.sub(rf"^[1-9]\d{{0,2}}({grouping}\d{{3}})+(?!\d)", lambda whole: re.sub(grouping, "", whole[0]), cell)
    try:
        number = float(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"is not a number of 0 or more, with a decimal {'comma' if decimal_comma else 'point'}")
    return number
