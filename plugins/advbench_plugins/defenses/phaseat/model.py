"""Equation 4.4: a network whose heads are turned by a phase that depends on the image."""

import copy
import math

import torch
from torch import Tensor, nn

from advbench import Network
from advbench_plugins.defenses.phaseat.spectrum import CoefficientGap


class PhaseShifted(nn.Module):
    """Each head is a real and an imaginary linear map on shared features. Head 0 always has frequency 0.

    The other heads' frequencies are drawn for each image, in proportion to `discrepancy`. Only a model in training
    has the `gap` that this comes from.
    """

    component: Tensor
    discrepancy: Tensor
    gap: CoefficientGap

    def __init__(self, network: Network, heads: int, frequencies: int, scale: float) -> None:
        super().__init__()
        self.classes, self.heads, self.scale = network.head.out_features, heads, scale
        self.detach_phase = False
        self.network = network
        # Head 0 needs no imaginary part, because sin 0 = 0.
        network.head = nn.Linear(network.head.in_features, (2 * heads - 1) * self.classes)
        self.register_buffer("component", torch.zeros(math.prod(network.shape), dtype=torch.float64))
        self.register_buffer("discrepancy", torch.ones(frequencies))

    def variant(self, *, discrepancy: Tensor | None = None, detach_phase: bool = False) -> "PhaseShifted":
        """The same weights, with other frequencies or with the phase held constant in the backward pass."""
        twin = copy.copy(self)
        twin._buffers = {**self._buffers, "discrepancy": self.discrepancy if discrepancy is None else discrepancy}
        twin.detach_phase = detach_phase
        return twin

    def position(self, images: Tensor) -> Tensor:
        """z = C·(x/‖x‖)·p, in float64, because it is multiplied by frequencies of up to 50,000."""
        flat = images.flatten(1).double()
        return self.scale * (flat @ self.component.double()) / flat.norm(dim=1).clamp_min(1e-12)

    def parts(self, images: Tensor) -> Tensor:
        """Images × (2·heads − 1) × classes: head 0, the other heads' real parts, then their imaginary parts."""
        return self.network(images).view(len(images), -1, self.classes)

    def draw(self, images: int, draws: int) -> Tensor:
        """Frequencies, as draws × images × (heads − 1)."""
        cumulative = self.discrepancy.double().add(1e-30).cumsum(0)
        uniform = torch.rand(images, draws, self.heads - 1, device=cumulative.device)
        return torch.searchsorted(cumulative, uniform.double() * cumulative[-1]).transpose(0, 1)

    def shift(self, parts: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
        """The real part of Σₘ exp(iωₘz)·Hₘ, for each draw of the frequencies."""
        phase = frequencies * (positions.detach() if self.detach_phase else positions)[:, None]
        weights = torch.cat([phase.cos(), -phase.sin()], -1).to(parts.dtype)
        return parts[:, 0] + (weights[..., None] * parts[:, 1:]).sum(-2)

    def unshifted(self, parts: Tensor) -> Tensor:
        """T₀: every frequency is 0."""
        return parts[:, : self.heads].sum(1)

    def sample_logits(self, images: Tensor, draws: int) -> Tensor:
        """The backbone is deterministic, so any number of draws costs one pass."""
        return self.shift(self.parts(images), self.position(images), self.draw(len(images), draws))

    def forward(self, images: Tensor) -> Tensor:
        return self.sample_logits(images, 1)[0]
