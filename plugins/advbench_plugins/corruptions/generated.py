"""ImageNet-C's corruptions of any other test set, by the imagecorruptions library."""

import warnings
from importlib.util import find_spec
from tempfile import TemporaryFile

import numpy as np
import torch

from advbench import Corruptions, ImageSet, require, tracking
from advbench_plugins.corruptions.published import ALEXNET_ERRORS, SEVERITIES, MappedImages

LEAST_SIDE = 32
OWN_SEEDS = ("impulse_noise", "glass_blur")


def _corrupted(image: np.ndarray, name: str, severity: int, seed: int) -> np.ndarray:
    from imagecorruptions import corrupt

    height, width, channels = image.shape
    padded = np.pad(image, [(0, max(0, LEAST_SIDE - length)) for length in (height, width)] + [(0, 0)], "symmetric")
    np.random.seed(seed)
    found = corrupt(padded, severity, name, **({"seed": seed} if name in OWN_SEEDS else {}))[:height, :width]
    return found if channels == 3 else found.mean(2, keepdims=True).round()


def generate(images: ImageSet) -> Corruptions:
    """Each image's draws follow from its place, so that every model meets the same images."""
    require(
        find_spec("imagecorruptions") is not None,
        'This data set has no published corruptions. To generate them, pip install ".[corruptions]" in the checkout.',
    )
    require(images.shape[0] in (1, 3), f"Corruptions need grey or colour images, not {images.shape[0]} channels.")
    count, state = len(images), np.random.get_state()
    kinds = [(name, severity) for name in ALEXNET_ERRORS for severity in SEVERITIES]
    with TemporaryFile() as file, tracking("Generating corruptions") as show, warnings.catch_warnings(action="ignore"):
        array = np.memmap(file, np.uint8, "w+", shape=(len(kinds) * count, *images.shape[1:], images.shape[0]))
        for row in range(count):
            image = (255 * images.batch(range(row, row + 1))[0][0]).round().byte().permute(1, 2, 0).cpu().numpy()
            for place, kind in enumerate(kinds):
                array[place * count + row] = _corrupted(image, *kind, row * len(kinds) + place)
            show((row + 1) / count)
    np.random.set_state(state)
    sets: dict[str, list[ImageSet]] = {}
    for place, (name, _) in enumerate(kinds):
        sets.setdefault(name, []).append(MappedImages(array, place * count + torch.arange(count), images))
    return Corruptions(sets, flags=["generated"])
