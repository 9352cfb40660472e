from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from advbench import Batch, Recipe, perturb, step_schedule
from advbench_plugins.defenses.inner import misclassification
from advbench_plugins.defenses.multistep import MultiStep
from advbench_plugins.defenses.recipes import paper_and_authors

AUTHORS = Recipe(
    "authors",
    epochs=200,
    batch_size=128,
    lr=0.1,
    schedule=step_schedule([0.5, 0.75]),
    padding="reflect",
    validation=1000,
)


class PGDAT(MultiStep):
    """PGD adversarial training (Madry et al., 2018)."""

    name = "pgd_at"
    recipes = paper_and_authors(AUTHORS, epochs=30, batch_size=256, options={"steps": 7, "step_size": 1.25})

    def attack(self, model: nn.Module, batch: Batch) -> Tensor:
        sizes = [self.step_size] * self.steps
        return perturb(misclassification(model, batch.labels), batch.images, batch.threat, sizes)

    def objective(self, model: nn.Module, batch: Batch, adversarial: Tensor) -> Tensor:
        return cross_entropy(model(adversarial), batch.labels)
