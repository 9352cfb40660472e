"""Read the adversarial images that somebody brings, in the files and layouts that attack libraries write."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advbench.base.errors import InputError, require
from advbench.data.image_set import ArrayImages, ImageSet
from advbench.data.npz import array_names, read_arrays
from advbench.models.weights import read_checkpoint

_IMAGE_KEYS = ("adversarial", "x_adv", "adv_complete", "images")


def read_submission(source: Any, test_set: ImageSet) -> tuple[Tensor, Tensor]:
    """The test images' indices and their replacements, from a file, an array, or a mapping of arrays."""
    name = str(source) if isinstance(source, str | Path) else "The submission"
    content = _read(Path(source).expanduser()) if isinstance(source, str | Path) else source
    arrays = dict(content) if isinstance(content, Mapping) else {"images": content}
    others = [key for key in arrays if key not in ("indices", "labels")]
    key = next((key for key in _IMAGE_KEYS if key in arrays), others[0] if len(others) == 1 else None)
    require(key is not None, f"{name} holds {', '.join(map(str, arrays)) or 'nothing'}. Name the images `images`.")
    pixels = _as_batch(_tensor(arrays[key], name), test_set.shape, name)
    count = len(test_set)
    indices = _tensor(arrays.get("indices", range(len(pixels))), name).flatten()
    require(
        len(indices) == len(pixels) == len(indices.unique()) and bool((indices == indices.long().abs()).all()),
        f"{name} needs one index for each of its {len(pixels)} images: whole numbers from 0, none of them twice.",
    )
    # Images of a larger test set are fine: the row was scored on the first n.
    scored, indices = indices < count, indices.long()
    require(bool(scored.any()), f"{name} has no image among the {count} that this row was scored on.")
    if "labels" in arrays:
        labels = _tensor(arrays["labels"], name).flatten()
        require(
            len(labels) == len(pixels) and bool((labels[scored] == test_set.labels[indices[scored]].cpu()).all()),
            f"The labels in {name} are not those of the test images. Keep the test set's order, or add `indices`.",
        )
    checked = ArrayImages.checked(pixels[scored], indices[scored] * 0, name)
    return indices[scored], checked.batch(range(len(checked)))[0]


def _read(path: Path) -> Any:
    require(path.is_file(), f"{path} is not a file. Give an .npz, .npy, .safetensors or .pt file of images.")
    if path.suffix.lower() == ".npz":
        return dict(zip(names := array_names(path), read_arrays(path, names), strict=True))
    if path.suffix.lower() != ".npy":
        return read_checkpoint(path)
    try:
        return np.load(path, mmap_mode="c", allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise InputError(f"{path} cannot be read as arrays of numbers ({error}). Save it with numpy.savez.") from None


def _tensor(values: Any, name: str) -> Tensor:
    try:
        return values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} holds something other than an array of numbers ({error}).") from None


def _as_batch(pixels: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    channels, height, width = shape
    if pixels.shape[1:] == shape:
        return pixels
    if pixels.shape[1:] == (height, width, channels):
        return pixels.permute(0, 3, 1, 2)
    if pixels.shape[1:] == (height, width) and channels == 1:
        return pixels[:, None]
    raise InputError(
        f"{name} has images of shape {tuple(pixels.shape)}. "
        f"Give N×{channels}×{height}×{width} or N×{height}×{width}×{channels}."
    )
