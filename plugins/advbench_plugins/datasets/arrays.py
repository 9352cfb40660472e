"""Data sets in `.npz` files."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from advbench import ArrayImages, Dataset, ImageSet, InputError, Preprocessing, npz_splits, read_npz
from advbench_plugins.datasets.layout import SPLIT_WORDS
from advbench_plugins.datasets.paths import (
    PATH_EPS,
    is_sorted_by_class,
    name_of,
    no_training_split,
    pixel_fingerprints,
    shuffled,
)


def open_npz(path: Path) -> Dataset:
    return _open(path, {split: (path, split) for split in npz_splits(path)} or {"test": (path, "")})


def open_npz_folder(folder: Path) -> Dataset | None:
    files = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".npz")
    named = (
        (split, file)
        for file in files
        for split, words in SPLIT_WORDS.items()
        if re.fullmatch(words, file.stem.lower())
    )
    sources = {split: (file, "") for split, file in named}
    if list(sources) == ["train"] and len(files) > 1:
        held = ", ".join(file.name for file in files[:20])
        raise InputError(f"{folder} holds {held}. Name the images that are held out for testing test.npz.")
    return _open(folder, sources) if sources else None


def _open(path: Path, sources: Mapping[str, tuple[Path, str]]) -> Dataset:
    test = next(split for split in ("test", "val", "train") if split in sources)
    is_divided = "train" in sources and test != "train"

    @cache
    def test_set() -> ArrayImages:
        return read_npz(*sources[test])

    def load(split: str, _preprocessing: Preprocessing | None) -> ImageSet:
        if split == "test":
            return shuffled(test_set()) if is_sorted_by_class(test_set()) else test_set()
        if not is_divided:
            raise no_training_split(path)
        training = read_npz(*sources["train"])
        if training.shape != test_set().shape:
            raise InputError(f"{path} has training images of {training.shape}, but test images of {test_set().shape}.")
        training.classes = max(training.classes, test_set().classes)
        return training

    return Dataset(name_of(path), load, PATH_EPS, path=path, fingerprints=None if is_divided else pixel_fingerprints)
