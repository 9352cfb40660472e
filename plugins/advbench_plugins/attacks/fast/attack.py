from torch import Tensor

from advbench import Attack, Randomness, Target, Threat, margin
from advbench_plugins.attacks.apgd import apgd_rule
from advbench_plugins.attacks.hunt import Hunt


class Fast(Attack):
    """APGD on the margin, on the model and each view."""

    name = "fast"
    ranks = True
    budget: float = 1.0

    def __call__(
        self, target: Target, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        hunt, steps = Hunt(target, images, labels, threat, randomness), max(1, round(20 * self.budget))
        for name, route in {"": target, **target.views}.items():
            hunt.climb(hunt.standing, name, route, loss=margin, rule=apgd_rule(steps), steps=steps)
        return hunt.points
