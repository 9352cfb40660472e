"""Bring an image to the size that a model wants."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from advbench.base.errors import InputError

INTERPOLATIONS = ("nearest", "bilinear", "bicubic")


@dataclass(frozen=True)
class Preprocessing:
    """How a model wants images resized and cropped to `size`, (height, width). Normalisation belongs inside the model.

    The image is first resized to `size` / `crop_fraction`. "center" keeps its proportions, "squash" does not, and
    "crop" skips this step.
    """

    size: tuple[int, int]
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    mode: Literal["center", "squash", "crop"] = "center"

    def __post_init__(self) -> None:
        if self.interpolation not in INTERPOLATIONS or self.mode not in ("center", "squash", "crop"):
            raise InputError(
                f"Cannot preprocess with {self.interpolation!r} interpolation in mode {self.mode!r}. "
                "Use nearest, bilinear or bicubic, and center, squash or crop."
            )

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """An image's size before the crop, rounded as torchvision and timm round it."""
        rows, columns = (math.floor(side / self.crop_fraction) for side in self.size)
        if self.mode != "center":
            return (rows, columns) if self.mode == "squash" else (height, width)
        if rows != columns:
            ratio = min(height / rows, width / columns)
            return round(height / ratio), round(width / ratio)
        return (rows, int(rows * width / height)) if height <= width else (int(rows * height / width), rows)

    def __call__(self, image: Any) -> Any:
        """Resize and crop a Pillow image, or a batch of tensors."""
        from torchvision.transforms import InterpolationMode, functional

        size = self.resized(*functional.get_dimensions(image)[1:])
        resized = functional.resize(image, list(size), InterpolationMode(self.interpolation), antialias=True)
        return functional.center_crop(resized, list(self.size))
