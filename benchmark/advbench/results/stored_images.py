"""The images of a chunk, kept as changes to the test images. It needs no torch, so the site can read them."""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from advbench.base.errors import InputError
from advbench.base.storage import opened_tensors

EXACT = -1.0
"""The step of an image that is kept whole. That of an unchanged image is 0."""


class Changes(NamedTuple):
    """`levels` has a row for each positive step, `exact` one for each that is EXACT, and `sizes` one for each image."""

    steps: np.ndarray
    levels: np.ndarray
    exact: np.ndarray
    sizes: np.ndarray

    def packed(self) -> dict[str, np.ndarray]:
        packer = zlib.compressobj(strategy=zlib.Z_RLE)
        deflated = bytearray(packer.compress(self.levels.tobytes()) + packer.flush())
        return self._asdict() | {"levels": np.frombuffer(deflated, np.uint8)}


def changed(originals: np.ndarray, steps: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Two separate float32 operations on the host, so that every machine gets the same bits."""
    return (originals + levels.astype(np.float32) * steps.reshape(-1, 1, 1, 1)).clip(0, 1)


def whole_images(path: Path, most: int | None = None) -> np.ndarray | None:
    """The first images of a chunk that needs no originals: the clean one, or any of format 1."""
    with opened_tensors(path, "np") as (file, _):
        if "images" not in list(file.keys()):
            return None
        images = file.get_tensor("images")[:most]
    return images / np.float32(255) if images.dtype == np.uint8 else images


def stored_images(path: Path, originals: np.ndarray) -> np.ndarray:
    """As many of a chunk's first images as there are originals."""
    if (images := whole_images(path, len(originals))) is not None:
        return images
    with opened_tensors(path, "np") as (file, _):
        steps, deflated, exact = (file.get_tensor(name) for name in ("steps", "levels", "exact"))
    steps = steps[: len(originals)]
    images, coarse, whole = originals[: len(steps)].copy(), steps > 0, steps == EXACT
    try:
        if size := int(coarse.sum()) * originals[0].size:
            levels = np.frombuffer(zlib.decompressobj().decompress(deflated.tobytes(), size), np.int8)
            images[coarse] = changed(images[coarse], steps[coarse], levels.reshape(images[coarse].shape))
        images[whole] = exact[: whole.sum()]
    except (zlib.error, ValueError, IndexError) as error:
        raise InputError(f"{path} is damaged, or is of other test images ({error}).") from None
    return images
