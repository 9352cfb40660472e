import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from advbench import Batch, Recipe, perturb, step_schedule
from advbench_plugins.defenses.inner import divergence, evaluating, jittered
from advbench_plugins.defenses.multistep import MultiStep
from advbench_plugins.defenses.recipes import paper_and_authors


class TRADES(MultiStep):
    """TRADES (Zhang et al., 2019): clean cross-entropy, plus the divergence that an attack can cause."""

    name = "trades"
    recipes = paper_and_authors(
        Recipe("authors", epochs=76, batch_size=128, lr=0.1, schedule=step_schedule([74 / 76]), weight_decay=2e-4),
        epochs=100,
        schedule=step_schedule([0.74, 0.89, 0.99]),
    )
    step_size: float = 0.226
    beta: float = 6.0

    def attack(self, model: nn.Module, batch: Batch) -> Tensor:
        with evaluating(model):
            with torch.no_grad():
                clean = model(batch.images)
            sizes, start = [self.step_size] * self.steps, jittered(batch.images)
            return perturb(
                lambda images: divergence(clean, model(images)).sum(), batch.images, batch.threat, sizes, start
            )

    def objective(self, model: nn.Module, batch: Batch, adversarial: Tensor) -> Tensor:
        clean = model(batch.images)
        return cross_entropy(clean, batch.labels) + self.beta * divergence(clean, model(adversarial)).mean()
