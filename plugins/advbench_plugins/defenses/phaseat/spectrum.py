"""Equations 4.5 and 4.6: the Fourier coefficients of a model's outputs along the first principal component."""

import math

import torch
from torch import Tensor


def fourier_coefficients(outputs: Tensor, positions: Tensor, frequencies: int) -> Tensor:
    """Σⱼ outputs[j]·exp(−2πik·positions[j]) for each k below `frequencies`, as real and imaginary parts.

    With k = a·side + b the exponential factors into two small tables, and the sum becomes one matrix product. The
    result is 2 × classes × frequencies.
    """
    side = math.isqrt(frequencies - 1) + 1
    counts = torch.arange(side, dtype=torch.float64, device=positions.device)[:, None]
    # Whole turns are dropped in float64. What is left is small enough for float32.
    coarse, fine = (-math.tau * (counts * step * positions).frac().float() for step in (side, 1))
    with torch.autocast(positions.device.type, enabled=False):
        weighted = outputs.float().T[:, None] * torch.stack([coarse.cos(), coarse.sin()])[:, None]
        left = torch.cat([weighted[0], weighted[1]], 2).flatten(0, 1)
        right = torch.stack([torch.cat([fine.cos(), -fine.sin()], 1), torch.cat([fine.sin(), fine.cos()], 1)])
        return (left @ right.mT).view(2, outputs.shape[1], -1)[..., :frequencies]


def coefficient_gap(clean: tuple[Tensor, Tensor], adversarial: tuple[Tensor, Tensor], frequencies: int) -> Tensor:
    """F(X) − F(X + Δ), from the outputs and positions of each. The transform is linear, so one sum gives it."""
    outputs, positions = torch.cat([clean[0], -adversarial[0]]), torch.cat([clean[1], adversarial[1]])
    return fourier_coefficients(outputs, positions, frequencies)


def discrepancy(gap: Tensor) -> Tensor:
    """d for each frequency: the norm of the gap over classes."""
    return gap.square().sum((0, 1)).sqrt()
