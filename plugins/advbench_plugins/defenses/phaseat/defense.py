"""Algorithm 1 and equation 4.7."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy

from advbench import Batch, Defense, ImageSet, Network, Recipe, perturb, require, whole_batch
from advbench_plugins.defenses.phaseat.component import first_component
from advbench_plugins.defenses.phaseat.model import PhaseShifted
from advbench_plugins.defenses.phaseat.spectrum import CoefficientGap, discrepancy
from advbench_plugins.defenses.recipes import paper_and_authors

RECIPES = paper_and_authors(Recipe("authors", epochs=30, batch_size=256, lr=0.1, cycle_momentum=True))


class PhaseAT(Defense):
    """Phase-shifted adversarial training (Kim et al., 2023): heads turned by random frequencies."""

    name = "phaseat"
    recipes = (
        *RECIPES,
        *(replace(each, name=f"{each.name}/imagenet100", epochs=50, batch_size=128) for each in RECIPES),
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
        return PhaseShifted(network, self.heads, self.frequencies, self.scale)

    def prepare(self, model: PhaseShifted, training_set: ImageSet) -> None:
        model.component.copy_(first_component(training_set))
        model.gap = CoefficientGap(model.classes, self.frequencies, model.discrepancy.device)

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
        before, after = (
            (whole_batch(model.shift(heads, places, frequencies)[0]), whole_batch(places))
            for heads, places in ((model.parts(clean), clean_positions), (parts, positions))
        )
        model.gap.add(before, after, self.decay)
        model.discrepancy.copy_(discrepancy(model.gap))
