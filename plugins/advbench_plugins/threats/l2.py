import random
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from advbench import Randomness, Threat, per_image

PIXEL_MOVE = 0.05


class L2(Threat):
    """L2: the change has a Euclidean length of at most eps."""

    name = "l2"

    def size(self, change: Tensor) -> Tensor:
        return torch.linalg.vector_norm(change, dim=(1, 2, 3))

    def direction(self, gradient: Tensor) -> Tensor:
        # Dividing by the largest entry first keeps the squares of a tiny gradient from underflowing.
        gradient = gradient / per_image(gradient.abs().amax((1, 2, 3)).clamp_min(1e-37))
        return gradient / per_image(self.size(gradient).clamp_min(1e-12))

    def project(self, points: Tensor, images: Tensor) -> Tensor:
        change = points - images
        shrink = (self.eps / per_image(self.size(change)).clamp_min(1e-12)).clamp_(max=1)
        return change.mul_(shrink).add_(images).clamp_(0, 1)

    def direction_at(self, points: Tensor, gradient: Tensor) -> Tensor:
        # A pixel pressed against the edge of [0, 1] would take a share of the step and then be clipped.
        return self.direction(gradient * (gradient.sign().clamp_(min=0) - points).sign_().abs_())

    def pixel_moves(self, points: Tensor, images: Tensor) -> Tensor:
        return PIXEL_MOVE * (0.5 - points).sign()

    def first_guess(self, images: Tensor, randomness: Randomness) -> Tensor:
        """A tiling of bumps, as in the Square attack."""
        _, channels, height, width = images.shape
        side = max(1, min(height, width) // 5)
        signs, bump = randomness.signs(channels, height // side, width // side), _bump(side).to(images.device)
        turned = randomness.fork("turn").uniform(1, height // side, width // side) < 0.5
        tiles = torch.kron(signs * turned, bump.T.contiguous()) + torch.kron(signs * ~turned, bump)
        rows, columns = height % side, width % side
        borders = columns // 2, columns - columns // 2, rows // 2, rows - rows // 2
        return self.eps * self.direction(functional.pad(tiles, borders))

    def propose(self, points: Tensor, images: Tensor, side: int, signs: Tensor, shared: random.Random) -> Tensor:
        """Empty one square, and spend what it held, with any unused radius, on a bump in another."""

        def mass(values: Tensor) -> Tensor:
            return values.square().sum((2, 3), keepdim=True)

        (filled, emptied), change = [self.window(shared, max(side, 3) | 1, images) for _ in range(2)], points - images
        unused = per_image(self.eps**2 - self.size(change).square()).clamp_min(0) / images.shape[1]
        old = change[filled].clone()
        change[filled] = 0
        budget = mass(old) + mass(change[emptied]) + unused
        bump = _bump(old.shape[2]).to(images.device)
        patch = signs * (bump.T if shared.random() < 0.5 else bump) + old / (mass(old).sqrt() + 1e-12)
        change[emptied] = 0
        change[filled] = patch * (budget / (mass(patch) + 1e-24)).sqrt()
        return change.mul_(per_image(self.eps / self.size(change).clamp_min(1e-12))).add_(images)


@cache
def _bump(side: int) -> Tensor:
    """Two opposed mounds of concentric rectangles, with unit norm."""

    def mound(rows: int) -> Tensor:
        ring = torch.maximum((torch.arange(rows) - rows // 2).abs()[:, None], (torch.arange(side) - side // 2).abs())
        heights = (1 / torch.arange(1, max(rows, side) // 2 + 2) ** 2).flip(0).cumsum(0).flip(0)[ring]
        return heights / heights.norm()

    bump = torch.cat([mound(side // 2), -mound(side - side // 2)])
    return bump / bump.norm()
