import math
from dataclasses import replace

import torch
from torch import Tensor

from advbench import Recipe, require, whole_batch
from advbench_plugins.defenses.guided import Guided
from advbench_plugins.defenses.recipes import paper_and_authors

SCHEDULE = ((0, 0), (0.4, 1), (0.8, 0.2), (0.86, 0.2), (0.86, 0.02), (0.91, 0.02), (0.91, 0.002))
AUTHORS = Recipe("authors", epochs=100, batch_size=64, lr=0.1, schedule=SCHEDULE, cycle_momentum=True, validation=1000)
AVERAGED = replace(
    AUTHORS, name="nuat-wa", schedule=((0, 0), (0.25, 1), (1, 0)), average=0.9998, options={"weight": 4, "ramp": 1}
)
POLAR_STEPS = 30


def nuclear_norm(matrix: Tensor) -> Tensor:
    """The sum of the singular values, as ⟨UVᵀ, matrix⟩, whose gradient is UVᵀ too.

    UVᵀ comes from Newton–Schulz steps, because torch's SVD waits for the GPU and raises on NaN. They find every
    singular value above about 1e-5 of the matrix's norm.
    """
    tall = matrix if len(matrix) >= matrix.shape[1] else matrix.T
    polar = tall.detach() / tall.detach().norm().clamp_min(1e-30)
    for _ in range(POLAR_STEPS):
        polar = torch.addmm(polar, polar, polar.T @ polar, beta=1.5, alpha=-0.5)
    return (polar * tall).sum()


class NuAT(Guided):
    """Nuclear-norm adversarial training (Sriramanan et al., 2021): one step, and a penalty on the change in logits."""

    name = "nuat"
    recipes = (*paper_and_authors(AUTHORS), AVERAGED)
    weight: float = 4.5
    ramp: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.ramp <= 1, f"nuat.ramp is a fraction of training, in (0, 1], not {self.ramp}.")

    def penalty(self, clean: Tensor, adversarial: Tensor, progress: float) -> Tensor:
        # The authors raise the weight once in each of their 100 epochs.
        weight = self.weight * min(1, math.floor(100 * progress) / (100 * self.ramp))
        change = whole_batch(adversarial - clean)
        return weight * nuclear_norm(change) / len(change)
