"""What L0 and patches share: a threat chooses some pixel positions, and may give those any colour."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from advbench import Randomness, require
from advbench_plugins.threats.guesses import worth_of
from advbench_plugins.threats.sparse import CorneredBall, SparseThreat


class Repainting(SparseThreat):
    @abstractmethod
    def choose(self, worth: Tensor) -> Tensor:
        """The admissible positions of most worth, as a mask. Both are images × 1 × height × width."""

    @classmethod
    def parse(cls, eps: str | float) -> Self:
        threat = super().parse(eps)
        require(threat.eps.is_integer(), f"Under {cls.name}, eps is a whole number of pixels, not {threat.eps:g}.")
        return threat

    def tolerance(self, images: Tensor) -> float:
        return 0

    def per_pixel(self, images: Tensor) -> float:
        return 1

    def direction(self, gradient: Tensor) -> Tensor:
        """A step of eps along it takes the chosen pixels across [0, 1]."""
        return gradient.sign() * self.choose(gradient.abs().sum(1, keepdim=True)) / max(1, self.eps)

    def project(self, points: Tensor, images: Tensor) -> Tensor:
        clipped = points.clamp(0, 1)
        return torch.where(self.choose((clipped - images).abs_().sum(1, keepdim=True)), clipped, images)

    def first_guess(self, images: Tensor, randomness: Randomness) -> Tensor:
        return self.noise(images, randomness)


@dataclass(frozen=True)
class Canvas(CorneredBall):
    threat: Repainting

    def corner(self, gradient: Tensor) -> Tensor:
        colours = torch.where(gradient == 0, self.images, (gradient > 0).float())
        worth = worth_of(gradient, self.images).sum(1, keepdim=True)
        return torch.where(self.threat.choose(worth), colours, self.images)

    def advance(self, points: Tensor, gradient: Tensor, size: float, memory: dict[str, Tensor]) -> Tensor:
        """The corner for a running mean of the gradients. A smaller step moves that mean less."""
        gradient = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-37)
        memory["mean"] = memory.get("mean", points - self.images).lerp(gradient, size / 3)
        return self.corner(memory["mean"])
