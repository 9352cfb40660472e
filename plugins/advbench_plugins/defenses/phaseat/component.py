"""The first principal component of a training set, in bounded memory."""

import torch
from torch import Tensor

from advbench import ImageSet

BLOCK = 8
PIXELS_PER_BATCH = 2**22
MOST_PASSES = 30
MOST_PIXELS = 2**30


def first_component(images: ImageSet) -> Tensor:
    """A unit vector, by subspace iteration. Its entries sum to a positive number, which fixes its sign.

    Of a set as large as ImageNet, evenly spaced images stand for the whole.
    """
    pixels, device = torch.Size(images.shape).numel(), images.labels.device
    rows = torch.arange(0, len(images), -(-len(images) * pixels // MOST_PIXELS))
    start = torch.randn(pixels, min(BLOCK, pixels), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    basis = torch.linalg.qr(start.to(device)).Q
    for _ in range(MOST_PASSES):
        moment, total = torch.zeros_like(basis), torch.zeros_like(basis[:, 0])
        for part in rows.split(max(1, PIXELS_PER_BATCH // pixels)):
            flat = images.batch(part, device)[0].flatten(1) - 0.5
            moment += flat.T @ (flat @ basis.float())
            total += flat.sum(0)
        scatter = moment - torch.outer(total, total @ basis) / len(rows)
        values, vectors = torch.linalg.eigh(basis.T @ scatter)
        component = basis @ vectors[:, -1]
        if (scatter @ vectors[:, -1] - values[-1] * component).norm() <= 1e-4 * values[-1]:
            break
        basis = torch.linalg.qr(scatter).Q
    return component if component.sum() >= 0 else -component
