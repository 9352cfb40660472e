"""Equations 4.5 and 4.6: the Fourier coefficients of a model's outputs along the first principal component."""

import math

import torch
from torch import Tensor


def turned(turns: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine and sine of 2π·turns. Whole turns are dropped in float64, and what is left fits float32."""
    angles = turns.frac().float().mul_(math.tau)
    return angles.cos(), angles.sin()


def fourier_coefficients(outputs: Tensor, positions: Tensor, frequencies: int) -> Tensor:
    """Σⱼ outputs[j]·exp(−2πik·positions[j]) for each k below `frequencies`, as 2 × classes × frequencies.

    With k = centre ± offset, the exponential factors into two small tables and the sum into matrix products. The two
    signs share those products, which halves the arithmetic.
    """
    classes = outputs.shape[1]
    width = math.isqrt(min(classes, 16) * frequencies // 2) + 1
    half = -(-frequencies // (2 * width))
    counts = torch.arange(max(width, half), dtype=torch.float64, device=positions.device)
    offsets, centres = (counts[:half] + 0.5) * width, counts[:width] + (half - 0.5) * width
    weights = outputs.float().T[:, None]
    by_cosine, by_sine = ((weights * table).flatten(0, 1) for table in turned(offsets[:, None] * positions))
    real, imaginary = turned(positions[:, None] * -centres)
    with torch.autocast(positions.device.type, enabled=False):
        even = (by_cosine @ torch.cat([real, imaginary], 1)).view(classes, half, 2, width).permute(2, 0, 1, 3)
        odd = (by_sine @ torch.cat([imaginary, -real], 1)).view(classes, half, 2, width).permute(2, 0, 1, 3)
    return torch.cat([(even - odd).flip(2), even + odd], 2).flatten(2)[..., :frequencies]


def coefficient_gap(clean: tuple[Tensor, Tensor], adversarial: tuple[Tensor, Tensor], frequencies: int) -> Tensor:
    """F(X) − F(X + Δ), from the outputs and positions of each. The transform is linear, so one sum gives it."""
    outputs, positions = torch.cat([clean[0], -adversarial[0]]), torch.cat([clean[1], adversarial[1]])
    return fourier_coefficients(outputs, positions, frequencies)


def discrepancy(gap: Tensor) -> Tensor:
    """d for each frequency: the norm of the gap over classes."""
    return gap.square().sum((0, 1)).sqrt()
