from torch import Tensor, nn

from advbench import Batch, Defense, Recipe, perturb, require
from advbench_plugins.defenses.inner import misclassification
from advbench_plugins.defenses.recipes import paper_and_authors


class NFGSM(Defense):
    """N-FGSM (de Jorge et al., 2022): one step from a start twice as noisy, with no projection onto the ball."""

    name = "nfgsm"
    recipes = paper_and_authors(Recipe("authors", epochs=30, batch_size=128, lr=0.2, cycle_momentum=True))
    noise: float = 2.0
    step_size: float = 1.0

    def __post_init__(self) -> None:
        require(min(self.noise, self.step_size) >= 0, "nfgsm.noise and nfgsm.step_size cannot be negative.")

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        objective, start = misclassification(model, batch.labels), batch.threat.scaled(self.noise).sample(batch.images)
        # A ball of one step around the start cuts nothing but what leaves [0, 1].
        return objective(perturb(objective, start, batch.threat.scaled(self.step_size), [1], start))
