"""The first principal component of a training set, in bounded memory."""

import torch
from torch import Tensor

from advbench import ImageSet

BLOCK = 8
PIXELS_PER_BATCH = 2**22
MOST_PASSES = 30


def first_component(images: ImageSet) -> Tensor:
    """A unit vector, by subspace iteration. Its entries sum to a positive number, which fixes its sign."""
    pixels, device = torch.Size(images.shape).numel(), images.labels.device
    size = max(1, PIXELS_PER_BATCH // pixels)
    start = torch.randn(pixels, min(BLOCK, pixels), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    basis = torch.linalg.qr(start.to(device)).Q
    for _ in range(MOST_PASSES):
        moment, total = torch.zeros_like(basis), torch.zeros_like(basis[:, 0])
        for first in range(0, len(images), size):
            flat = images.batch(range(first, first + size), device)[0].flatten(1) - 0.5
            moment += flat.T @ (flat @ basis.float())
            total += flat.sum(0)
        scatter = moment - torch.outer(total, total @ basis) / len(images)
        values, vectors = torch.linalg.eigh(basis.T @ scatter)
        component = basis @ vectors[:, -1]
        if (scatter @ vectors[:, -1] - values[-1] * component).norm() <= 1e-4 * values[-1]:
            break
        basis = torch.linalg.qr(scatter).Q
    return component if component.sum() >= 0 else -component
