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
SPLIT_WORDS = {"train": ("train", "training"), "test": ("test", "testing"), "val": ("val", "valid", "validation")}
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
    forms = [form for word in SPLIT_WORDS.get(split, ()) for form in (f"{word}_{{}}", f"{{}}_{word}")] or ["{}"]
    images, labels = (
        next((names[form.format(key)] for key in keys for form in forms if form.format(key) in names), None)
        for keys in (IMAGE_KEYS, LABEL_KEYS)
    )
    return (images, labels) if images and labels else None


def npz_splits(path: Path) -> list[str]:
    """Which of "train", "test" and "val" the file holds, under keys such as `x_train` or `test_images`.

    A file with several stacks of images, none of them named as held out, is refused.
    """
    held = array_names(path)
    splits = [split for split in SPLIT_WORDS if _members(held, split)]
    if splits in ([], ["train"]) and len(held) > 2 and _count_stacks_of_images(path) > 1:
        raise InputError(
            f"{path} holds {', '.join(held[:20])}, and it is not clear which images are held out for testing. "
            "Name the arrays x_train, y_train, x_test and y_test, or save the test images and labels alone."
        )
    return splits


def _count_stacks_of_images(path: Path) -> int:
    """By the arrays' headers."""
    with _opened(path) as archive:
        files = (archive.open(name) for name in archive.namelist() if name.endswith(".npy"))
        readers = {1: np.lib.format.read_array_header_1_0}
        read = (
            readers.get(np.lib.format.read_magic(file)[0], np.lib.format.read_array_header_2_0)(file) for file in files
        )
        return sum(len(shape) >= 3 for shape, *_ in read)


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
