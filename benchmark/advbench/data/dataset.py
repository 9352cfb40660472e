"""What a data set plugin provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import torch

from advbench.base.errors import InputError
from advbench.base.storage import data_folder, locked
from advbench.data.image_set import ImageSet
from advbench.data.npz import read_npz, write_npz
from advbench.data.preprocessing import Preprocessing

HELD_OUT = "-held-out"


@dataclass(frozen=True)
class Dataset:
    """`load(split, preprocessing)` returns the "train" or "test" images, or raises InputError.

    `eps` holds the usual radius for each norm. `augment` says whether training may shift and mirror the images.
    `path` is what `--dataset` needs to find the set again, if its name will not do. A published site shows the images
    of a `public` set without being asked.

    A set that is all test images can offer `fingerprints(test_set)`, a whole number for each image that depends only
    on its content. It can then be divided for training.
    """

    name: str
    load: Callable[[str, Preprocessing | None], ImageSet]
    eps: Mapping[str, float]
    augment: bool = False
    description: str = ""
    class_names: Sequence[str] = ()
    path: Path | None = None
    fingerprints: Callable[[Any], Sequence[int]] | None = None
    public: bool = False

    def for_training(self) -> "Dataset":
        """This set if it has a training split. Otherwise one of another name, which holds out a fifth for testing.

        Content decides which fifth, so no renaming, reordering, copying or adding of images moves one across.
        """
        if (fingerprints := self.fingerprints) is None:
            return self

        def load(split: str, preprocessing: Preprocessing | None) -> ImageSet:
            whole = self.load("test", preprocessing)
            held_out = torch.tensor([fingerprint % 5 == 0 for fingerprint in fingerprints(whole)])
            if held_out.all() or not held_out.any():
                raise InputError(f"{self.name} has too few images to hold some out. Give it train and test splits.")
            return whole.subset((held_out if split == "test" else ~held_out).nonzero()[:, 0])

        return replace(self, name=self.name + HELD_OUT, load=load, fingerprints=None)

    def for_model_trained_on(self, name: str) -> "Dataset":
        """A model that learnt from a divided set may have seen these images under any name, so they are divided too."""
        return self.for_training() if name.endswith(HELD_OUT) else self


def cached_split(name: str, split: str, fetch: Callable[[], tuple[np.ndarray, np.ndarray]]) -> ImageSet:
    """Read `$ADVBENCH_DATA/<name>/<split>.npz`, which `fetch` fills with images and labels the first time."""
    path = data_folder() / name / f"{split}.npz"
    if not path.exists():
        try:
            with locked(path):
                if not path.exists():
                    write_npz(path, *fetch())
        except (OSError, RuntimeError, HTTPException, EOFError) as error:
            raise InputError(
                f"{path} is missing and could not be downloaded ({error}). "
                "Copy it from another machine, or set ADVBENCH_DATA to a folder that has it."
            ) from error
    return read_npz(path)
