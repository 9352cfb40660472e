"""Images and labels in an `.npz`, under the names and in the layouts that people use."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch

from advbench.base.errors import InputError
from advbench.base.limits import opened_archive
from advbench.base.storage import replacing
from advbench.data.image_set import ArrayImages

IMAGE_KEYS = ("images", "image", "imgs", "x", "data", "arr_0")
LABEL_KEYS = ("labels", "label", "y", "targets", "arr_1")
_BYTES_AT_ONCE = 2**24


@contextmanager
def _opened(path: Path) -> Iterator[ZipFile]:
    try:
        with opened_archive(path) as archive:
            yield archive
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(
            f"{path} does not fit in memory ({error}). A folder of images is read as it is used."
        ) from None
    except (OSError, BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError, TokenError) as error:
        raise InputError(
            f"{path} cannot be read as an .npz of numeric arrays ({error}). Fetch it again, or write it with "
            "numpy.savez(file, images=..., labels=...), with all images the same size."
        ) from None


def array_names(path: Path) -> list[str]:
    with _opened(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_arrays(path: Path, names: Sequence[str]) -> list[np.ndarray]:
    with _opened(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        return [np.lib.format.read_array(archive.open(members[name]), allow_pickle=False) for name in names]


def _members(held: Sequence[str], split: str) -> tuple[str, str] | None:
    names = {name.lower(): name for name in held}
    forms = (f"{split}_{{}}", f"{{}}_{split}") if split else ("{}",)
    images, labels = (
        next((names[form.format(key)] for key in keys for form in forms if form.format(key) in names), None)
        for keys in (IMAGE_KEYS, LABEL_KEYS)
    )
    return (images, labels) if images and labels else None


def npz_splits(path: Path) -> list[str]:
    """Which of "train", "test" and "val" the file holds, under keys such as `x_train` or `test_images`."""
    return [split for split in ("train", "test", "val") if _members(array_names(path), split)]


def read_npz(path: Path, split: str = "") -> ArrayImages:
    """`split` is one of `npz_splits`, or empty for the plain keys."""
    members = _members(held := array_names(path), split)
    if members is None:
        found = ", ".join(held[:20]) or "nothing"
        raise InputError(f"{path} holds {found}. It needs arrays named `images` and `labels`.")
    images, labels = read_arrays(path, members)
    if images.ndim not in (3, 4):
        raise InputError(f"{path} has images of shape {images.shape}. Give N×H×W, N×H×W×C or N×C×H×W.")
    checked = ArrayImages.checked(_channels_first(_as_bytes(images)), labels, str(path))
    if checked.images.dtype != torch.uint8:
        checked.images = checked.images.float()
    return checked


def _channels_first(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    already = images.shape[1] <= images.shape[3] and images.shape[3] > 4
    return images if already else images.transpose(0, 3, 1, 2)


def _as_bytes(images: np.ndarray) -> np.ndarray:
    """The uint8 images that these were made from, if there are any."""
    if images.dtype == np.uint8 or not images.size or images.dtype.kind not in "biuf":
        return images
    low, high = images.min(), images.max()
    if images.dtype.kind in "iu":
        # Whole numbers that stop at 1 could be black and white, or could be nearly black.
        return images.astype(np.uint8) if low >= 0 and 1 < high <= 255 else images
    if not 0 <= low <= high <= 1:
        return images
    levels, step = np.empty(images.shape, np.uint8), max(1, _BYTES_AT_ONCE // images[0].nbytes)
    for start in range(0, len(images), step):
        scaled = images[start : start + step].astype(np.float32) * 255
        levels[start : start + step] = rounded = scaled.round()
        if np.abs(scaled - rounded).max() > 1e-4:
            return images
    return levels


def write_npz(path: Path, images: np.ndarray, labels: np.ndarray) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, images=images, labels=labels)
