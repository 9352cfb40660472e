"""Put a model's preprocessing inside it, so that it takes images in [0, 1] of any size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from advbench import Preprocessing


class Fitted(nn.Module):
    """Image files are resized as they are read, and pass through untouched.

    Arrays of another size are resized here, where gradients flow, so that eps is measured in their own pixels.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        model: nn.Module,
        preprocessing: Preprocessing,
        mean: Sequence[float] | float,
        std: Sequence[float] | float,
    ) -> None:
        super().__init__()
        self.model, self.preprocessing = model, preprocessing
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Any:
        if images.shape[2:] != self.preprocessing.size:
            images = self.preprocessing(images)
        # Broadcasting also repeats a grey channel for a colour model.
        return self.model((images - self.mean) / self.std)
