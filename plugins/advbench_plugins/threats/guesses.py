"""A local search's guesses at which pixel to change, and how. Each takes lots in (0, 1), a row for every image."""

import torch
from torch import Tensor

BLIND_ODDS, DOWNHILL_SHARE = 1.0, 0.2


def worth_of(gradient: Tensor, images: Tensor) -> Tensor:
    """What a linear function gains if a value goes to its edge of [0, 1]."""
    return gradient * ((gradient > 0).float() - images)


def likely_places(worth: Tensor, lots: Tensor) -> Tensor:
    """Flat positions, half of them drawn by worth and half evenly."""
    weights = (worth / worth.amax((1, 2, 3), keepdim=True).clamp_min(1e-30)).flatten(1).square()
    sums = (weights + BLIND_ODDS * weights.mean(1, keepdim=True) + 1e-9).cumsum(1)
    return torch.searchsorted(sums, lots * sums[:, -1:]).clamp_max(sums.shape[1] - 1)


def places_beside(places: Tensor, down: Tensor, across: Tensor, images: Tensor) -> Tensor:
    """Flat positions within two pixels of these."""
    return places + images.shape[3] * ((5 * down).long() - 2) + (5 * across).long() - 2


def likely_edges(gradient: Tensor, lots: Tensor) -> Tensor:
    """0 or 1, and mostly uphill."""
    return torch.where(gradient == 0, lots < 0.5, (gradient > 0) ^ (lots < DOWNHILL_SHARE)).float()
