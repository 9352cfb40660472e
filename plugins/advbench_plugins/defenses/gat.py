from torch import Tensor

from advbench import Recipe, step_schedule
from advbench_plugins.defenses.guided import Guided
from advbench_plugins.defenses.recipes import paper_and_authors

LAST_DROP = 0.86


class GAT(Guided):
    """Guided adversarial training (Sriramanan et al., 2020): one step, and a penalty on the change in softmax."""

    name = "gat"
    recipes = paper_and_authors(
        Recipe("authors", epochs=100, batch_size=64, lr=0.1, schedule=step_schedule([0.71, LAST_DROP]), validation=1000)
    )
    weight: float = 10.0
    final_weight: float = 40.0

    def penalty(self, clean: Tensor, adversarial: Tensor, progress: float) -> Tensor:
        weight = self.weight if progress < LAST_DROP else self.final_weight
        return weight * (adversarial.softmax(1) - clean.softmax(1)).square().sum(1).mean()
