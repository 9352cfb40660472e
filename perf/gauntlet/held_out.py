"""Defenses written after the search was finished. Each takes three networks, of which most use the first."""

import copy
import random
import warnings
from collections.abc import Callable
from functools import partial

import torch
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional

from gauntlet.expert import Around, Entry, straight_through
from gauntlet.tuning import Networks


def palette(networks: Networks, images: Tensor) -> Entry:
    """Each pixel becomes the nearest of 64 colours."""
    pixels = images.permute(0, 2, 3, 1).reshape(-1, 3)
    colours = pixels[torch.randperm(len(pixels))[:64]]

    def nearest(images: Tensor) -> Tensor:
        flat = images.permute(0, 2, 3, 1)
        return colours[torch.cdist(flat.reshape(-1, 3), colours).argmin(1)].view(flat.shape).permute(0, 3, 1, 2)

    defended = Around(lambda images, network: network(nearest(images)), networks[0])
    return Entry(defended, [networks[0], lambda images: networks[0](straight_through(nearest, images))])


def scipy_filter(networks: Networks, _images: Tensor) -> Entry:
    """A median filter from SciPy (Xu et al., 2018), image by image."""

    def defended(images: Tensor, network: nn.Module) -> Tensor:
        arrays = [ndimage.median_filter(image.detach().numpy(), (1, 1, 3), mode="nearest") for image in images]
        return network(torch.stack([torch.tensor(array) for array in arrays]))

    def exact(images: Tensor) -> Tensor:
        return networks[0](functional.pad(images, (1, 1, 0, 0), mode="replicate").unfold(3, 3, 1).median(4).values)

    return Entry(Around(defended, networks[0]), [networks[0], exact])


def resize_and_pad(networks: Networks, _images: Tensor) -> Entry:
    """Xie et al. (2018), with Python's own random numbers, and only a label at the end."""

    def shuffled(images: Tensor) -> Tensor:
        side = random.randint(28, 32)
        top, left = (random.randint(0, 32 - side) for _ in range(2))
        small = functional.interpolate(images, side, mode="nearest")
        return networks[0](functional.pad(small, (left, 32 - side - left, top, 32 - side - top), value=0.5))

    return Entry(torch.no_grad()(lambda images: shuffled(images).argmax(1)), [shuffled], 8, True, tolerance=5)


def _with_activations(network: nn.Module, change: Callable[[Tensor], Tensor]) -> nn.Module:
    twin = copy.deepcopy(network)
    first = next(layer for layer in twin.modules() if isinstance(layer, nn.Conv2d))
    first.register_forward_hook(lambda _layer, _inputs, output: change(output))
    return twin


def winners_take_all(networks: Networks, _images: Tensor) -> Entry:
    """k-WTA (Xiao et al., 2020), after the first convolution."""

    def top(features: Tensor) -> Tensor:
        least = features.flatten(1).topk(features[0].numel() // 4).values[:, -1]
        return features * (features >= least.view(-1, 1, 1, 1))

    defended = _with_activations(networks[0], top)

    def blurred(images: Tensor) -> Tensor:
        return defended(images + 0.01 * torch.randn_like(images))

    return Entry(defended, [_with_activations(networks[0], partial(straight_through, top)), blurred], draws=4)


def pruning(networks: Networks, _images: Tensor) -> Entry:
    """Stochastic activation pruning (Dhillon et al., 2018), after the first convolution."""

    def pruned(features: Tensor) -> Tensor:
        shares = functional.normalize(features.detach().abs().flatten(1), p=1).view(features.shape)
        kept = 1 - (1 - shares) ** (2 * features[0].numel())
        return features * torch.bernoulli(kept) / kept.clamp_min(1e-6)

    return Entry(defended := _with_activations(networks[0], pruned), [networks[0], defended], 4, True)


def order_statistic(networks: Networks, _images: Tensor) -> Entry:
    """After Fort and Lakshminarayanan (2024): noisy heads, whose logits are levelled and then their median taken."""

    def heads(images: Tensor) -> Tensor:
        return torch.stack([network(images + 0.02 * torch.randn_like(images)) for network in networks], 1)

    def defended(images: Tensor, *_members: nn.Module) -> Tensor:
        logits = heads(images)
        logits = logits - logits.amax(2, keepdim=True)
        return (logits - logits.amax(1, keepdim=True)).median(1).values + 0.1 * logits.mean(1)

    model = Around(defended, *networks)
    return Entry(model, [lambda images: heads(images).mean(1), model], 2, True)


def prototypes(networks: Networks, _images: Tensor) -> Entry:
    """The class of the nearest prototype of the logits, as a one-hot row, scripted."""
    centres = 6 * torch.eye(10)

    def closeness(images: Tensor) -> Tensor:
        return -torch.cdist(networks[0](images), centres, compute_mode="donot_use_mm_for_euclid_dist")

    model = Around(lambda images, _network: functional.one_hot(closeness(images).argmax(1), 10).float(), networks[0])
    with warnings.catch_warnings(action="ignore"):
        return Entry(torch.jit.trace(model, torch.rand(2, 3, 32, 32)), networks[:1])


def second_opinion(networks: Networks, _images: Tensor) -> Entry:
    """Where the first network is unsure, a second one decides, on those images only."""

    def defended(images: Tensor, first: nn.Module, second: nn.Module) -> Tensor:
        logits = first(images)
        top = logits.topk(2).values
        if (unsure := top[:, 0] - top[:, 1] < 1).any():
            logits = logits.index_put((unsure,), second(images[unsure]))
        return logits

    return Entry(Around(defended, *networks[:2]), [*networks[:2], lambda x: networks[0](x) + networks[1](x)])


DEFENSES = [
    palette,
    scipy_filter,
    resize_and_pad,
    winners_take_all,
    pruning,
    order_statistic,
    prototypes,
    second_opinion,
]
