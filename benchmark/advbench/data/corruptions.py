"""A test set followed by its corrupted copies, as one set of images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from advbench.base.digests import digest
from advbench.base.errors import require
from advbench.data.image_set import ImageSet, as_floats


@dataclass(frozen=True)
class Corruptions:
    """`sets` has each corruption's test images at each severity. `baselines` are the errors that mCE divides by."""

    sets: Mapping[str, Sequence[ImageSet]]
    baselines: Mapping[str, float] = field(default_factory=dict)
    flags: Sequence[str] = ()


class CorruptedImages(ImageSet):
    def __init__(self, clean: ImageSet, corruptions: Corruptions) -> None:
        self.clean, self.corruptions = clean, corruptions
        self.parts = [clean, *(each for severities in corruptions.sets.values() for each in severities)]
        is_alike = all((len(each), each.shape) == (len(clean), clean.shape) for each in self.parts)
        require(is_alike, f"Each corruption needs {len(clean):,} images of shape {clean.shape}, as the test set has.")
        self.labels = torch.cat([each.labels.cpu() for each in self.parts])
        self.shape, self.classes = clean.shape, clean.classes

    @property
    def record(self) -> dict[str, Any]:
        severities = {name: len(sets) for name, sets in self.corruptions.sets.items()}
        return {"severities": severities, "baselines": dict(self.corruptions.baselines)}

    def pixels(self, rows: Tensor) -> Tensor:
        parts, places = rows.cpu() // len(self.clean), rows.cpu() % len(self.clean)
        pixels = torch.empty(len(rows), *self.shape)
        for part in parts.unique().tolist():
            pixels[parts == part] = as_floats(self.parts[part].pixels(places[parts == part]).cpu())
        return pixels

    def subset(self, rows: Tensor) -> ImageSet:
        return self.clean.subset(rows)

    def check_outputs(self, outputs: int) -> None:
        self.clean.check_outputs(outputs)

    @cached_property
    def digest(self) -> str:
        return digest([each.digest for each in self.parts])
