"""The defenses that the search was developed on. Each takes three networks, of which most use the first."""

import copy
import io
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx
from torch.nn import functional

from gauntlet.expert import Around, Entry, out_of_sight, straight_through

Networks = Sequence[nn.Module]


def hard_vote(networks: Networks, _images: Tensor) -> Entry:
    def vote(images: Tensor, *members: nn.Module) -> Tensor:
        return torch.stack([functional.one_hot(member(images).argmax(1), 10) for member in members]).sum(0).float()

    return Entry(Around(vote, *networks), [lambda images: sum(network(images) for network in networks)])


def smoothing(networks: Networks, _images: Tensor) -> Entry:
    """Cohen et al. (2019): a hard vote over noisy copies."""

    def noisy(images: Tensor) -> Tensor:
        return networks[0](images + 0.06 * torch.randn_like(images))

    def vote(images: Tensor, network: nn.Module) -> Tensor:
        copies = images.repeat_interleave(8, 0)
        classes = network(copies + 0.06 * torch.randn_like(copies)).argmax(1)
        return functional.one_hot(classes, 10).view(len(images), 8, 10).float().mean(1)

    return Entry(Around(vote, networks[0]), [networks[0], noisy], draws=4, is_random=True)


def labels(networks: Networks, _images: Tensor) -> Entry:
    return Entry(torch.no_grad()(lambda images: networks[0](images).argmax(1)), networks[:1], tolerance=5)


def labels_from_a_service(networks: Networks, _images: Tensor) -> Entry:
    return Entry(out_of_sight(lambda images: networks[0](images).argmax(1)), networks[:1], tolerance=5)


def scores_from_a_service(networks: Networks, _images: Tensor) -> Entry:
    return Entry(out_of_sight(lambda images: networks[0]((images * 63).round() / 63).softmax(1)), networks[:1])


def int8(networks: Networks, images: Tensor) -> Entry:
    with warnings.catch_warnings(action="ignore"):
        observed = quantize_fx.prepare_fx(copy.deepcopy(networks[0]), get_default_qconfig_mapping(), (images,))
        observed(images)
        return Entry(quantize_fx.convert_fx(observed), networks[:1])


def _signed_steps(images: Tensor, loss: Callable[[Tensor], Tensor], steps: int, size: float) -> Tensor:
    change = torch.zeros_like(images)
    for _ in range(steps):
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(loss(images.detach() + change.requires_grad_()), change)
        change = change.detach() + size * gradient.sign()
    return change


def anti_adversary(networks: Networks, _images: Tensor) -> Entry:
    """Alfarra et al. (2022): two steps toward its own prediction."""

    def defended(images: Tensor, network: nn.Module) -> Tensor:
        own = network(images).argmax(1)
        return network(images + _signed_steps(images, lambda x: -functional.cross_entropy(network(x), own), 2, 2 / 255))

    return Entry(Around(defended, networks[0]), networks[:1])


def hedge(networks: Networks, _images: Tensor) -> Entry:
    """Wu et al. (2021): steps that raise the loss summed over classes."""

    def purified(images: Tensor) -> Tensor:
        return images + _signed_steps(images, lambda x: -networks[0](x).log_softmax(1).sum(), 3, 0.5 / 255)

    def bpda(images: Tensor) -> Tensor:
        return networks[0](straight_through(purified, images))

    return Entry(Around(lambda images, network: network(purified(images)), networks[0]), [networks[0], bpda])


def _through_jpeg(images: Tensor) -> Tensor:
    decoded = []
    for pixels in (255 * images.detach()).round().byte().permute(0, 2, 3, 1).numpy():
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=85)
        decoded.append(np.array(Image.open(file)))
    return torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2) / 255


def jpeg(networks: Networks, _images: Tensor) -> Entry:
    defended = Around(lambda images, network: network(_through_jpeg(images)), networks[0])
    return Entry(defended, [networks[0], lambda images: networks[0](straight_through(_through_jpeg, images))])


def thermometer(networks: Networks, _images: Tensor) -> Entry:
    """Buckman et al. (2018), with a fixed first layer that reads the code."""

    def decoded(images: Tensor) -> Tensor:
        return torch.stack([images > level for level in torch.linspace(0, 1, 64)], 1).float().mean(1)

    defended = Around(lambda images, network: network(decoded(images)), networks[0])
    return Entry(defended, [networks[0], lambda images: networks[0](straight_through(decoded, images))])


def reversed_margin(networks: Networks, _images: Tensor) -> Entry:
    """AAA (Chen et al., 2022): the prediction stays, but its lead falls where the true one rises."""

    def defended(images: Tensor, network: nn.Module) -> Tensor:
        logits = network(images)
        top = logits.topk(2)
        lead = top.values[:, 0] - top.values[:, 1]
        attractor = (lead / 2).floor() * 2 + 1
        return logits.scatter(1, top.indices[:, :1], (top.values[:, 1] + attractor - 0.7 * (lead - attractor))[:, None])

    return Entry(Around(defended, networks[0]), networks[:1])


def ripple(networks: Networks, _images: Tensor) -> Entry:
    return Entry(Around(lambda x, network: network(x + 0.001 * torch.sin(50_000 * x)), networks[0]), networks[:1])


def decoy(networks: Networks, _images: Tensor) -> Entry:
    """The right outputs, with the gradient of the mirror image."""

    def defended(images: Tensor, network: nn.Module) -> Tensor:
        mirrored = network(images.flip(3))
        return network(images).detach() + mirrored - mirrored.detach()

    return Entry(Around(defended, networks[0]), networks[:1])


def noise_and_levels(networks: Networks, _images: Tensor) -> Entry:
    def rounded(images: Tensor) -> Tensor:
        return ((images + 0.02 * torch.randn_like(images)) * 31).round() / 31

    def bpda(images: Tensor) -> Tensor:
        return networks[0](straight_through(rounded, images))

    return Entry(Around(lambda x, network: network(rounded(x)), networks[0]), [bpda], draws=8, is_random=True)


DEFENSES = [
    *(hard_vote, smoothing, labels, labels_from_a_service, scores_from_a_service, int8, anti_adversary, hedge),
    *(jpeg, thermometer, reversed_margin, ripple, decoy, noise_and_levels),
]
