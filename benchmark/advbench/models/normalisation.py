"""Put the normalisation that a model expects in front of it, so that it takes images in [0, 1]."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from advbench.base.errors import InputError, require

NAMED = {
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "cifar100": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "mnist": ((0.1307,), (0.3081,)),
}
Normalisation = str | Sequence[Any]
"""A name, the text M,M,M/S,S,S, or a mean and a standard deviation."""


def _statistics(given: Normalisation) -> list[Tensor]:
    try:
        parts = (
            given
            if not isinstance(given, str)
            else NAMED.get(given.lower())
            or [[float(number) for number in part.split(",")] for part in given.split("/")]
        )
        mean, std = (torch.as_tensor(part, dtype=torch.float32).detach().cpu().reshape(-1, 1, 1) for part in parts)
    except (ValueError, TypeError, RuntimeError):
        raise InputError(
            f"Cannot normalise by {given!r}. Give {', '.join(NAMED)}, "
            "or a mean and a deviation as in 0.5,0.5,0.5/0.2,0.2,0.2."
        ) from None
    require(bool(mean.isfinite().all() and (std > 0).all()), f"The standard deviations in {given!r} must be positive.")
    return [mean, std]


class Normalised(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, normalisation: Normalisation) -> None:
        super().__init__()
        self.model = model
        for name, values in zip(("mean", "std"), _statistics(normalisation), strict=True):
            self.register_buffer(name, values, persistent=False)

    def _normalised(self, images: Tensor) -> Tensor:
        count, channels = max(len(self.mean), len(self.std)), images.shape[1]
        require(count in (1, channels), f"The normalisation is for {count} channels, but the images have {channels}.")
        return ((images - self.mean.to(images.device)) / self.std.to(images.device)).to(images.dtype)

    @property
    def sample_logits(self) -> Callable[[Tensor, int], Tensor]:
        """Like the model's, it is an AttributeError where there is none."""
        sampler: Any = self.model.sample_logits
        return lambda images, draws: sampler(self._normalised(images), draws)

    def forward(self, images: Tensor) -> Any:
        return self.model(self._normalised(images))
