"""Adversarial weight perturbation (Wu et al., 2020), on top of PGD training or TRADES."""

import torch
from torch import Tensor, nn

from advbench import Batch, Recipe, Update, mean_across_ranks, require, step_schedule
from advbench_plugins.defenses.multistep import MultiStep
from advbench_plugins.defenses.pgd_at import AUTHORS, PGDAT
from advbench_plugins.defenses.recipes import paper_and_authors
from advbench_plugins.defenses.trades import TRADES


class PerturbingWeights(MultiStep):
    """Each weight matrix moves uphill by `gamma` of its norm for the optimiser's step, from `start` of training on."""

    gamma: float = 0.01
    start: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.gamma >= 0, f"{self.name}.gamma cannot be negative.")
        require(0 <= self.start < 1, f"{self.name}.start is a fraction of training, in [0, 1), not {self.start}.")

    def step(self, model: nn.Module, batch: Batch, update: Update) -> None:
        if batch.progress < self.start:
            return super().step(model, batch, update)
        adversarial = self.attack(model, batch)
        weights: list[Tensor] = [weight for weight in model.parameters() if weight.ndim > 1 and weight.requires_grad]
        changes = self.weight_changes(model, batch, adversarial, weights)
        with torch.no_grad():
            torch._foreach_add_(weights, changes)
        update(lambda: self.objective(model, batch, adversarial))
        with torch.no_grad():
            torch._foreach_sub_(weights, changes)
        return None

    def weight_changes(
        self, model: nn.Module, batch: Batch, adversarial: Tensor, weights: list[Tensor]
    ) -> list[Tensor]:
        # The authors make this pass on a copy, so it must leave no trace in BatchNorm's statistics.
        statistics = [(buffer, buffer.clone()) for buffer in model.buffers()]
        gradients = torch.autograd.grad(self.objective(model, batch, adversarial), weights, materialize_grads=True)
        for buffer, before in statistics:
            buffer.copy_(before)
        gradients = tuple(mean_across_ranks(gradient) for gradient in gradients)
        return [
            gradient * (self.gamma * weight.detach().norm() / (gradient.norm() + 1e-20))
            for weight, gradient in zip(weights, gradients, strict=True)
        ]


class AWP(PerturbingWeights, PGDAT):
    """PGD training with adversarial weight perturbation (Wu et al., 2020)."""

    name = "awp"
    recipes = paper_and_authors(AUTHORS)


class TradesAWP(PerturbingWeights, TRADES):
    """TRADES with adversarial weight perturbation (Wu et al., 2020)."""

    name = "trades_awp"
    recipes = paper_and_authors(
        Recipe("authors", epochs=200, batch_size=128, lr=0.1, schedule=step_schedule([99 / 200, 149 / 200]))
    )
    step_size: float = 0.25
    gamma: float = 0.005
    start: float = 9 / 200
