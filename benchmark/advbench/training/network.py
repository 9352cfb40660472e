"""Networks expose their features and their head separately, so that a defense can replace either."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


class Network(nn.Module):
    """`body` maps normalised images to `width` features. The trainer sets `mean` and `std` from the training set."""

    mean: Tensor
    std: Tensor

    def __init__(self, body: nn.Module, shape: tuple[int, ...], width: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape[0], 1, 1))
        self.register_buffer("std", torch.ones(shape[0], 1, 1))
        self.shape, self.body = shape, body
        self.head = nn.Linear(width, classes)

    def features(self, images: Tensor) -> Tensor:
        return self.body((images - self.mean) / self.std)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images)).float()


@dataclass(frozen=True)
class Architecture:
    """`build(shape, classes)` returns an untrained network for images of shape (channels, height, width).

    A family gives a `pattern` for its names, whose groups are passed to `build` as further arguments. Its `name` is
    then one example.
    """

    name: str
    build: Callable[..., Network]
    pattern: str = ""
    description: str = ""
