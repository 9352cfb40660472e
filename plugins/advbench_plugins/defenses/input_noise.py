import torch
from torch import Tensor, nn

from advbench import Defense, View, require


class AddNoise(nn.Module):
    def __init__(self, sigma: float) -> None:
        super().__init__()
        self.sigma = sigma

    def forward(self, images: Tensor) -> Tensor:
        return (images + self.sigma * torch.randn_like(images)).clamp(0, 1)


class InputNoise(Defense):
    """Add fresh Gaussian noise to each image before the model sees it."""

    name = "input_noise"
    sigma: float = 0.05

    def __post_init__(self) -> None:
        require(self.sigma >= 0, f"input_noise.sigma cannot be negative, not {self.sigma}.")

    def wrap(self, network: nn.Module) -> nn.Module:
        return nn.Sequential(AddNoise(self.sigma), network)


VIEW = View("noiseless", AddNoise, lambda _noise: nn.Identity())
