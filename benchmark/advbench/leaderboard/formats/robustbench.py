"""An overall board's rows as the files that RobustBench keeps under model_info/."""

import json
from collections.abc import Iterator
from typing import Any

from advbench.leaderboard.rows import Row, attacks_met, file_name_of
from advbench.leaderboard.standings import Board
from advbench.options import format_eps
from advbench.storage import slug

_REFERENCE_ATTACK = "autoattack"


def _entry(row: Row) -> dict[str, Any]:
    reference, worst = row.get(_REFERENCE_ATTACK), f"{row['worst']:.2f}"
    notes = [f"Worst case over {', '.join(sorted(attacks_met(row)))} on {row['n']} test images, seed {row['seed']}."]
    notes += ["The standard AutoAttack was not run; autoattack_acc holds that worst case."] * (reference is None)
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
        "autoattack_acc": worst if reference is None else f"{reference:.2f}",
        **({"external": worst} if reference is not None and row["worst"] < reference else {}),
        "footnote": " ".join(notes),
    }


def board_entries(board: Board) -> Iterator[tuple[str, str]]:
    """The path and text of each row's entry."""
    for row in board.rows:
        folder = f"model_info/{slug(row['dataset'])}/{slug(row['norm']).capitalize()}"
        yield f"{folder}/{file_name_of(row['run'])}.json", json.dumps(_entry(row), indent=2) + "\n"
