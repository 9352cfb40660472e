from collections.abc import Callable

from torch import Tensor, nn

from advbench import StandIn, Threat


class Smoothed(StandIn):
    """The model under noise as large as the threat. The mean gradient then ignores small ripples."""

    def __init__(self, model: nn.Module, threat: Threat) -> None:
        super().__init__(model)
        self.threat = threat

    def run(self, model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        return model((images + self.threat.noise(images.detach())).clamp(0, 1))
