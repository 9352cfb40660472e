"""A plugin that fine-tunes a trained network on a bounded loss, to make a harder test model than a CPU otherwise can.

Cross-entropy spends a small network's capacity on images that it will never classify robustly. (1 − pᵠ)/q does not.
"""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn

import advbench


class Bounded(advbench.Defense):
    name = "bounded"
    start: str = ""
    power: float = 0.7

    def prepare(self, model: nn.Module, training_set: advbench.ImageSet) -> None:
        model.load_state_dict(load_file(Path(self.start, "weights.safetensors")))

    def loss(self, model: nn.Module, batch: advbench.Batch) -> Tensor:
        def log_chance(images: Tensor) -> Tensor:
            return model(images).log_softmax(1).gather(1, batch.labels[:, None])

        adversarial = advbench.perturb(lambda images: -log_chance(images).sum(), batch.images, batch.threat, [1.5])
        return (1 - (self.power * log_chance(adversarial)).exp()).mean() / self.power


@advbench.hookimpl
def advbench_defenses() -> list[type[advbench.Defense]]:
    return [Bounded]
