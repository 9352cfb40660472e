"""The interface of a threat model: which changes to an image are admissible, and how to move among them."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from advbench.base.errors import require
from advbench.base.numbers import ANY_RADIUS, EIGHT_BIT, format_eps, parse_number
from advbench.base.randomness import Randomness
from advbench.data.image_set import as_bytes, as_floats

DEFAULT_NORM = "linf"
MOMENTUM = 0.6


def per_image(values: Tensor) -> Tensor:
    """Shape one value per image so that it broadcasts over a batch of images."""
    return values.view(-1, 1, 1, 1)


def is_eight_bit(images: Tensor) -> Tensor:
    return (images * 255 - (images * 255).round()).abs().amax((1, 2, 3)) < 1e-3


@dataclass(frozen=True)
class Threat(ABC):
    """The changes of size `eps` or less that stay in [0, 1].

    A subclass needs a `name` and the three abstract methods. The others have defaults that it may improve on.
    """

    name: ClassVar[str]
    sparse: ClassVar[bool] = False
    """True if the best changes move a few pixels a long way, so that a gradient predicts their effect poorly."""
    eps: float
    eight_bit: bool = field(default=False, kw_only=True)
    """True if only images that an 8-bit file can hold are admissible."""

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """One value per image. It is infinite for a change that no radius admits."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """The change of unit size that raises a linear function the most. It is zero where the gradient is."""

    @abstractmethod
    def project(self, points: Tensor, images: Tensor) -> Tensor:
        """Admissible points near these, as a new tensor. A point that is admissible stays where it is."""

    @classmethod
    def parse(cls, eps: str | float) -> Self:
        """From a user's words, refusing the usual slips."""
        radius = parse_number(eps, "eps")
        require(0 <= radius < math.inf, f"eps must be finite and not negative, not {eps}.")
        return cls(radius)

    @property
    def norm(self) -> str:
        return self.name

    @property
    def record(self) -> dict[str, Any]:
        """How stored files name it."""
        return {"norm": self.norm + EIGHT_BIT * self.eight_bit, "eps": ANY_RADIUS if self.eps == math.inf else self.eps}

    @property
    def members(self) -> tuple["Threat", ...]:
        return (self,)

    def __str__(self) -> str:
        return f"{self.record['norm']} {format_eps(self.record['eps'])}"

    def scaled(self, factor: float) -> Self:
        return replace(self, eps=self.eps * factor)

    def tolerance(self, images: Tensor) -> float:
        """How far float32 rounding can push the size of a projected change past eps."""
        return 2e-6 * self.eps + 6e-8 * math.sqrt(math.prod(images.shape[1:]))

    def contains(self, points: Tensor, images: Tensor) -> Tensor:
        """Whether each point is finite, in [0, 1] and within eps, allowing for rounding and no more."""
        in_range = (points.amin((1, 2, 3)) >= 0) & (points.amax((1, 2, 3)) <= 1)
        if self.eight_bit:
            in_range &= is_eight_bit(points)
        return in_range & (self.size(points - images) <= self.eps + self.tolerance(images))

    def repaired(self, points: Tensor, images: Tensor) -> Tensor:
        """Admissible points as they are, and the others projected. A value that is not finite becomes the image's."""
        projected = self.project(torch.where(points.isfinite(), points, images), images)
        return torch.where(per_image(self.contains(points, images)), points, projected)

    def snap(self, points: Tensor, images: Tensor) -> Tensor:
        """Under `eight_bit`, the points rounded to grey levels, after shrinking as far as that needs."""
        if not self.eight_bit:
            return points
        found, change = images, points - images
        low, high = torch.zeros_like(points[:, :1, :1, :1]), torch.full_like(points[:, :1, :1, :1], 2)
        for _ in range(10):
            rounded = as_floats(as_bytes(torch.addcmul(images, middle := (low + high) / 2, change)))
            fits = per_image(self.size(rounded - images) <= self.eps + self.tolerance(images))
            low, high = torch.where(fits, middle, low), torch.where(fits & (middle < 1), high, middle)
            found = torch.where(fits, rounded, found)
            if (low == high).all():
                break
        return found

    def per_pixel(self, images: Tensor) -> float:
        """How far a pixel of such an image moves when the change is spread as widely as it can be."""
        return self.eps * float(self.direction(torch.ones(1, *images.shape[1:])).max())

    def around(self, images: Tensor) -> "Ball":
        return Ball(self, images)

    def noise(self, images: Tensor, randomness: Randomness | None = None) -> Tensor:
        """A random change of size eps or less. Without `randomness`, torch's global generator draws it."""
        normal = torch.randn_like(images) if randomness is None else randomness.normal(*images.shape[1:])
        return self.direction(normal).mul_(self.eps)

    def sample(self, images: Tensor, randomness: Randomness | None = None) -> Tensor:
        return (images + self.noise(images, randomness)).clamp_(0, 1)

    def direction_at(self, points: Tensor, gradient: Tensor) -> Tensor:
        """`direction`, given that some pixels of the points may lie on the edge of [0, 1]."""
        return self.direction(gradient)

    def pixel_moves(self, points: Tensor, images: Tensor) -> Tensor:
        """How far to move each pixel, one at a time, to learn its effect by a finite difference."""
        down, up = (self.project(images + way, images) - points for way in (-1, 1))
        return torch.where(up > -down, up, down)

    def first_guess(self, images: Tensor, randomness: Randomness) -> Tensor:
        """The change that a random search starts from: vertical stripes."""
        return self.eps * randomness.signs(images.shape[1], 1, images.shape[3])

    def propose(self, points: Tensor, images: Tensor, side: int, signs: Tensor, shared: random.Random) -> Tensor:
        """A random search's next points, before projection: a square of about that side is painted again.

        `signs` is images × channels × 1 × 1. `shared` makes the choices that all the images have in common.
        """
        window, proposal, step = self.window(shared, max(side, 1), images), points.clone(), signs * self.eps
        # A patch that is already there would waste the query, so it takes the opposite signs.
        unchanged = ((images[window] + step).clamp_(0, 1) - points[window]).abs_().amax((1, 2, 3), keepdim=True) < 1e-7
        proposal[window] = images[window] + torch.where(unchanged, -step, step)
        return proposal

    @staticmethod
    def window(shared: random.Random, side: int, images: Tensor) -> tuple[slice, ...]:
        """An index of one random square of every image."""
        side = min(side, *images.shape[2:])
        top, left = (shared.randint(0, length - side) for length in images.shape[2:])
        return slice(None), slice(None), slice(top, top + side), slice(left, left + side)


