"""Equations 4.5 and 4.6: the Fourier coefficients of a model's outputs along the first principal component."""

import math

import torch
from torch import Tensor, nn

Outputs = tuple[Tensor, Tensor]
"""A batch's logits, and each image's position on the component."""


def turned(turns: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine and sine of 2π·turns. Whole turns are dropped in float64, and what is left fits float32."""
    angles = turns.frac().float().mul_(math.tau)
    return angles.cos(), angles.sin()


class CoefficientGap(nn.Module):
    """A moving average of Fₖ(X) − Fₖ(X + Δ), where Fₖ = Σⱼ outputs[j]·exp(−2πik·positions[j]).

    With k = centre ± offset, the exponential factors into two small tables and the sum into matrix products. They
    give a part that is even in the offset and one that is odd, so both signs come at the price of one.
    """

    parts: Tensor

    def __init__(self, classes: int, frequencies: int, device: torch.device) -> None:
        super().__init__()
        self.frequencies = frequencies
        # The table of offsets is repeated for each class, so it is the shorter one.
        self.centres = math.isqrt(min(classes, 16) * frequencies // 2) + 1
        self.offsets = -(-frequencies // (2 * self.centres))
        # Not persistent: it takes 400 MB at 1,000 classes, and a trained model needs only its norms.
        parts = torch.zeros(2, classes * self.offsets, 2 * self.centres, device=device)
        self.register_buffer("parts", parts, persistent=False)

    def add(self, clean: Outputs, adversarial: Outputs, decay: float) -> None:
        """The transform is linear, so one sum over both batches gives the gap, and one average follows it."""
        outputs, positions = torch.cat([clean[0], -adversarial[0]]), torch.cat([clean[1], adversarial[1]])
        counts = torch.arange(max(self.centres, self.offsets), dtype=torch.float64, device=positions.device)
        offsets = (counts[: self.offsets] + 0.5) * self.centres
        centres = counts[: self.centres] + (self.offsets - 0.5) * self.centres
        real, imaginary = turned(positions[:, None] * -centres)
        by_centre = torch.cat([real, imaginary], 1), torch.cat([imaginary, -real], 1)
        for part, left, right in zip(self.parts, turned(offsets[:, None] * positions), by_centre, strict=True):
            part.addmm_((outputs.float().T[:, None] * left).flatten(0, 1), right, beta=decay, alpha=1 - decay)


def coefficient_gap(clean: Outputs, adversarial: Outputs, frequencies: int) -> CoefficientGap:
    """The gap of a single batch."""
    gap = CoefficientGap(clean[0].shape[1], frequencies, clean[0].device)
    with torch.no_grad():
        gap.add(clean, adversarial, decay=0)
    return gap


def discrepancy(gap: CoefficientGap) -> Tensor:
    """d for each frequency: the norm of the gap over classes."""
    even, odd = gap.parts.view(2, -1, gap.offsets, 2, gap.centres)
    below, above = (torch.add(even, odd, alpha=sign).square_().sum(0).sum(1) for sign in (-1, 1))
    return torch.cat([below.flip(0), above]).flatten()[: gap.frequencies].sqrt()
