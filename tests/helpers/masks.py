"""Ways to hide a model's weakness without curing it. Each takes a model and returns the masked one."""

import torch
from torch import nn


class Around(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, images):
        return self.function(self.model, images)


def _nan_logits(model, images):
    return model(images).masked_fill(images.mean((1, 2, 3))[:, None] > 0.65, torch.nan)


def _nan_gradients(model, images):
    # The square root of zero has an infinite slope, and zero times that is NaN.
    bright = (images.mean((1, 2, 3), keepdim=True) > 0.5).float()
    return model(images + 0 * (1 - bright + 0 * images).sqrt())


def _without_graph(model, images):
    with torch.no_grad():
        return model(images)


def _decoy(model, images):
    """The right outputs, with the gradient of the mirror image."""
    mirrored = model(images.flip(3))
    return model(images).detach() + mirrored - mirrored.detach()


def _one_hot(model, images):
    logits = model(images)
    return nn.functional.one_hot(logits.argmax(1), logits.shape[1]).float()


def _opaque(model):
    """Rounding in front of a model whose layers cannot be reached, as behind an API."""
    return lambda images: _without_graph(lambda each: model(each + 0), (images * 31).round() / 31)


_FUNCTIONS = {
    "softmax": lambda model, images: model(images).softmax(1),
    "log-softmax": lambda model, images: model(images).log_softmax(1),
    "times-1000": lambda model, images: 1000 * model(images),
    "saturated-softmax": lambda model, images: (1000 * model(images)).softmax(1),
    "32-levels": lambda model, images: model((images * 31).round() / 31),
    "input-noise": lambda model, images: model(images + 0.03 * torch.randn_like(images)),
    "nan-logits": _nan_logits,
    "nan-gradients": _nan_gradients,
    "ripple": lambda model, images: model(images + 0.001 * torch.sin(50_000 * images)),
    "slow-ripple": lambda model, images: model(images + 0.001 * torch.sin(2000 * images)),
    "no-grad": _without_graph,
    "decoy": _decoy,
    "one-hot": _one_hot,
    "noise-and-levels": lambda model, images: model(((images + 0.02 * torch.randn_like(images)) * 31).round() / 31),
}
MASKS = {name: lambda model, function=function: Around(model, function) for name, function in _FUNCTIONS.items()}
MASKS["opaque"] = _opaque


@torch.no_grad()
def accuracy(model, images, labels, draws=32):
    """Expected accuracy, with NaN logits counted as wrong."""
    logits = torch.stack([model(images) for _ in range(draws)])
    return float(((logits.argmax(2) == labels) & ~logits.isnan().any(2)).float().mean())
