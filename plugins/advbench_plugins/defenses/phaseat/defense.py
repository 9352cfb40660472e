"""Algorithm 1 and equation 4.7."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy

from advbench import Batch, Defense, ImageSet, Network, Recipe, mean_across_ranks, perturb, require
from advbench_plugins.defenses.phaseat.component import first_component
from advbench_plugins.defenses.phaseat.model import PhaseShifted
from advbench_plugins.defenses.phaseat.spectrum import coefficient_gap, discrepancy


class PhaseAT(Defense):
    """Phase-shifted adversarial training (Kim et al., 2023): heads turned by random frequencies."""

    name = "phaseat"
    recipes = (
        Recipe("paper", epochs=30, batch_size=256, lr=0.1, cycle_momentum=True),
        Recipe("paper/imagenet100", epochs=50, batch_size=128, lr=0.1, cycle_momentum=True),
        Recipe("authors", epochs=30, batch_size=256, lr=0.1, cycle_momentum=True),
    )
    heads: int = 3
    frequencies: int = 50_000
    scale: float = 1.0
    decay: float = 0.9
    regularizer: float = 1.0
    step_size: float = 1.25
    detach_phase: bool = False

    def __post_init__(self) -> None:
        require(self.heads >= 1, f"phaseat.heads must be at least 1, not {self.heads}.")
        require(self.frequencies >= 1, f"phaseat.frequencies must be at least 1, not {self.frequencies}.")
        require(0 <= self.decay < 1, f"phaseat.decay must be in [0, 1), not {self.decay}.")

    def wrap(self, network: Network) -> PhaseShifted:
        model = PhaseShifted(network, self.heads, self.frequencies, self.scale)
        # The moving averages of the clean and adversarial coefficients are only ever subtracted, so one buffer will do.
        model.register_buffer("gap", torch.zeros(2, model.classes, self.frequencies))
        return model

    def prepare(self, model: PhaseShifted, training_set: ImageSet) -> None:
        model.component.copy_(first_component(training_set))

    def attack(self, model: PhaseShifted, batch: Batch) -> Tensor:
        attacked = model.variant(detach_phase=self.detach_phase)

        def objective(images: Tensor) -> Tensor:
            logits = model.unshifted(model.parts(images)) if batch.index % 2 else attacked(images)
            return cross_entropy(logits, batch.labels)

        return perturb(objective, batch.images, batch.threat, [self.step_size])

    def loss(self, model: PhaseShifted, batch: Batch) -> Tensor:
        adversarial = self.attack(model, batch)
        parts, positions = model.parts(adversarial), model.position(adversarial)
        self._update_discrepancy(model, batch.images, parts, positions)
        shifted = model.shift(parts, positions, model.draw(len(parts), 1))[0]
        similarity = cosine_similarity(shifted.softmax(1), model.unshifted(parts).softmax(1))
        return cross_entropy(shifted, batch.labels) + self.regularizer * similarity.mean()

    @torch.no_grad()
    def _update_discrepancy(self, model: PhaseShifted, clean: Tensor, parts: Tensor, positions: Tensor) -> None:
        frequencies, clean_positions = model.draw(len(clean), 1), model.position(clean)
        before = model.shift(model.parts(clean), clean_positions, frequencies)[0], clean_positions
        after = model.shift(parts, positions, frequencies)[0], positions
        gap = mean_across_ranks(coefficient_gap(before, after, self.frequencies).contiguous())
        model.discrepancy.copy_(discrepancy(model.get_buffer("gap").lerp_(gap, 1 - self.decay)))
