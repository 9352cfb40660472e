"""The Square attack (Andriushchenko et al., 2020): a random search over square patches.

It is written here because the library's version draws by batch, so that an image's verdict depends on its neighbours.
"""

import bisect
import math
from collections.abc import Callable

from torch import Tensor

from advbench import Ascent, Attack, BestIterate, Oracle, Randomness, Threat, ascend_on, require

HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
SIGNS_DRAWN_AHEAD = 100


class Square(Attack):
    """Square, which sees only the model's scores. Those of a random model are averaged over draws."""

    name = "square"
    follows_goal = True
    version = 2
    black_box = True
    queries: int = 5000
    draws: int = 10

    def __post_init__(self) -> None:
        require(min(self.queries, self.draws) >= 1, "square.queries and square.draws must be at least 1.")

    def __call__(
        self, target: Oracle, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        return square(
            target, images, labels, threat, randomness, self.queries, draws=self.draws, progress=target.progress
        ).points


def square(
    oracle: Oracle,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    randomness: Randomness,
    queries: int,
    *,
    draws: int = 1,
    pace: float = 1.0,
    start: Tensor | None = None,
    progress: Callable[[float], None] = lambda _fraction: None,
) -> BestIterate:
    """`pace` speeds up the shrinking of the patches, so that a short search still ends on small ones."""
    shared, (_, channels, height, width) = randomness.shared(), images.shape

    def rule(state: Ascent, step: int) -> Tensor:
        if step % SIGNS_DRAWN_AHEAD == 0:
            state.memory["signs"] = randomness[state.rows].fork("signs", step).signs(SIGNS_DRAWN_AHEAD, channels, 1, 1)
            progress(step / queries)
        side = round(math.sqrt(0.8 / 2 ** bisect.bisect_left(HALVINGS, step * pace) * height * width))
        signs = state.memory["signs"][:, step % SIGNS_DRAWN_AHEAD]
        return threat.propose(state.best, state.ball.images, side, signs, shared)

    if start is None:
        start = threat.project(images + threat.first_guess(images, randomness.fork("start")), images)
    loss = oracle.goal.margin
    return ascend_on(
        oracle,
        images,
        labels,
        threat,
        randomness,
        loss=loss,
        rule=rule,
        steps=queries - 1,
        start=start,
        draws=draws,
        same_draws=True,
    )
