"""The PGD loop on a target: images leave as soon as the real model gets them wrong."""

from collections.abc import Sequence

import torch
from torch import Tensor

from advbench.base.randomness import Randomness
from advbench.evaluation.target import EOT_DRAWS, Oracle, Target
from advbench.threats.ascent import BestIterate, LossAndGradient, Rule, ascend
from advbench.threats.goal import Loss
from advbench.threats.threat import Threat


def ascend_on(
    target: Target | Oracle,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    randomness: Randomness,
    *,
    loss: Loss,
    rule: Rule,
    steps: int,
    start: Tensor | None = None,
    columns: Sequence[Tensor] = (),
    owners: Tensor | None = None,
    draws: int = EOT_DRAWS,
    same_draws: bool = False,
) -> BestIterate:
    """Raise `loss(logits, labels, *columns)` from `start`, or from a random point, checking every iterate.

    Rows with the same entry in `owners` are tries at one image, and all stop when one succeeds.
    On an `Oracle` the rule gets no gradients. With `same_draws` a random model draws alike at every step, so that a
    search which compares values sees what its own move did, and not the noise.
    """

    def probe(points: Tensor, rows: Tensor, step: int) -> LossAndGradient:
        points = threat.snap(points, images[rows]) if threat.eight_bit else points
        wanted = [column[rows] for column in (labels, *columns)]
        stream = randomness[rows].fork("step", 0 if same_draws else step)
        if isinstance(target, Target) and step < steps:
            logits, gradient = target.gradient(points, loss, *wanted, randomness=stream, draws=draws)
        else:
            logits, gradient = target.logits(points, stream, draws), None
        finished = broken = target.broken(points, wanted[0], logits, stream)
        values = loss(logits, *wanted).float().nan_to_num_(-3e38).masked_fill_(broken, torch.inf)
        if owners is not None and broken.any():
            finished = torch.isin(owners[rows], owners[rows[broken]])
        return LossAndGradient(values, gradient, finished)

    start = threat.sample(images, randomness.fork("start")) if start is None else start
    found = ascend(probe, threat, images, start, rule, steps)
    return found._replace(points=threat.snap(found.points, images))
