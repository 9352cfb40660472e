"""Data sets that torchvision downloads and checks. They are then cached as .npz files."""

from collections.abc import Mapping
from tempfile import TemporaryDirectory

import numpy as np

from advbench import Dataset, ImageSet, Preprocessing, cached_split


def downloaded(name: str, torchvision_class: str, eps: Mapping[str, float], *, augment: bool) -> Dataset:
    def fetch(split: str) -> tuple[np.ndarray, np.ndarray]:
        import torchvision

        with TemporaryDirectory() as folder:
            source = getattr(torchvision.datasets, torchvision_class)(folder, train=split == "train", download=True)
        return np.asarray(source.data), np.asarray(source.targets)

    def load(split: str, _preprocessing: Preprocessing | None) -> ImageSet:
        return cached_split(name, split, lambda: fetch(split))

    return Dataset(name, load, eps, augment, f"torchvision's {torchvision_class}")
