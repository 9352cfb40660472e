from torch import Tensor, nn

from advbench import Batch, Defense, Recipe, perturb
from advbench_plugins.defenses.inner import misclassification
from advbench_plugins.defenses.recipes import paper_and_authors


class FBF(Defense):
    """Fast is better than free (Wong et al., 2020): one step from a random start."""

    name = "fbf"
    recipes = paper_and_authors(
        Recipe("authors", epochs=15, batch_size=128, lr=0.2, cycle_momentum=True), epochs=30, batch_size=256, lr=0.1
    )
    step_size: float = 1.25

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        objective = misclassification(model, batch.labels)
        return objective(perturb(objective, batch.images, batch.threat, [self.step_size]))
