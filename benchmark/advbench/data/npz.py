"""The `.npz` form of a set of images: `images` as N×H×W[×C], and `labels`."""

from pathlib import Path

import numpy as np

from advbench.data.image_set import ArrayImages
from advbench.storage import replacing


def read_npz(path: Path) -> ArrayImages:
    with np.load(path, allow_pickle=False) as archive:
        images, labels = archive["images"], archive["labels"]
    images = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
    return ArrayImages.checked(images, labels, str(path))


def write_npz(path: Path, images: np.ndarray, labels: np.ndarray) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, images=images, labels=labels)
