"""Gradients with respect to the images, and what can be wrong with them."""

from contextlib import suppress

import torch
from torch import Tensor

from advbench.base.errors import ModelError
from advbench.models.adapter import blaming_the_model
from advbench.models.classifier import Classifier
from advbench.threats.goal import margin

GRADIENT_FAULTS = frozenset(("masked-gradients", "nan-gradients"))


def input_gradient(values: Tensor, point: Tensor, *, again: bool = False) -> Tensor:
    """The gradient of each row's value. It is zero where the graph is cut, and never because a backward pass failed."""
    if not values.requires_grad:
        return torch.zeros_like(point)
    with blaming_the_model("backward", point):
        return torch.autograd.grad(values.sum(), point, retain_graph=again, materialize_grads=True)[0].contiguous()


def gradient_faults(gradient: Tensor, logits: Tensor) -> set[str]:
    """Flags for gradients that are not finite, or are zero on most images. NaN logits excuse either."""
    sizes = gradient.abs().amax((1, 2, 3))[~logits.isnan().any(1)]
    flags = set() if sizes.isfinite().all() else {"nan-gradients"}
    return flags | ({"masked-gradients"} if (sizes == 0).double().mean() > 0.5 else set())


def probe_gradients(model: Classifier, images: Tensor, labels: Tensor) -> set[str]:
    """A backward pass that fails is left for an attack to meet, since a black-box one never will."""
    with suppress(ModelError):
        logits = model(point := images.clone().requires_grad_())
        return gradient_faults(input_gradient(margin(logits, labels), point), logits[0])
    return set()
