from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from advbench import Ball, Randomness, Threat, require


class Linf(Threat):
    """L∞: no pixel moves by more than eps."""

    name = "linf"

    @classmethod
    def parse(cls, eps: str | float) -> Self:
        radius = (threat := super().parse(eps)).eps
        require(radius < 1, f"eps = {radius:g} covers all of [0, 1] under L∞. Did you mean {radius:g}/255?")
        return threat

    def size(self, change: Tensor) -> Tensor:
        return change.abs().amax((1, 2, 3))

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, points: Tensor, images: Tensor) -> Tensor:
        return self.around(images).project_(points.clone())

    def tolerance(self, images: Tensor) -> float:
        return 1.2e-7

    def around(self, images: Tensor) -> Ball:
        return _Box(self, images, (images - self.eps).clamp_(min=0), (images + self.eps).clamp_(max=1))

    def noise(self, images: Tensor, randomness: Randomness | None = None) -> Tensor:
        unit = torch.rand_like(images) if randomness is None else randomness.uniform(*images.shape[1:])
        return unit.mul_(2 * self.eps).sub_(self.eps)


@dataclass(frozen=True)
class _Box(Ball):
    lower: Tensor
    upper: Tensor

    def project_(self, points: Tensor) -> Tensor:
        return points.clamp_(self.lower, self.upper)

    def linear_gain(self) -> Callable[[Tensor], Tensor]:
        half = (self.upper - self.lower).div_(2)
        to_centre = (self.lower - self.images).add_(half)
        return lambda gradient: gradient.abs().mul_(half).addcmul_(gradient, to_centre).sum((1, 2, 3))
