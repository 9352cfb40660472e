"""Networks expose their features and their head separately, so that a defense can replace either."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from advbench.models.adapter import blaming_the_model
from advbench.models.guard import evaluating
from advbench.models.layers import trace_layers
from advbench.models.outputs import logits_in
from advbench.models.views import replace_module


class Network(nn.Module):
    """`body` maps normalised images to `width` features. The trainer sets `mean` and `std` from the training set."""

    mean: Tensor
    std: Tensor
    learns_statistics = True
    """False where `mean` and `std` are to stay as they are: the network is trained already, or normalises itself."""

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


class _Features(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return logits_in(self.model(images)).flatten(1)


def as_network(model: nn.Module, shape: tuple[int, ...], classes: int) -> Network:
    """Any classifier of images in [0, 1]. Its last linear layer becomes the head, a new one if the classes differ."""
    if isinstance(model, Network):
        if model.head.out_features != classes:
            model.head = nn.Linear(model.head.in_features, classes)
        model.shape = shape
        return model
    images = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    with evaluating(model), torch.no_grad(), blaming_the_model("forward", images):
        logits, calls = logits_in(model(images)).flatten(1), trace_layers(model, images)
    last = calls[-1] if calls else None
    head = last.layer if last and isinstance(last.layer, nn.Linear) and last.output.shape == logits.shape else None
    if last and head and torch.allclose(last.output, logits, atol=1e-5):
        body = replace_module(model, last.path, nn.Identity())
    else:
        # With no such layer, the logits are the features.
        body, head = model, nn.Linear(logits.shape[1], logits.shape[1])
        nn.init.eye_(head.weight)
        nn.init.zeros_(head.bias)
    network = Network(_Features(body), shape, head.in_features, classes)
    network.head, network.learns_statistics = head if head.out_features == classes else network.head, False
    return network
