"""The networks inside a wrapper, called directly on the images."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from advbench_plugins.attacks.views.traced import LAYOUTS, mean_by_image


class Member(nn.Module):
    """A network behind the resizing and the normalisation that its wrapper applies, and nothing else of the wrapper."""

    def __init__(self, network: nn.Module, like: Tensor, scale: Tensor | float = 1, shift: Tensor | float = 0) -> None:
        super().__init__()
        self.network, self.size, self.scale, self.shift = network, like.shape[2:], scale, shift
        self.device, self.dtype = like.device, like.dtype

    def forward(self, images: Tensor) -> Tensor:
        given = (_resized(images, self.size) * self.scale + self.shift).to(self.device, self.dtype)
        return _first(self.network(given)).to(images.device, torch.float32)


class Mean(nn.Module):
    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([member(images) for member in self.members]).mean(0)


def _first(output: Any) -> Any:
    return getattr(output, "logits", output[0] if isinstance(output, tuple | list) and output else output)


def _resized(images: Tensor, size: torch.Size) -> Tensor:
    return images if images.shape[2:] == size else functional.interpolate(images, size, mode="bilinear")


def innermost_networks(model: nn.Module, images: Tensor, widths: Collection[int]) -> dict[nn.Module, list[Tensor]]:
    """The modules that turn pictures into rows of scores with the help of no other such, and the pictures they get."""
    found: dict[nn.Module, list[Tensor]] = {}
    entered: list[tuple[Tensor | None, int]] = []
    calls = 0

    def enter(_module: nn.Module, inputs: tuple[Any, ...]) -> None:
        given = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], Tensor) else images.new_empty(0)
        is_picture = given.ndim == 4 and given.is_floating_point() and given.shape[1] == images.shape[1]
        entered.append((given.detach().clone() if is_picture else None, calls))

    def leave(module: nn.Module, _inputs: Any, output: Any) -> None:
        nonlocal calls
        (given, before), scores = entered.pop(), _first(output)
        are_scores = isinstance(scores, Tensor) and scores.is_floating_point() and scores.ndim == 2
        if (
            given is not None
            and before == calls
            and are_scores
            and len(scores) == len(given)
            and scores.shape[1] in widths
        ):
            found.setdefault(module, []).append(given)
            calls += 1

    with torch.no_grad(), register_module_forward_pre_hook(enter), register_module_forward_hook(leave):
        model(images)
    return found


def ways_to_call(network: nn.Module, seen: Sequence[Tensor], images: Tensor) -> Iterator[Member]:
    """On the images as they are, then through each channel's best linear fit to what the network was given."""
    alike = [each.to(images) for each in seen if each.shape[2:] == seen[0].shape[2:]]
    source, across = _resized(images, seen[0].shape[2:]), (0, 2, 3)
    (spread, mean), (their_spread, their_mean) = (
        torch.std_mean(each, across, keepdim=True) for each in (source, torch.cat(alike))
    )
    scales = [their_spread / spread]
    for layout in LAYOUTS:
        with suppress(RuntimeError):
            theirs = mean_by_image(alike, len(images), layout) - their_mean
            scales.append((theirs * (source - mean)).mean(across, keepdim=True) / spread**2)
    # The right layout has the steepest fit. Matching the spreads serves where the wrapper moves the pixels about.
    fits = [max(scales[1:] or scales, key=lambda scale: float(scale.abs().sum())), scales[0]]
    yield Member(network, seen[0])
    yield from (Member(network, seen[0], scale, their_mean - scale * mean) for scale in fits)
