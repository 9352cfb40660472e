from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from advbench import Batch, Defense, Recipe, perturb


class FBF(Defense):
    """Fast is better than free (Wong et al., 2020): one step from a random start."""

    name = "fbf"
    recipes = (
        Recipe("paper", epochs=30, batch_size=256, lr=0.1, cycle_momentum=True),
        Recipe("authors", epochs=15, batch_size=128, lr=0.2, cycle_momentum=True),
    )
    step_size: float = 1.25

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        def objective(images: Tensor) -> Tensor:
            return cross_entropy(model(images), batch.labels)

        return objective(perturb(objective, batch.images, batch.threat, [self.step_size]))
