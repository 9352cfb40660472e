"""What the defenses with an iterative inner attack share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from advbench import Batch, Defense, require


class MultiStep(Defense):
    """The attack and the objective are separate, so that a weight perturbation can come between them."""

    steps: int = 10
    step_size: float = 0.25

    def __post_init__(self) -> None:
        require(self.steps >= 1, f"{self.name}.steps must be at least 1, not {self.steps}.")

    def attack(self, model: nn.Module, batch: Batch) -> Tensor:
        raise NotImplementedError

    def objective(self, model: nn.Module, batch: Batch, adversarial: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.objective(model, batch, self.attack(model, batch))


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