@dataclass(frozen=True)
class Ball:
    """A threat around particular images. A subclass can work out once what repeated projections need."""

    threat: Threat
    images: Tensor

    def __getitem__(self, rows: Tensor) -> Self:
        kept: dict[str, Any] = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **kept)

    def project_(self, points: Tensor) -> Tensor:
        """The projected points. Those given may be overwritten."""
        return self.threat.project(points, self.images)

    def linear_gain(self) -> Callable[[Tensor], Tensor]:
        """For a gradient at the images, the most that a linear function could rise, or an upper bound on that."""
        threat = self.threat
        return lambda gradient: (
            threat.eps * (gradient * threat.direction(gradient)).sum((1, 2, 3), keepdim=True)
        ).flatten()

    def heading(self, gradient: Tensor, memory: dict[str, Tensor]) -> Tensor:
        """A running mean of the gradients, which evens out the kinks of a ReLU network. It overwrites `gradient`."""
        memory["mean"] = gradient.add_(memory["mean"], alpha=MOMENTUM) if "mean" in memory else gradient
        return memory["mean"]

    def advance(self, points: Tensor, gradient: Tensor, size: float, memory: dict[str, Tensor]) -> Tensor:
        """The fast search's next points, before projection. `size` is in units of eps, and `memory` starts empty."""
        step = self.threat.direction_at(points, self.heading(gradient, memory))
        eps: Any = self.threat.eps
        return (
            torch.addcmul(points, step, eps, value=size) if torch.is_tensor(eps) else points.add(step, alpha=size * eps)
        )

    def neighbours(self, points: Tensor, gradient: Tensor, count: int, randomness: Randomness) -> Tensor:
        """Images × count admissible points for a local search to try. Their gradient may guide the choice."""
        shared, side = randomness.shared(), min(points.shape[2:])
        signs = randomness.signs(count, points.shape[1], 1, 1).unbind(1)
        tried = (self.threat.propose(points, self.images, shared.randint(1, side), each, shared) for each in signs)
        return torch.stack([self.project_(each) for each in tried], 1)
