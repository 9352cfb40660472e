from torch import Tensor

from advbench import Attack, Randomness, Target, Threat, cross_entropy, require
from advbench_plugins.attacks.apgd import apgd_rule, dlr, targeted_dlr
from advbench_plugins.attacks.fab import fab
from advbench_plugins.attacks.hunt import Hunt


class AutoAttackEOT(Attack):
    """APGD-CE, APGD-DLR, APGD-T and FAB-T, once each. On a random model, gradients are averaged over draws."""

    name = "aa_eot"
    ranks = True
    steps: int = 100
    targets: int = 9
    draws: int = 10

    def __post_init__(self) -> None:
        require(min(self.steps, self.targets, self.draws) >= 1, "aa_eot's steps, targets and draws must be at least 1.")

    def __call__(
        self, target: Target, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        hunt = Hunt(target, images, labels, threat, randomness)
        rivals = list(hunt.ranked_rivals(self.targets).T)
        ascents = [(cross_entropy, []), (dlr, []), *((targeted_dlr, [classes]) for classes in rivals)]
        stages = len(ascents) + len(rivals)
        for stage, (loss, columns) in enumerate(ascents):
            rows, rule = hunt.standing, apgd_rule(self.steps)
            columns = [column[rows] for column in columns]
            hunt.climb(rows, stage, loss=loss, columns=columns, rule=rule, steps=self.steps, draws=self.draws)
            target.progress((stage + 1) / stages)
        for stage, classes in enumerate(rivals, len(ascents)):
            if len(rows := hunt.standing):
                draws = randomness[rows].fork(stage)
                found = fab(target, images[rows], labels[rows], classes[rows], threat, draws, self.steps, self.draws)
                hunt.consider(rows, found)
            target.progress((stage + 1) / stages)
        return hunt.points
