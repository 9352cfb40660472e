"""Bookkeeping for attacks with several stages: the best point so far for each image, and who is still robust."""

from typing import Any

import torch
from torch import Tensor

from advbench import BestIterate, Goal, Oracle, Randomness, Target, Threat, ascend_on

COMPARISON_DRAWS = 32


def standardised_margin(goal: Goal, logits: Tensor, labels: Tensor) -> Tensor:
    """The margin, in standard deviations if there are several draws, so that it tracks the chance of an error."""
    lead = goal.margins(logits, labels)
    return (
        lead.mean(0) / lead.std(0).clamp_min(1e-6 * lead.abs().mean(0).detach() + 1e-30) if len(lead) > 1 else lead[0]
    )


def best_of_each(owners: Tensor, values: Tensor) -> Tensor:
    """For each distinct owner, the first of its places that holds its highest value."""
    order = values.argsort(descending=True, stable=True)
    order = order[owners[order].argsort(stable=True)]
    return order[owners[order].diff(prepend=owners.new_full((1,), -1)) != 0]


class BestSoFar:
    def __init__(
        self,
        target: Target | Oracle,
        images: Tensor,
        labels: Tensor,
        threat: Threat,
        randomness: Randomness,
        draws: int = COMPARISON_DRAWS,
    ) -> None:
        self.draws = draws
        self.target, self.images, self.labels, self.threat, self.randomness = target, images, labels, threat, randomness
        self.goal, self.points = target.goal, images.clone()
        self.values = torch.full((len(images),), -torch.inf, device=images.device)

    @property
    def broken(self) -> Tensor:
        return self.values == torch.inf

    @property
    def robust(self) -> Tensor:
        return (~self.broken).nonzero()[:, 0]

    def nearest_classes(self, most: int) -> Tensor:
        """Each image's wrong classes, in order of their clean logits."""
        logits = self.target.logits(self.images, self.randomness.fork("rivals"))
        return self.goal.nearest_classes(logits, self.labels, most)

    def ascend(self, rows: Tensor, stage: object, target: Target | Oracle | None = None, **options: Any) -> BestIterate:
        """Run an ascent on some images, and consider what it finds."""
        draws = self.randomness[rows].fork(stage)
        found = ascend_on(target or self.target, self.images[rows], self.labels[rows], self.threat, draws, **options)
        self.consider(rows, found.points)
        return found

    def consider(self, rows: Tensor, points: Tensor) -> None:
        """Measure points on common ground, whatever loss, view and precision found them, and keep the better ones."""
        if len(rows):
            exact = self.target.at("float32") if isinstance(self.target, Target) else self.target
            draws, labels = self.randomness[rows].fork("compare"), self.labels[rows]
            points = self.threat.snap(points, self.images[rows])
            logits = exact.logits(points, draws, self.draws)
            values = standardised_margin(self.goal, logits, labels).float().nan_to_num(-3e38)
            self.keep(rows, points, values.masked_fill(exact.broken(points, labels, logits, draws), torch.inf))

    def keep(self, rows: Tensor, points: Tensor, values: Tensor) -> None:
        """Keep the points that match or beat their image's best. An image may appear in `rows` several times."""
        best = best_of_each(rows, values)
        best = best[values[best] >= self.values[rows[best]]]
        self.points[rows[best]], self.values[rows[best]] = points[best], values[best]
