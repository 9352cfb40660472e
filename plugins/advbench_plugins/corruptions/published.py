"""CIFAR-10-C, CIFAR-100-C and ImageNet-C, in the layouts of their archives."""

import hashlib
import tarfile
from collections.abc import Sequence
from functools import cached_property
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlopen

import numpy as np
import torch
from torch import Tensor

from advbench import Corruptions, ImageSet, InputError, Preprocessing, data_folder, require, say
from advbench_plugins.datasets.folders import open_folder

ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}
"""On ImageNet-C, as its authors give them."""
SEVERITIES = range(1, 6)
ZENODO = "https://zenodo.org/records"
CIFAR = {"cifar10": ("CIFAR-10-C", 2535967), "cifar100": ("CIFAR-100-C", 3555552)}
IMAGENET = "ImageNet-C", 2235448, ("noise", "blur", "weather", "digital")


class MappedImages(ImageSet):
    """Rows of an N×H×W×C file of bytes, which are read only when they are asked for."""

    def __init__(self, array: np.ndarray, rows: Tensor, like: ImageSet) -> None:
        self.array, self.rows, self.like = array, rows, like
        self.labels, self.classes, self.shape = like.labels, like.classes, (array.shape[3], *array.shape[1:3])

    def pixels(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self.array[self.rows[rows].numpy()]).permute(0, 3, 1, 2)

    def subset(self, rows: Tensor) -> "MappedImages":
        return MappedImages(self.array, self.rows[rows], self.like.subset(rows))

    @cached_property
    def digest(self) -> str:
        found = hashlib.sha256()
        for rows in self.rows.split(1024):
            found.update(self.array[rows.numpy()].tobytes())
        return found.hexdigest()


def _array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read ({error}). Unpack its archive there again.") from None


def by_severity(path: Path, images: ImageSet) -> list[ImageSet]:
    """A file of five blocks, each of which starts with these test images."""
    array = _array(path)
    block = len(array) // len(SEVERITIES) if array.ndim == 4 else 0
    is_sound = array.dtype == np.uint8 and block >= len(images) and not len(array) % len(SEVERITIES)
    require(
        is_sound,
        f"{path} holds {array.dtype} of shape {array.shape}, and not five blocks "
        f"of {len(images):,} or more images as N×H×W×C bytes.",
    )
    return [MappedImages(array, (severity - 1) * block + torch.arange(len(images)), images) for severity in SEVERITIES]


def _folder(name: str, record: int, archives: Sequence[str], size: str) -> Path:
    """A folder appears only once all its archives are unpacked."""
    if found := [each for each in data_folder().glob("*") if each.name.lower() == name.lower()]:
        return found[0]
    say(f"Downloading {name}, {size}, into {data_folder()}.")
    data_folder().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=data_folder(), prefix=".download-") as scratch:
        for address in (f"{ZENODO}/{record}/files/{archive}.tar" for archive in archives):
            try:
                with urlopen(address, timeout=60) as stream, tarfile.open(fileobj=stream, mode="r|*") as archive:
                    archive.extractall(Path(scratch, name), filter="data")
            except (OSError, HTTPException, tarfile.TarError) as error:
                raise InputError(
                    f"{data_folder() / name} is missing and could not be downloaded ({error}). Unpack {address} there."
                ) from None
        inner = Path(scratch, name, name)
        return (inner if inner.is_dir() else inner.parent).rename(data_folder() / name)


def cifar(dataset: str, images: ImageSet) -> Corruptions:
    name, record = CIFAR[dataset]
    folder = _folder(name, record, [name], "2.9 GB")
    sets = {each: by_severity(folder / f"{each}.npy", images) for each in ALEXNET_ERRORS}
    labels = _array(folder / "labels.npy")[: len(images)]
    require(
        labels.tolist() == images.labels.tolist(), f"{folder / 'labels.npy'} is not that of {dataset}'s test images."
    )
    return Corruptions(sets)


def imagenet(images: ImageSet) -> Corruptions:
    """Its files are cropped already, so they are at most resized."""
    folder = _folder(*IMAGENET, "about 50 GB")

    def first_images(corruption: str, severity: int) -> ImageSet:
        found = [*folder.glob(f"{corruption}/{severity}/"), *folder.glob(f"*/{corruption}/{severity}/")]
        require(bool(found), f"{folder} has no {corruption}/{severity}/. Unpack all four archives there.")
        whole = open_folder(found[0]).load("test", Preprocessing((images.shape[1], images.shape[2])))
        require(len(whole) >= len(images), f"{found[0]} has only {len(whole):,} images. Give a smaller --n.")
        return whole.subset(torch.arange(len(images)))

    sets = {name: [first_images(name, severity) for severity in SEVERITIES] for name in ALEXNET_ERRORS}
    return Corruptions(sets, ALEXNET_ERRORS)
