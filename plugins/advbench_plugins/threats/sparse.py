"""What L1, L0 and patches share: the best changes lie at corners, and a random search tries neighbours."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from advbench import Ball, Randomness, Threat


class SparseThreat(Threat):
    """Its ball must have `neighbours` of its own, because the default ones come from `propose`."""

    sparse = True

    def propose(self, points: Tensor, images: Tensor, side: int, signs: Tensor, shared: random.Random) -> Tensor:
        draws = Randomness.for_images(images, shared.getrandbits(32))
        return self.around(images).neighbours(points, torch.zeros_like(points), 1, draws)[:, 0]


class CorneredBall(Ball, ABC):
    @abstractmethod
    def corner(self, gradient: Tensor) -> Tensor:
        """The admissible point that raises a linear function the most."""

    def linear_gain(self) -> Callable[[Tensor], Tensor]:
        return lambda gradient: (gradient * (self.corner(gradient) - self.images)).sum((1, 2, 3))
