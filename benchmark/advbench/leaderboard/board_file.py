"""A board as a CSV file, which may have been through a spreadsheet since it was written."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from advbench.base.errors import InputError
from advbench.base.numbers import TEXT_RADIUS
from advbench.base.storage import FORMAT_VERSION, check_version, write_bytes
from advbench.results.schema import (
    ATTACKS_COLUMN,
    LEADING,
    MEASURES,
    RADII,
    TRAILING,
    VERSION_COLUMN,
    Row,
    attack_columns,
    headline_of,
    is_unreliable,
    on_one_line,
)

SINCE_FORMAT_2 = ("method", "attack_options", ATTACKS_COLUMN)
TEXT_COLUMNS = frozenset(
    ("defense", "options", "arch", "recipe", "dataset", "norm", "flags", "run", "suite", "versions", "images")
).union(("model_key", *SINCE_FORMAT_2))
_WHOLE = frozenset(("parameters", "seed", "n", VERSION_COLUMN))
_UNBOUNDED = _WHOLE | {"eps", "passes", "train_seconds", "attack_seconds", "mce", *RADII}
_NEVER_EMPTY = _WHOLE | {"defense", "dataset", "norm", "eps", "clean", "worst", "worst_low", "worst_high", "run"}
_COLUMNS = (*LEADING, *TRAILING, ATTACKS_COLUMN, VERSION_COLUMN)
_REMEDY = "Correct it, or delete the file and rebuild it from the run folders with `advbench merge`."


class BoardFile(NamedTuple):
    """`notes` holds, for each row, its cells in the user's own columns."""

    rows: list[Row]
    notes: list[dict[str, str]]


def as_text(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"[=+\-@\s']", value) else value


def board_text(rows: Sequence[Row], notes: Sequence[Mapping[str, str]] = ()) -> str:
    ranked = sorted(
        zip_longest(rows, notes, fillvalue=dict[str, Any]()),
        key=lambda pair: (
            is_unreliable(row := pair[0]),
            -(row[headline_of(row)] or 0),
            -row["clean"],
            row["run"],
            row["options"],
        ),
    )
    attacks = attack_columns(row for row, _ in ranked)
    columns = [*LEADING, *attacks, *TRAILING, *(name for name in MEASURES if any(name in row for row in rows))]
    own = list(dict.fromkeys(name for each in notes for name in each))
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    renamed = [f"{name} (own)" if name in attacks else name for name in own]
    writer.writerow(map(as_text, [*columns, ATTACKS_COLUMN, VERSION_COLUMN, *renamed]))
    for row, noted in ranked:
        cells = map(as_text, [*map(row.get, columns), ";".join(attacks), FORMAT_VERSION])
        writer.writerow([*cells, *map(noted.get, own)])
    return text.getvalue()


def write_board(path: Path, rows: Sequence[Row], notes: Sequence[Mapping[str, str]] = ()) -> None:
    content = board_text(rows, notes).encode()
    if not path.exists() or path.read_bytes() != content:
        write_bytes(path, content)


def read_board(path: str | Path) -> list[Row]:
    """The rows of a board, without the user's own columns. An empty numeric cell is None."""
    return read_board_file(Path(path)).rows


def read_board_file(path: Path) -> BoardFile:
    header, raw = _table(path)
    lines = [(line, list(map(on_one_line, cells))) for line, cells in raw]
    # A board of another format may have other columns, so its version is the first thing to look at.
    if VERSION_COLUMN in header:
        for stated in {cells[header.index(VERSION_COLUMN)] for _, cells in lines}:
            if version := re.fullmatch(r"(\d+)([.,]0*)?", stated):
                check_version(int(version[1]), path)
    if missing := [name for name in _COLUMNS if name not in (*header, *SINCE_FORMAT_2)]:
        raise InputError(f"{path} lacks the column {', '.join(missing)}. {_REMEDY}")
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise InputError(f"{path} has the column {', '.join(sorted(repeated))} twice. {_REMEDY}")
    fractions = [header.index(name) for name in ("eps", "worst_low", "worst_high")]
    decimal_comma = any("," in cells[place] for _, cells in lines for place in fractions)
    named = [dict.fromkeys(SINCE_FORMAT_2, "") | dict(zip(header, cells, strict=True)) for _, cells in lines]
    others = attack_columns([dict.fromkeys(filter(None, header))])
    attacks = [name for name in others if any(_is_attack(name, cells, header) for cells in named)]
    own = {name: header.index(name) for name in others if name not in attacks}
    order, rows = [*LEADING, *attacks, *TRAILING, *(name for name in MEASURES if name in header)], []
    for (line, values), cells in zip(lines, named, strict=True):
        row: Row = {}
        for name, cell in (*zip(header, values, strict=True), *((name, cells[name]) for name in SINCE_FORMAT_2)):
            try:
                row[name] = cell if name in own else _value(name, cell, decimal_comma)
            except ValueError as error:
                where = f"{path}, line {line}, column {name or 'without a name'}"
                raise InputError(f"{where}: {cell!r} {error}. {_REMEDY}") from None
        rows.append({name: row[name] for name in order} | {"eps": _unrounded(row["eps"], path)})
    return BoardFile(rows, [{name: cells[place] for name, place in own.items()} for _, cells in raw])


def _is_attack(name: str, cells: Mapping[str, str], header: Sequence[str]) -> bool:
    """Format 1 lists no attacks. There a column is named after one, or is a suite's and stands among them."""
    if cells[ATTACKS_COLUMN]:
        listed = cells[ATTACKS_COLUMN].removeprefix("'")
        return f";{name};" in f";{listed};"
    attack = name.removesuffix(" (attack)")
    if any(f";{each}=" in f";{cells['versions']}" for each in (attack, attack.partition("@")[0])):
        return True
    first, last = sorted(map(header.index, ("clean", "worst")))
    is_figure = re.fullmatch(r"#.*|[-+\d.,% ]*", cells[name])
    return bool(cells["suite"] and is_figure and first < header.index(name) < last)


def _unrounded(eps: float | str, path: Path) -> float | str:
    """A spreadsheet saves 8/255 as it shows it, in ten digits or in two. The board's name still has it whole."""
    if isinstance(eps, str):
        return eps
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
            lines = [(reader.line_num, cells) for cells in reader]
        except csv.Error:
            continue
        for place, (_, cells) in enumerate(lines):
            header = [
                cell.lower() if cell.lower() in _COLUMNS else cell.removeprefix("'") for cell in map(on_one_line, cells)
            ]
            if len(set(header).intersection(_COLUMNS)) > 2:
                body = [(line, each) for line, each in lines[place + 1 :] if "".join(each).strip() and each != cells]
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
    if name in TEXT_COLUMNS or (name == "eps" and re.fullmatch(TEXT_RADIUS, cell)):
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
