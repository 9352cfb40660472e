from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from advbench import Batch, Recipe, perturb, step_schedule
from advbench_plugins.defenses.multistep import MultiStep

HALVES = step_schedule([0.5, 0.75])


class PGDAT(MultiStep):
    """PGD adversarial training (Madry et al., 2018)."""

    name = "pgd_at"
    recipes = (
        Recipe("paper", 30, 256, 0.1, HALVES, padding="reflect", options={"steps": 7, "step_size": 1.25}),
        Recipe("authors", 200, 128, 0.1, HALVES, padding="reflect", validation=1000),
    )

    def attack(self, model: nn.Module, batch: Batch) -> Tensor:
        sizes = [self.step_size] * self.steps
        return perturb(lambda images: cross_entropy(model(images), batch.labels), batch.images, batch.threat, sizes)

    def objective(self, model: nn.Module, batch: Batch, adversarial: Tensor) -> Tensor:
        return cross_entropy(model(adversarial), batch.labels)
