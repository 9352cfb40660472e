"""What an attacker who knows PhaseAT would search on."""

import math

import torch
from torch import Tensor, nn

from advbench import View
from advbench_plugins.defenses.phaseat.model import PhaseShifted
from advbench_plugins.defenses.phaseat.spectrum import turned


class ZeroFrequency(nn.Module):
    """T₀."""

    def __init__(self, model: PhaseShifted) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.unshifted(self.model.parts(images))


class Mean(nn.Module):
    """The expected logits, with the phase held constant. Over a wide band of frequencies that is nearly head 0."""

    def __init__(self, model: PhaseShifted) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        model, parts = self.model, self.model.parts(images)
        real, imaginary = self._expected_turn(model.position(images.detach())).to(parts.dtype)[..., None]
        return parts[:, 0] + real * parts[:, 1 : model.heads].sum(1) - imaginary * parts[:, model.heads :].sum(1)

    def _expected_turn(self, positions: Tensor) -> Tensor:
        """The real and imaginary parts of E[exp(iωz)], with ω = a·side + b split over two small tables."""
        weights = self.model.discrepancy.float().add(1e-30)
        side = math.isqrt(len(weights) - 1) + 1
        table = nn.functional.pad(weights / weights.sum(), (0, side * side - len(weights))).view(side, side)
        counts = torch.arange(side, dtype=torch.float64, device=positions.device)
        turns = positions[:, None] * counts / math.tau
        (coarse_cosine, coarse_sine), (fine_cosine, fine_sine) = turned(turns * side), turned(turns)
        with torch.autocast(positions.device.type, enabled=False):
            cosines, sines = coarse_cosine @ table, coarse_sine @ table
        real, imaginary = cosines * fine_cosine - sines * fine_sine, cosines * fine_sine + sines * fine_cosine
        return torch.stack([real.sum(1), imaginary.sum(1)])


VIEWS = [
    View("mean", PhaseShifted, Mean),
    View("detached_phase", PhaseShifted, lambda model: model.variant(detach_phase=True)),
    View("zero_frequency", PhaseShifted, ZeroFrequency),
    View("uniform", PhaseShifted, lambda model: model.variant(discrepancy=torch.ones_like(model.discrepancy))),
]
