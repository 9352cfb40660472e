from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from advbench import Batch, Defense, Recipe
from advbench_plugins.defenses.recipes import paper_and_authors


class Normal(Defense):
    """Cross-entropy on clean images: no defense at all."""

    name = "normal"
    recipes = paper_and_authors(Recipe("authors", epochs=30, batch_size=256, lr=0.1))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return cross_entropy(model(batch.images), batch.labels)
