"""What the checks share: a tiny problem, and ways to call a model on it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from advbench.base.errors import PluginError
from advbench.base.options import configure
from advbench.base.randomness import repeatably
from advbench.data.image_set import ArrayImages
from advbench.models.guard import frozen
from advbench.models.outputs import logits_in
from advbench.plugins.validation import check_class
from advbench.training.network import Network

CPU = torch.device("cpu")
SHAPE = (3, 16, 16)
CLASSES = 4


def tiny_images(count: int = 16) -> ArrayImages:
    pixels = torch.randint(256, (count, *SHAPE), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return ArrayImages(pixels, torch.arange(count) % CLASSES, CLASSES)


def tiny_network() -> Network:
    layers = nn.Conv2d(SHAPE[0], 4, 4, 4), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()
    return Network(nn.Sequential(*layers), SHAPE, 64, CLASSES)


def expect(condition: Any, message: str) -> None:
    """Unlike `assert`, this survives `python -O`."""
    if not condition:
        raise AssertionError(message)


def instance_of(kind: Any, base: type, options: Mapping[str, Any] | None) -> Any:
    try:
        check_class(kind, base)
    except PluginError as error:
        raise AssertionError(str(error)) from None
    return configure(kind(), options or {}, kind.name)


def logits_of(model: nn.Module, images: Tensor) -> Tensor:
    """In eval mode, and from fixed seeds."""
    with repeatably(), frozen(model):
        return logits_in(model(images.clone()))
