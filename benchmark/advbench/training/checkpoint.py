"""A trained model's folder: weights.safetensors, and model.json, which says how to rebuild it and is written last."""

import shutil
from pathlib import Path
from typing import Any

from torch import Tensor

from advbench.base.errors import InputError
from advbench.base.storage import read_record, read_tensors, replacing, write_record, write_tensors
from advbench.training.ranks import is_first_rank

DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"
START = "start.json"
UNFINISHED = "last-epoch.safetensors"


def is_trained(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file()


def save_trained(folder: Path, weights: dict[str, Tensor], description: dict[str, Any]) -> None:
    write_tensors(folder / WEIGHTS, weights, {})
    write_record(folder / DESCRIPTION, description)


def read_trained(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    description = read_record(folder / DESCRIPTION)
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"{folder} has lost its {WEIGHTS}. Restore it, or delete the folder and train again.")
    return read_tensors(folder / WEIGHTS)[0], description


def copy_trained(source: Path, destination: Path) -> None:
    for name in (START,) if is_trained(destination) else (START, WEIGHTS, DESCRIPTION):
        if is_first_rank() and (name != START or ((source / name).exists() and not (destination / name).exists())):
            with replacing(destination / name) as scratch:
                shutil.copyfile(source / name, scratch)
