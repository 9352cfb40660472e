from torch import Tensor, nn

from advbench import Defense, View, require


class Quantize(nn.Module):
    def __init__(self, bits: int) -> None:
        super().__init__()
        self.top = 2**bits - 1

    def forward(self, images: Tensor) -> Tensor:
        return (images * self.top).round() / self.top


class StraightThrough(nn.Module):
    """The rounded image, with the gradient of the identity (Athalye et al., 2018)."""

    def __init__(self, rounding: Quantize) -> None:
        super().__init__()
        self.round = rounding.forward

    def forward(self, images: Tensor) -> Tensor:
        return self.round(images.detach()) + (images - images.detach())


class BitDepth(Defense):
    """Round each pixel to fewer bits before the model sees it (Xu et al., 2018)."""

    name = "bit_depth"
    bits: int = 5

    def __post_init__(self) -> None:
        require(1 <= self.bits <= 8, f"bit_depth.bits must be from 1 to 8, not {self.bits}.")

    def wrap(self, network: nn.Module) -> nn.Module:
        return nn.Sequential(Quantize(self.bits), network)


VIEW = View("straight_through", Quantize, StraightThrough)
