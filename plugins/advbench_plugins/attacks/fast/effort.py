"""How hard the search tries. halving.py defines distance and linearisation error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Stage:
    """Pairs whose distance is under `within` linearisation errors get `restarts` runs of `steps` steps.

    Only an image's `classes` nearest qualify, and `float32` runs avoid bf16. A run starts at random with a step of
    2 eps or, given `from_best`, at the image's best point with a step of that many eps. With `wider`, it first takes as
    many steps at each of those multiples of eps, where it feels units that only a larger change wakes.
    """

    within: float
    steps: int
    restarts: int = 1
    float32: bool = False
    classes: int = 1000
    from_best: float = 0.0
    wider: Sequence[float] = ()

    def scaled(self, budget: float) -> "Stage":
        """Half of a change in the budget goes to the threshold, and half to the steps."""
        factor = math.sqrt(budget)
        return replace(self, within=self.within * factor, steps=max(1, round(self.steps * factor)))


@dataclass(frozen=True)
class Effort:
    """Of the nearest `classes`, it tries the most promising, and any that gradients put within `reach` errors.

    Each gets `warm_up` steps from the clean image, goes on from there in `follow`, and then restarts in `stages`.
    """

    classes: int
    reach: float
    warm_up: int
    follow: Stage
    stages: Sequence[Stage]

    def scaled(self, budget: float) -> "Effort":
        factor = math.sqrt(budget)
        return Effort(
            max(2, round(self.classes * factor)),
            self.reach * factor,
            max(2, round(self.warm_up * factor)),
            self.follow.scaled(budget),
            [stage.scaled(budget) for stage in self.stages],
        )


FINISH = Stage(0.03, 20, float32=True, classes=1, from_best=0.3)
USUAL = Effort(
    classes=12,
    reach=7,
    warm_up=2,
    follow=Stage(4, 6),
    stages=(
        Stage(1.5, 14),
        Stage(0.6, 24, 2),
        Stage(0.17, 36, 2, float32=True),
        Stage(0.04, 64, 3, float32=True),
        FINISH,
    ),
)
WIDE = Effort(
    classes=40,
    reach=20,
    warm_up=4,
    follow=Stage(6, 16),
    stages=(Stage(2, 30, 2), Stage(0.8, 60, 3), Stage(0.3, 100, 4, float32=True), FINISH),
)
UNDER_NOISE = replace(USUAL, warm_up=3, follow=Stage(4, 8, classes=3), stages=(Stage(1, 60, classes=2),))
"""A random model's score changes smoothly with the margin, so there is no last hair's breadth to chase."""
SMOOTHED = replace(UNDER_NOISE, stages=(Stage(1, 20, classes=2),))

RUGGED_STAGES = (Stage(2.5, 20, 2), Stage(0.8, 40, 3), FINISH)
RUGGED_SQUARE = (Stage(0.4, 300), Stage(0.1, 1000))
UNTARGETED = Stage(math.inf, 50)
REFINEMENT = Stage(2, 20)
SQUARE = (Stage(math.inf, 100), Stage(2, 500), Stage(0.6, 1500), Stage(0.25, 2500))
"""Square has no gradient to measure an error by, so these thresholds are plain distances."""

SPARSE = Effort(
    classes=12, reach=2, warm_up=2, follow=Stage(3, 6), stages=(Stage(1, 16, classes=3), Stage(0.3, 30, 2, classes=2))
)
AFTER_QUERIES = (
    Stage(1.2, 10, 2, classes=3, wider=(3, 1.7)),
    Stage(0.4, 12, 6, classes=2, wider=(3, 1.7)),
    Stage(0.05, 24, 8, float32=True, classes=1, wider=(3, 1.7, 1.2)),
    FINISH,
)
