"""What data sets that are given by their path have in common."""

import hashlib
from pathlib import Path

import numpy as np
import torch

from advbench import ImageSet, InputError
from advbench_plugins.datasets.layout import split_named

PATH_EPS = {"linf": 8 / 255, "l2": 0.5}


def name_of(path: Path) -> str:
    """A name for boards. "test" alone would say nothing."""
    name = path.name if path.is_dir() else path.stem
    return f"{path.parent.name}-{name}" if split_named(name) and name.isalpha() else name


def no_training_split(path: Path) -> InputError:
    return InputError(f"{path} has no training split. Give a data set with both train and test.")


def is_sorted_by_class(images: ImageSet) -> bool:
    return 1 < len(images.labels.unique_consecutive()) == len(images.labels.unique()) < len(images)


def shuffled(images: ImageSet) -> ImageSet:
    """A fixed order in which the first N images are a fair sample. NumPy promises never to change RandomState."""
    return images.subset(torch.from_numpy(np.random.RandomState(0).permutation(len(images))))


def pixel_fingerprints(images: ImageSet) -> list[int]:
    rows = torch.arange(len(images)).split(1024)
    return [int.from_bytes(hashlib.sha256(image).digest()) for part in rows for image in images.pixels(part).numpy()]
