"""What a data set plugin provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from advbench.data.image_set import ImageSet
from advbench.data.npz import read_npz, write_npz
from advbench.errors import InputError
from advbench.storage import data_folder, locked


@dataclass(frozen=True)
class Preprocessing:
    """How a model wants image files resized and cropped. Normalisation belongs inside the model."""

    size: tuple[int, int]
    crop_fraction: float
    interpolation: str


@dataclass(frozen=True)
class Dataset:
    """`load(split, preprocessing)` returns the "train" or "test" images, or raises InputError.

    `eps` holds the usual radius for each norm. `augment` says whether training may shift and mirror the images.
    """

    name: str
    load: Callable[[str, Preprocessing | None], ImageSet]
    eps: Mapping[str, float]
    augment: bool = False
    description: str = ""


def cached_split(name: str, split: str, fetch: Callable[[], tuple[np.ndarray, np.ndarray]]) -> ImageSet:
    """Read `$ADVBENCH_DATA/<name>/<split>.npz`, which `fetch` fills with images and labels the first time."""
    path = data_folder() / name / f"{split}.npz"
    if not path.exists():
        try:
            with locked(path):
                if not path.exists():
                    write_npz(path, *fetch())
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"{path} is missing and could not be downloaded ({error}). "
                "Copy it from another machine, or set ADVBENCH_DATA to a folder that has it."
            ) from error
    return read_npz(path)
