"""Data sets that torchvision downloads and checks. They are then cached as .npz files."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np

from advbench import Dataset, ImageSet, Preprocessing, cached_split

SPLITS = ("train", "test")


def _fetch(torchvision_class: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Both splits, since one archive often holds them."""
    import torchvision

    kind = getattr(torchvision.datasets, torchvision_class)
    # Standard output is kept for --json.
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        if torchvision_class == "SVHN":
            sources = {split: kind(folder, split=split, download=True) for split in SPLITS}
            return {split: (each.data.transpose(0, 2, 3, 1), each.labels) for split, each in sources.items()}
        sources = {split: kind(folder, train=split == "train", download=True) for split in SPLITS}
        return {split: (np.asarray(each.data), np.asarray(each.targets)) for split, each in sources.items()}


def downloaded(
    name: str, torchvision_class: str, eps: Mapping[str, float], class_names: Sequence[str], *, augment: bool
) -> Dataset:
    def load(split: str, _preprocessing: Preprocessing | None) -> ImageSet:
        fetched: dict[str, tuple[np.ndarray, np.ndarray]] = {}

        def fetch() -> tuple[np.ndarray, np.ndarray]:
            fetched.update(_fetch(torchvision_class))
            return fetched[split]

        images = cached_split(name, split, fetch)
        for other in fetched.keys() - {split}:
            cached_split(name, other, partial(fetched.__getitem__, other))
        return images

    return Dataset(name, load, eps, augment, f"torchvision's {torchvision_class}", class_names)
