"""Threat models: a norm ball around each image, cut to [0, 1]."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from advbench.errors import InputError, unknown
from advbench.options import format_eps, parse_number
from advbench.randomness import Randomness

NORMS = ("linf", "l2")


def per_image(values: Tensor) -> Tensor:
    """Shape one value per image so that it broadcasts over a batch of images."""
    return values.view(-1, 1, 1, 1)


@dataclass(frozen=True)
class Threat:
    norm: str
    eps: float

    @classmethod
    def parse(cls, norm: str, eps: str | float) -> "Threat":
        """Build a threat from a user's words, refusing the usual slips."""
        norm, radius = str(norm).lower(), parse_number(eps, "eps")
        if norm not in NORMS:
            raise unknown("norm", norm, NORMS)
        if not 0 <= radius < math.inf:
            raise InputError(f"eps must be finite and not negative, not {eps}.")
        if norm == "linf" and radius >= 1:
            raise InputError(f"eps = {radius:g} covers all of [0, 1] under L∞. Did you mean {radius:g}/255?")
        return cls(norm, radius)

    def __str__(self) -> str:
        return f"{self.norm} {format_eps(self.eps)}"

    def scaled(self, factor: float) -> "Threat":
        return Threat(self.norm, self.eps * factor)

    def per_pixel(self, images: Tensor) -> float:
        """How far every pixel of such an image can move at once."""
        return self.eps / (1 if self.norm == "linf" else math.sqrt(math.prod(images.shape[1:])))

    def size(self, change: Tensor) -> Tensor:
        if self.norm == "linf":
            return change.abs().amax((1, 2, 3))
        return torch.linalg.vector_norm(change, dim=(1, 2, 3))

    def direction(self, gradient: Tensor) -> Tensor:
        """The change of unit size that raises a linear function the most. It is zero where the gradient is."""
        if self.norm == "linf":
            return gradient.sign()
        # Dividing by the largest entry first keeps the squares of a tiny gradient from underflowing.
        gradient = gradient / per_image(gradient.abs().amax((1, 2, 3)).clamp_min(1e-37))
        return gradient / per_image(self.size(gradient).clamp_min(1e-12))

    def noise(self, images: Tensor, randomness: Randomness | None = None) -> Tensor:
        """A random change of size eps or less: uniform in the box for L∞, on the sphere for L2.

        Without `randomness` it comes from torch's global generator, which the trainer seeds.
        """
        if self.norm == "linf":
            unit = torch.rand_like(images) if randomness is None else randomness.uniform(*images.shape[1:])
            return unit.mul_(2 * self.eps).sub_(self.eps)
        normal = torch.randn_like(images) if randomness is None else randomness.normal(*images.shape[1:])
        return self.direction(normal).mul_(self.eps)

    def sample(self, images: Tensor, randomness: Randomness | None = None) -> Tensor:
        return (images + self.noise(images, randomness)).clamp_(0, 1)

    def around(self, images: Tensor) -> "Ball":
        if self.norm == "linf":
            return _Box((images - self.eps).clamp_(min=0), (images + self.eps).clamp_(max=1))
        return _Sphere(images, self.eps)

    def project(self, points: Tensor, images: Tensor) -> Tensor:
        return self.around(images).project_(points.clone())

    def contains(self, points: Tensor, images: Tensor) -> Tensor:
        """Whether each point is finite, in [0, 1] and in its ball, allowing for float32 rounding and no more."""
        slack = 1.2e-7 if self.norm == "linf" else 2e-6 * self.eps + 6e-8 * math.sqrt(math.prod(images.shape[1:]))
        in_range = (points.amin((1, 2, 3)) >= 0) & (points.amax((1, 2, 3)) <= 1)
        return in_range & (self.size(points - images) <= self.eps + slack)


@dataclass(frozen=True)
class _Box:
    lower: Tensor
    upper: Tensor

    def __getitem__(self, rows: Tensor) -> "_Box":
        return _Box(self.lower[rows], self.upper[rows])

    def project_(self, points: Tensor) -> Tensor:
        return points.clamp_(self.lower, self.upper)

    def linear_gain(self, points: Tensor) -> Callable[[Tensor], Tensor]:
        """For a gradient at the points, the most that a linear function could rise within the ball."""
        half = (self.upper - self.lower).div_(2)
        to_centre = (self.lower - points).add_(half)
        return lambda gradient: gradient.abs().mul_(half).addcmul_(gradient, to_centre).sum((1, 2, 3))


@dataclass(frozen=True)
class _Sphere:
    centre: Tensor
    radius: float

    def __getitem__(self, rows: Tensor) -> "_Sphere":
        return _Sphere(self.centre[rows], self.radius)

    def project_(self, points: Tensor) -> Tensor:
        change = points.sub_(self.centre)
        length = torch.linalg.vector_norm(change, dim=(1, 2, 3), keepdim=True)
        return change.mul_((self.radius / length.clamp_min(1e-12)).clamp_(max=1)).add_(self.centre).clamp_(0, 1)

    def linear_gain(self, points: Tensor) -> Callable[[Tensor], Tensor]:
        """An upper bound, which leaves [0, 1] out of account."""
        to_centre = self.centre - points

        def gain(gradient: Tensor) -> Tensor:
            length = torch.linalg.vector_norm(gradient.double(), dim=(1, 2, 3)).float()
            return self.radius * length + (gradient * to_centre).sum((1, 2, 3))

        return gain


Ball = _Box | _Sphere
"""A threat around particular images, with what repeated projections need worked out once."""
