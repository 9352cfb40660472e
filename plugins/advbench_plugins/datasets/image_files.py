"""Image files, decoded a batch at a time so that memory does not grow with the set."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from advbench import MAX_IMAGE_PIXELS, ImageSet, InputError, Preprocessing

IMAGENET_CROP = Preprocessing((224, 224), 0.875)
# Pillow would otherwise hand some formats, whatever the file's name, to outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
GREY_MODES = ("1", "L", "LA", "I", "F")
LARGEST_KEPT_SIDE = 512
MOST_FILES_READ_FOR_DIGEST = 100_000


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    try:
        with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            _check_pixels(path, image.height, image.width)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{path} cannot be read as an image ({error}). Replace, convert or remove it.") from None


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path} has, or would be resized to, more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Shrink it."
    )


def _check_pixels(path: Path, height: int, width: int) -> None:
    if height * width > MAX_IMAGE_PIXELS:
        raise _too_large(path)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deeper greys at 255, which turns most of an image white."""
    if image.mode[0] not in "IF":
        image = image.convert("RGBA") if image.mode == "P" else image
        if "A" in image.getbands():
            *colours, alpha = (band.getextrema() for band in image.split())
            if alpha[0] != alpha[1] and all(low == high for low, high in colours):
                raise ValueError("its picture lies in its transparency alone, so it needs a background")
        return image
    white = 1 if image.mode == "F" else 65535
    values = np.asarray(image, np.float32) / white
    if not 0 <= values.min() <= values.max() <= 1:
        raise ValueError(f"its pixels leave [0, {white}]")
    if white > 1 and 0 < values.max() * white < 2**12:
        raise ValueError(f"its pixels stop at {values.max() * white:.0f} of {white}, so white is unclear")
    return Image.fromarray((values * 255).round().astype(np.uint8))


def usual_form(paths: Sequence[Path], upright: bool) -> tuple[Preprocessing, int]:
    """The size and channels for a model that states none: those that the images share, or else ImageNet's."""
    sizes, grey = Counter[tuple[int, int]](), True
    for path in paths:
        with _opened(path) as image:
            # A PNG's own method would decode the whole image.
            is_on_its_side = upright and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sizes[image.size if is_on_its_side else (image.height, image.width)] += 1
            grey &= image.mode.partition(";")[0] in GREY_MODES
    [(size, count)] = sizes.most_common(1)
    is_shared = count > len(paths) / 2 and max(size) <= LARGEST_KEPT_SIDE
    return Preprocessing(size) if is_shared else IMAGENET_CROP, 1 if grey else 3


@dataclass(eq=False)
class ImageFiles(ImageSet):
    """`names` are paths within `folder`.

    `alphabetical` says that labels are only the order of the class folders' names, and `upright` that photographs
    are turned as their EXIF data asks.
    """

    folder: Path
    names: Sequence[str]
    labels: Tensor
    classes: int
    preprocessing: Preprocessing
    channels: int
    alphabetical: bool
    upright: bool

    def __post_init__(self) -> None:
        self.shape = (self.channels, *self.preprocessing.size)
        self.crops_itself = self.preprocessing.crop_fraction < 1

    def subset(self, rows: Tensor) -> "ImageFiles":
        return replace(self, names=[self.names[row] for row in rows.tolist()], labels=self.labels[rows.cpu()])

    def check_outputs(self, outputs: int) -> None:
        if outputs != self.classes and (self.alphabetical or int(self.labels.max()) >= outputs):
            raise InputError(
                f"The folders in {self.folder} stand for {self.classes} classes, but the model has {outputs}. "
                "List the model's classes in a classes.txt beside the folders, one a line, in the model's order."
            )

    def pixels(self, rows: Tensor) -> Tensor:
        return self._read(rows, [self._centre] * len(rows))

    def training_pixels(self, rows: Tensor) -> Tensor:
        # Drawn here, in order, so that the threads that decode change nothing.
        return self._read(rows, [partial(self._random_part, draws) for draws in torch.rand(len(rows), 4).tolist()])

    def _read(self, rows: Tensor, crops: Sequence[Callable[[Image.Image], Image.Image]]) -> Tensor:
        batch = np.empty((len(rows), *self.shape), np.uint8)

        def fill(place: np.ndarray, row: int, crop: Callable[[Image.Image], Image.Image]) -> None:
            path = self.folder / self.names[row]
            with _opened(path) as image:
                _check_pixels(path, *self.preprocessing.resized(image.height, image.width))
                turned: Any = ImageOps.exif_transpose(image) if self.upright else image
                converted = _eight_bits(turned).convert("L" if self.channels == 1 else "RGB")
                place[:] = np.atleast_3d(np.asarray(crop(converted))).transpose(2, 0, 1)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill, batch, rows.tolist(), crops))
        return torch.from_numpy(batch)

    def _centre(self, image: Image.Image) -> Image.Image:
        fits = (image.height, image.width) == self.preprocessing.size and self.preprocessing.crop_fraction == 1
        return image if fits else self.preprocessing(image)

    def _random_part(self, draws: Sequence[float], image: Image.Image) -> Image.Image:
        """ImageNet's usual crop, of 8% to 100% of the area and up to 4:3, for images that are cropped at all."""
        if not self.crops_itself:
            return self._centre(image)
        area, ratio = image.width * image.height * (0.08 + 0.92 * draws[0]), (4 / 3) ** (2 * draws[1] - 1)
        width, height = min(image.width, (area * ratio) ** 0.5), min(image.height, (area / ratio) ** 0.5)
        left, top = draws[2] * (image.width - width), draws[3] * (image.height - height)
        box = left, top, min(image.width, left + width), min(image.height, top + height)
        return image.resize(self.preprocessing.size[::-1], Image.Resampling.BILINEAR, box)

    def repeats(self, others: ImageSet) -> int:
        """Copies of the same file. Decoding a whole training set would take as long as an epoch."""
        if not isinstance(others, ImageFiles):
            return super().repeats(others)
        own = [self.folder / name for name in self.names]
        sizes = {path.stat().st_size for path in own}
        alike = (path for path in (others.folder / name for name in others.names) if path.stat().st_size in sizes)
        return sum(map(set(map(_content, alike)).__contains__, map(_content, own)))

    def fingerprints(self) -> list[int]:
        return [int.from_bytes(_content(self.folder / name)) for name in self.names]

    @cached_property
    def digest(self) -> str:
        """Of the files' bytes. For a set as large as ImageNet's training split, of their names, sizes and times."""
        total = hashlib.sha256(repr((self.preprocessing, self.channels, self.classes, self.upright)).encode())
        total.update(self.labels.numpy().tobytes())
        for name in self.names:
            if len(self) <= MOST_FILES_READ_FOR_DIGEST:
                total.update(_content(self.folder / name))
            else:
                status = (self.folder / name).stat()
                total.update(repr((name, status.st_size, status.st_mtime_ns)).encode())
        return total.hexdigest()[:20]


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Replace or remove it.") from None
