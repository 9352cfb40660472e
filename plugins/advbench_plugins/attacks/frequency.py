"""The PhaseAT paper's adaptive attack (its appendix B.4)."""

import torch
from torch import Tensor

from advbench import Randomness, Target, Threat, cross_entropy, replace_module
from advbench_plugins.attacks.pgd import PGD
from advbench_plugins.defenses.phaseat.model import PhaseShifted
from advbench_plugins.defenses.phaseat.spectrum import coefficient_gap, discrepancy

SAMPLE_SIZE = 256


class Frequency(PGD):
    """PGD that replays PhaseAT's frequency selection on its own perturbations of a fixed sample."""

    name = "frequency"
    needs_spare = True

    def applies(self, target: Target) -> bool:
        return any(isinstance(module, PhaseShifted) for module in target.model.modules())

    def __call__(
        self, target: Target, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        path, model = next(item for item in target.model.named_modules() if isinstance(item[1], PhaseShifted))

        def drawing_from(weights: Tensor) -> Target:
            return target.through(replace_module(target.model, path, model.variant(discrepancy=weights)))

        sample, sample_labels = target.spare(SAMPLE_SIZE) or (images, labels)
        draws, blind = Randomness.for_images(sample, target.seed), drawing_from(torch.ones_like(model.discrepancy))
        start = threat.sample(sample, draws)
        _, gradient = blind.gradient(start, cross_entropy, sample_labels, randomness=draws.fork("gradient"), draws=1)
        perturbed = threat.project(start + 1.25 * threat.eps * threat.direction(gradient), sample)
        clean, attacked = (
            (target.logits(each, draws.fork("outputs"), 1)[0], model.position(each)) for each in (sample, perturbed)
        )
        estimate = discrepancy(coefficient_gap(clean, attacked, len(model.discrepancy)))
        return super().__call__(drawing_from(estimate), images, labels, threat, randomness)
