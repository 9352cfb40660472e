"""Labelled images, read a batch at a time."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advbench.base.digests import tensor_digest
from advbench.base.errors import InputError
from advbench.base.limits import MAX_CLASSES


class ImageSet(ABC):
    """`labels` are int64, `shape` is (channels, height, width), and `classes` bounds the labels."""

    labels: Tensor
    shape: tuple[int, ...]
    classes: int
    crops_itself = False

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def pixels(self, rows: Tensor) -> Tensor:
        """Those images as N×C×H×W: uint8, or floats in [0, 1]."""

    @abstractmethod
    def subset(self, rows: Tensor) -> "ImageSet": ...

    @property
    @abstractmethod
    def digest(self) -> str:
        """Changes whenever a pixel or a label does."""

    def check_outputs(self, outputs: int) -> None:
        """Raise InputError if the labels cannot be those of a model with this many classes."""
        if int(self.labels.max()) >= outputs:
            raise InputError(
                f"The labels go up to {int(self.labels.max())}, but the model has only {outputs} classes. "
                "Labels count from 0. Check that the model and the data set belong together."
            )

    def check_readable(self) -> None:
        """Meet now any error in decoding, which would otherwise wait until the model is trained."""
        for rows in torch.arange(len(self)).split(256):
            self.pixels(rows)

    def repeats(self, others: "ImageSet") -> int:
        """How many of these images are among the others too."""

        def contents(images: ImageSet) -> Iterator[bytes]:
            for rows in torch.arange(len(images)).split(1024):
                pixels = as_bytes(images.pixels(rows).cpu())
                yield from (hashlib.sha256(image.tobytes()).digest() for image in pixels.numpy())

        return sum(map(set(contents(others)).__contains__, contents(self)))

    def training_pixels(self, rows: Tensor) -> Tensor:
        """A set that decodes files may crop them at random here, using torch's global generator.

        It then sets `crops_itself`.
        """
        return self.pixels(rows)

    def to(self, device: torch.device) -> "ImageSet":
        """The same set, held on `device` if it is held in memory at all."""
        return self

    def batch(self, rows: Tensor | range, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
        """Float32 images in [0, 1] and their labels, as new tensors."""
        rows = torch.arange(rows.start, min(rows.stop, len(self))) if isinstance(rows, range) else rows
        return as_floats(self.pixels(rows).to(device)), self.labels[rows.to(self.labels.device)].to(device)


def as_floats(pixels: Tensor) -> Tensor:
    # CUDA divides by a plain number through its reciprocal, which would put 126 grey levels one bit off the CPU's.
    white = torch.full((), 255.0, device=pixels.device)
    return pixels.float().div_(white) if pixels.dtype == torch.uint8 else pixels.float()


def as_bytes(pixels: Tensor) -> Tensor:
    return pixels if pixels.dtype == torch.uint8 else (pixels * 255).round_().byte()


def as_bytes_if_exact(pixels: Tensor) -> Tensor:
    return levels if torch.equal(as_floats(levels := as_bytes(pixels)), pixels) else pixels


class ArrayImages(ImageSet):
    """Images held in one tensor."""

    def __init__(self, images: Tensor, labels: Tensor, classes: int) -> None:
        self.images, self.labels, self.classes = images, labels, classes
        self.shape = tuple(images.shape[1:])

    @classmethod
    def checked(cls, images: Any, labels: Any, source: str = "The input") -> "ArrayImages":
        """From a user's N×C×H×W images and labels, tensors or arrays. `source` names them in errors."""
        pixels, targets = _as_tensor(images, f"{source}'s images"), _as_tensor(labels, f"{source}'s labels")
        if pixels.ndim != 4 or not pixels.numel():
            raise InputError(
                f"{source} has images of shape {tuple(pixels.shape)}. Give N×C×H×W, with at least one image."
            )
        is_table = targets.ndim == 2 and targets.shape[1] > 1
        if is_table and ((targets == 0) | (targets == 1)).all() and (targets.double().sum(1) == 1).all():
            targets = targets.double().argmax(1)
        targets = targets[:, 0] if targets.shape[1:] == (1,) else targets
        if targets.shape != pixels.shape[:1]:
            raise InputError(
                f"{source} has {len(pixels)} images but labels of shape {tuple(targets.shape)}. "
                "Give one class index, or one one-hot row, per image."
            )
        if (targets.double() != targets.long()).any() or targets.long().min() < 0:
            raise InputError(f"{source} has labels that are negative or not whole numbers. Give class indices from 0.")
        if targets.long().max() >= MAX_CLASSES:
            raise InputError(f"{source} has labels past the limit of {MAX_CLASSES:,} classes. Number them from 0.")
        return cls(_in_range(pixels, source), targets.long(), int(targets.long().max()) + 1)

    def pixels(self, rows: Tensor) -> Tensor:
        return self.images[rows.to(self.images.device)].contiguous()

    def subset(self, rows: Tensor) -> "ArrayImages":
        return ArrayImages(self.pixels(rows), self.labels[rows.to(self.labels.device)], self.classes)

    def to(self, device: torch.device) -> "ArrayImages":
        return ArrayImages(self.images.to(device), self.labels.to(device), self.classes)

    @cached_property
    def digest(self) -> str:
        return tensor_digest({"images": self.images, "labels": self.labels})


def _as_tensor(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        array = np.asarray(values)
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} are not an array of numbers ({error}).") from None


def _in_range(pixels: Tensor, source: str) -> Tensor:
    if pixels.dtype == torch.uint8:
        return pixels
    if not pixels.is_floating_point():
        raise InputError(
            f"{source} has images of type {pixels.dtype}, in [{int(pixels.long().min())}, {int(pixels.long().max())}]. "
            "Give uint8, or floats in [0, 1]."
        )
    low, high = (float(bound) for bound in torch.aminmax(pixels))
    # Resizing overshoots [0, 1] by a rounding error, which is no reason to refuse an image.
    if not -1e-5 <= low <= high <= 1 + 1e-5:
        raise InputError(
            f"{source} has pixels in [{low:.4g}, {high:.4g}], but images must be uint8 or floats in [0, 1]. "
            "Put normalisation inside the model, or give it as normalize=, so that eps is measured in pixels."
        )
    return pixels if low >= 0 and high <= 1 else pixels.clamp(0, 1)
