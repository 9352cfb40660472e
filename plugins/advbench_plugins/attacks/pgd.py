from torch import Tensor

from advbench import Attack, Randomness, Target, Threat, ascend_on, require, steps_of


class PGD(Attack):
    """PGD on cross-entropy from a random start. On a random model, gradients are averaged over draws."""

    name = "pgd_eot"
    follows_goal = True
    steps: int = 50
    step_size: float = 0.25
    draws: int = 10

    def __post_init__(self) -> None:
        require(min(self.steps, self.draws) >= 1, f"{self.name}.steps and {self.name}.draws must be at least 1.")

    def __call__(
        self, target: Target, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        rule = steps_of([self.step_size] * self.steps)
        return ascend_on(
            target,
            images,
            labels,
            threat,
            randomness,
            loss=target.goal.cross_entropy,
            rule=rule,
            steps=self.steps,
            draws=self.draws,
        ).points
