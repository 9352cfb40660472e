"""A DataLoader or a Dataset, read once into a temporary file: it may shuffle, augment or be too large to hold."""

import tempfile
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from advbench.base.digests import digest
from advbench.base.errors import require
from advbench.data.image_set import ArrayImages, ImageSet, as_bytes_if_exact, as_floats
from advbench.data.npz import IMAGE_KEYS, LABEL_KEYS

ITEMS_AT_ONCE = 64


def _pair(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        images, labels = (
            [item[key] for key in keys if key in item] for keys in (("pixel_values", "img", *IMAGE_KEYS), LABEL_KEYS)
        )
        require(
            bool(images and labels), f"The data gives {', '.join(map(str, item))}. Name two of them image and label."
        )
        return images[0], labels[0]
    is_pair = isinstance(item, tuple | list) and len(item) >= 2
    require(is_pair, "Give images and labels, or a DataLoader or a Dataset of (image, label) in place of both.")
    return item[0], item[1]


def _image(image: Any) -> Tensor:
    if isinstance(image, Image.Image):
        pixels = np.array(image if image.mode in ("L", "RGB") else image.convert("RGB"))
        return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
    return torch.as_tensor(image)


def _batches(source: Any) -> Iterator[tuple[Any, Any]]:
    is_dataset = isinstance(source, Dataset) or (
        hasattr(source, "__getitem__") and not isinstance(source, list | tuple)
    )
    if isinstance(source, DataLoader) and source.drop_last and hasattr(source.dataset, "__len__"):
        require(
            not len(source.dataset) % (source.batch_size or 1),
            "The DataLoader leaves out its last images. Turn off drop_last.",
        )
    is_indexed = is_dataset and not isinstance(source, IterableDataset)
    items = map(_pair, map(source.__getitem__, range(len(source))) if is_indexed else source)
    for first in items:
        if np.ndim(first[0]) == 4:
            yield first
            continue
        images, labels = zip(first, *islice(items, ITEMS_AT_ONCE - 1), strict=True)
        pixels = list(map(_image, images))
        require(
            len({each.shape for each in pixels}) == 1,
            "The images differ in size. Resize them in the data set's transform.",
        )
        yield torch.stack(pixels), torch.stack([torch.as_tensor(label) for label in labels])


class StreamedImages(ImageSet):
    """Images that came from bytes are kept as bytes."""

    def __init__(self, source: Any) -> None:
        require(
            hasattr(source, "__iter__") or hasattr(source, "__getitem__"),
            f"Cannot read images from {type(source).__name__}.",
        )
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: list[tuple[int, bool]] = []
        labels: list[list[int]] = []
        for batch in _batches(source):
            checked = ArrayImages.checked(*batch, "A batch of the data")
            require(
                not labels or checked.shape == self.shape,
                "The images differ in size. Resize them in the data set's transform.",
            )
            self.shape, pixels = checked.shape, as_floats(checked.images).cpu().contiguous()
            kept = as_bytes_if_exact(pixels).numpy()
            is_bytes = kept.dtype == np.uint8
            self._places += [(start, is_bytes) for start in islice(count(self._file.tell(), kept[0].nbytes), len(kept))]
            kept.tofile(self._file)
            labels.append(checked.labels.tolist())
        require(bool(labels), "The data gave no images. An iterator can be read only once.")
        self.labels = torch.tensor([label for batch in labels for label in batch])
        self.classes = int(self.labels.max()) + 1

    def pixels(self, rows: Tensor) -> Tensor:
        images = torch.empty(len(rows), *self.shape)
        for image, row in zip(images, rows.tolist(), strict=True):
            start, is_bytes = self._places[row]
            self._file.seek(start)
            self._file.readinto(
                (kept := torch.empty(self.shape, dtype=torch.uint8 if is_bytes else torch.float32)).numpy().data
            )
            image.copy_(as_floats(kept))
        return images

    def subset(self, rows: Tensor) -> ArrayImages:
        return ArrayImages(self.pixels(rows), self.labels[rows], self.classes)

    @cached_property
    def digest(self) -> str:
        return digest([self.subset(rows).digest for rows in torch.arange(len(self)).split(ITEMS_AT_ONCE)])
