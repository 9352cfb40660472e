"""The ascent, on a target: images leave as soon as the real model gets them wrong."""

from collections.abc import Sequence

import torch
from torch import Tensor

from advbench.evaluation.ascent import Peak, Reading, Rule, ascend
from advbench.evaluation.losses import Loss
from advbench.evaluation.target import EOT_DRAWS, Oracle, Target
from advbench.randomness import Randomness
from advbench.threat import Threat


def climb(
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
) -> Peak:
    """Raise `loss(logits, labels, *columns)` from `start`, or from a random point, checking every iterate.

    Rows with the same entry in `owners` are tries at one image, and all stop when one succeeds.
    On an `Oracle` the rule gets no gradients.
    """

    def probe(points: Tensor, rows: Tensor, step: int) -> Reading:
        goals = [column[rows] for column in (labels, *columns)]
        stream = randomness[rows].fork("step", step)
        if isinstance(target, Target) and step < steps:
            logits, gradient = target.gradient(points, loss, *goals, randomness=stream, draws=draws)
        else:
            logits, gradient = target.logits(points, stream, draws), None
        finished = broken = target.broken(points, goals[0], logits, stream)
        values = loss(logits, *goals).float().nan_to_num_(-3e38).masked_fill_(broken, torch.inf)
        if owners is not None and broken.any():
            finished = torch.isin(owners[rows], owners[rows[broken]])
        return Reading(values, gradient, finished)

    start = threat.sample(images, randomness.fork("start")) if start is None else start
    return ascend(probe, threat, images, start, rule, steps)
