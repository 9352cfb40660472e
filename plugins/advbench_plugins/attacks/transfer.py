"""PGD on another network, which never queries the model under test."""

from torch import Tensor

from advbench import Attack, LossAndGradient, Oracle, Randomness, Threat, ascend, require, steps_of


class Transfer(Attack):
    black_box = True
    follows_goal = True
    steps: int = 7
    step_size: float = 0.25

    def __post_init__(self) -> None:
        require(self.steps >= 1, f"{self.name}.steps must be at least 1, not {self.steps}.")

    def applies(self, target: Oracle) -> bool:
        return target.surrogate is not None

    def __call__(
        self, target: Oracle, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        surrogate, loss = target.surrogate, target.goal.cross_entropy
        assert surrogate is not None

        def probe(points: Tensor, _rows: Tensor, step: int) -> LossAndGradient:
            logits, gradient = surrogate.gradient(points, loss, labels, randomness=randomness.fork(step))
            return LossAndGradient(loss(logits, labels), gradient)

        # All the steps are taken: a point that only just fools the surrogate transfers badly.
        rule, start = steps_of([self.step_size] * self.steps), threat.sample(images, randomness)
        return ascend(probe, threat, images, start, rule, self.steps, keep_best=False).points


class TransferVGG11(Transfer):
    """PGD-7 on a VGG-11."""

    name = "transfer_vgg11"
    surrogate = "vgg11"


class TransferResNet18(Transfer):
    """PGD-7 on a separately seeded ResNet-18."""

    name = "transfer_resnet18"
    surrogate = "resnet18"
