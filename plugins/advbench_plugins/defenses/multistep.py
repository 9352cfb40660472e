"""What the defenses with an iterative inner attack share."""

from torch import Tensor, nn

from advbench import Batch, Defense, require


class MultiStep(Defense):
    """The attack and the objective are separate, so that a weight perturbation can come between them."""

    steps: int = 10
    step_size: float = 0.25

    def __post_init__(self) -> None:
        require(self.steps >= 1, f"{self.name}.steps must be at least 1, not {self.steps}.")
        require(self.step_size > 0, f"{self.name}.step_size must be positive, not {self.step_size}.")

    def attack(self, model: nn.Module, batch: Batch) -> Tensor:
        raise NotImplementedError

    def objective(self, model: nn.Module, batch: Batch, adversarial: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.objective(model, batch, self.attack(model, batch))
