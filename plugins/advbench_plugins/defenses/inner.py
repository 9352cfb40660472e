"""Pieces of inner attacks and losses that several defenses use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


def misclassification(model: Callable[[Tensor], Tensor], labels: Tensor) -> Callable[[Tensor], Tensor]:
    """Cross-entropy, as a function of the images."""
    return lambda images: cross_entropy(model(images), labels)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    model.eval()
    try:
        yield
    finally:
        model.train()


def jittered(images: Tensor) -> Tensor:
    """A start just off the clean image, where a divergence from the clean output has no gradient."""
    return images + 0.001 * torch.randn_like(images)


def divergence(clean_logits: Tensor, adversarial_logits: Tensor) -> Tensor:
    """KL(clean ‖ adversarial) for each image. Working in logarithms keeps it finite when the softmax saturates."""
    clean = clean_logits.log_softmax(1)
    return (clean.exp() * (clean - adversarial_logits.log_softmax(1))).sum(1)
