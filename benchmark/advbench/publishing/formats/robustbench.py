"""An overall board's rows as the files that RobustBench keeps under model_info/."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from advbench.base.errors import InputError
from advbench.base.numbers import format_eps
from advbench.base.storage import slug
from advbench.publishing.boards import Board
from advbench.results.run_files import file_name_of
from advbench.results.schema import Row, attacks_met, is_unreliable


def _entry(row: Row) -> dict[str, Any]:
    worst = f"{row['worst']:.2f}"
    notes = [f"Worst case over {', '.join(sorted(attacks_met(row)))} on {row['n']} test images, seed {row['seed']}."]
    notes += [f"Flags: {row['flags']}."] * bool(row["flags"])
    return {
        "link": "",
        "name": " ".join(filter(None, [row["defense"], row["options"]])),
        "authors": "",
        # Nothing is known about the training of a model that was brought.
        "additional_data": "extra-data" in row["flags"].split() if row["recipe"] else None,
        "number_forward_passes": 1,
        "dataset": row["dataset"],
        "venue": "",
        "architecture": row["arch"],
        "eps": format_eps(row["eps"]),
        "clean_acc": f"{row['clean']:.2f}",
        "reported": worst,
        # RobustBench's field for an attack is there only if that attack ran.
        **{f"{column}_acc": f"{row[column]:.2f}" for column in attacks_met(row)},
        "external": worst,
        "footnote": " ".join(notes),
    }


def _filled_in(path: Path) -> dict[str, Any]:
    """What a person added to an entry that was published before."""
    try:
        entry = dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is no longer a JSON object ({error}). Correct or delete it.") from None
    return {name: entry[name] for name in ("link", "authors", "venue") if name in entry}


def board_entries(board: Board, published: Path) -> Iterator[tuple[str, str]]:
    """The path under `published`, and the text, of each row's entry."""
    # RobustBench ranks every entry, and has no place for an upper bound.
    credited = ((row, entry.credit) for table in board.tables for entry in table.entries for row in entry.rows)
    for row, credit in ((row, credit) for row, credit in credited if not is_unreliable(row)):
        given = {"name": credit.title, "link": credit.link, "authors": credit.authors, "venue": credit.venue}
        folder = f"model_info/{slug(row['dataset'])}/{slug(row['norm']).capitalize()}"
        path = f"{folder}/{file_name_of(row['run'])}.json"
        entry = _entry(row) | _filled_in(published / path) | {name: text for name, text in given.items() if text}
        yield path, json.dumps(entry, indent=2) + "\n"
