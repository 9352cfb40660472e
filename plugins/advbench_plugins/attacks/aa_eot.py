from functools import partial
from typing import Any

from torch import Tensor

from advbench import Attack, Randomness, Target, Threat, require
from advbench_plugins.attacks.apgd import apgd_rule, dlr, targeted_dlr
from advbench_plugins.attacks.best_so_far import BestSoFar
from advbench_plugins.attacks.fab import fab


class AutoAttackEOT(Attack):
    """APGD-CE, APGD-DLR, APGD-T and FAB-T, once each. On a random model, gradients are averaged over draws."""

    name = "aa_eot"
    follows_goal = True
    ranks = True
    steps: int = 100
    targets: int = 9
    draws: int = 10

    def __post_init__(self) -> None:
        require(min(self.steps, self.targets, self.draws) >= 1, "aa_eot's steps, targets and draws must be at least 1.")

    def serves(self, threat: Threat) -> bool:
        """Its step rules are for threats that move every pixel."""
        return not threat.sparse

    def __call__(
        self, target: Target, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        best = BestSoFar(target, images, labels, threat, randomness)
        nearest = list(best.nearest_classes(self.targets).T)
        ascents: list[tuple[Any, list[Tensor]]] = [(target.goal.cross_entropy, []), (partial(dlr, target.goal), [])]
        ascents += [(partial(targeted_dlr, target.goal), [classes]) for classes in nearest]
        stages = len(ascents) + len(nearest)
        for stage, (loss, columns) in enumerate(ascents):
            rows, rule = best.robust, apgd_rule(self.steps)
            columns = [column[rows] for column in columns]
            best.ascend(rows, stage, loss=loss, columns=columns, rule=rule, steps=self.steps, draws=self.draws)
            target.progress((stage + 1) / stages)
        for stage, classes in enumerate(nearest, len(ascents)):
            if len(rows := best.robust):
                draws = randomness[rows].fork(stage)
                found = fab(target, images[rows], labels[rows], classes[rows], threat, draws, self.steps, self.draws)
                best.consider(rows, found)
            target.progress((stage + 1) / stages)
        return best.points
