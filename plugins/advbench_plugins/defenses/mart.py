from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from advbench import Batch, Recipe, perturb, step_schedule
from advbench_plugins.defenses.inner import divergence, evaluating, jittered, misclassification
from advbench_plugins.defenses.multistep import MultiStep
from advbench_plugins.defenses.recipes import paper_and_authors

SCHEDULE = step_schedule([74 / 120, 89 / 120, 99 / 120])


class MART(MultiStep):
    """MART (Wang et al., 2020): a margin-boosted loss, and a divergence weighted towards misclassified images."""

    name = "mart"
    recipes = paper_and_authors(
        Recipe("authors", epochs=120, batch_size=128, lr=0.01, schedule=SCHEDULE, weight_decay=3.5e-3)
    )
    step_size: float = 0.226
    beta: float = 5.0

    def attack(self, model: nn.Module, batch: Batch) -> Tensor:
        sizes, start = [self.step_size] * self.steps, jittered(batch.images)
        with evaluating(model):
            return perturb(misclassification(model, batch.labels), batch.images, batch.threat, sizes, start)

    def objective(self, model: nn.Module, batch: Batch, adversarial: Tensor) -> Tensor:
        clean, attacked, labels = model(batch.images), model(adversarial), batch.labels[:, None]
        best_wrong = attacked.softmax(1).scatter(1, labels, 0).amax(1)
        doubt = 1 - clean.softmax(1).gather(1, labels)[:, 0]
        extra = -(1.0001 - best_wrong).log() + self.beta * doubt * divergence(clean, attacked)
        return cross_entropy(attacked, batch.labels) + extra.mean()
