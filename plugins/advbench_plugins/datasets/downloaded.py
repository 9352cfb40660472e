"""Data sets that torchvision downloads and checks. They are then cached as .npz files."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from tempfile import TemporaryDirectory

import numpy as np

from advbench import Dataset, ImageSet, Preprocessing, cached_split


def _fetch(torchvision_class: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    import torchvision

    kind = getattr(torchvision.datasets, torchvision_class)
    # Standard output is kept for --json.
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        if torchvision_class == "SVHN":
            source = kind(folder, split=split, download=True)
            return source.data.transpose(0, 2, 3, 1), source.labels
        source = kind(folder, train=split == "train", download=True)
        return np.asarray(source.data), np.asarray(source.targets)


def downloaded(
    name: str, torchvision_class: str, eps: Mapping[str, float], class_names: Sequence[str], *, augment: bool
) -> Dataset:
    def load(split: str, _preprocessing: Preprocessing | None) -> ImageSet:
        return cached_split(name, split, lambda: _fetch(torchvision_class, split))

    return Dataset(name, load, eps, augment, f"torchvision's {torchvision_class}", class_names)
