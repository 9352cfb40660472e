"""What GAT and NuAT share: one step, guided by the same penalty that the loss adds to clean cross-entropy."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from advbench import Batch, Defense, perturb, require
from advbench_plugins.defenses.inner import evaluating


class Guided(Defense):
    """The start has size `noise`, with random signs. The attack follows the penalty on odd batches only."""

    noise: float = 0.5
    step_size: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.noise <= 1, f"{self.name}.noise is a fraction of eps, in [0, 1], not {self.noise}.")

    def penalty(self, clean: Tensor, adversarial: Tensor, progress: float) -> Tensor:
        """λR, from the logits of the clean and the adversarial batch."""
        raise NotImplementedError

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        clean, threat = model(batch.images), batch.threat

        def objective(images: Tensor) -> Tensor:
            logits = model(images)
            guide = self.penalty(clean.detach(), logits, batch.progress) if batch.index % 2 else 0
            return cross_entropy(logits, batch.labels) + guide

        start = batch.images + self.noise * threat.eps * threat.direction(torch.randn_like(batch.images))
        with evaluating(model):
            adversarial = perturb(objective, batch.images, threat, [self.step_size], start.clamp_(0, 1))
        return cross_entropy(clean, batch.labels) + self.penalty(clean, model(adversarial), batch.progress)
