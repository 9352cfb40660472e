"""The one ascent loop. It serves PGD, APGD, Square, the fast search and the defenses' inner attacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from advbench.threat import Ball, Threat, per_image


class Reading(NamedTuple):
    """What a probe says about each point. Rows marked `finished` leave the walk."""

    value: Tensor
    gradient: Tensor | None = None
    finished: Tensor | None = None


class Peak(NamedTuple):
    """The best point of each row, and its value, which is infinite where the row broke the model."""

    points: Tensor
    values: Tensor


@dataclass
class Walk:
    """The rows still climbing. A rule keeps tensors with one entry per row in `memory`, which shrinks with them."""

    threat: Threat
    rows: Tensor
    ball: Ball
    point: Tensor
    best: Tensor
    best_value: Tensor
    value: Tensor = field(init=False)
    gradient: Tensor = field(init=False)
    memory: dict[str, Tensor] = field(default_factory=dict)

    def keep(self, kept: Tensor) -> None:
        self.ball = self.ball[kept]
        self.memory = {name: tensor[kept] for name, tensor in self.memory.items()}
        vars(self).update({name: value[kept] for name, value in vars(self).items() if isinstance(value, Tensor)})


Probe = Callable[[Tensor, Tensor, int], Reading]
"""Called with the points, their rows in the original batch, and the step."""

Rule = Callable[[Walk, int], Tensor]
"""Returns the next points as a new tensor. The loop projects them."""


def steps_of(sizes: Sequence[float]) -> Rule:
    """Steepest ascent, with the size of each step in units of eps."""

    def rule(walk: Walk, step: int) -> Tensor:
        return torch.add(walk.point, walk.threat.direction(walk.gradient), alpha=sizes[step] * walk.threat.eps)

    return rule


def ascend(
    probe: Probe, threat: Threat, images: Tensor, start: Tensor, rule: Rule, steps: int, *, keep_best: bool = True
) -> Peak:
    """Take `steps` steps from `start` within the threat around `images`, and return each row's best point.

    Without `keep_best`, the last point is returned unprobed and the loop never waits for the device.
    """
    lowest = images.new_full((len(images),), -torch.inf)
    walk = Walk(threat, torch.arange(len(images), device=images.device), threat.around(images), start, start, lowest)
    peak = Peak(torch.empty_like(start), lowest.clone())
    for step in range(steps + keep_best if len(images) else 0):
        reading = probe(walk.point, walk.rows, step)
        walk.value = reading.value
        if reading.gradient is not None:
            walk.gradient = reading.gradient
        if keep_best:
            improved = walk.value > walk.best_value
            walk.best = torch.where(per_image(improved), walk.point, walk.best)
            walk.best_value = torch.where(improved, walk.value, walk.best_value)
        if reading.finished is not None and reading.finished.any():
            leaving = walk.rows[reading.finished]
            peak.points[leaving], peak.values[leaving] = walk.best[reading.finished], walk.best_value[reading.finished]
            walk.keep((~reading.finished).nonzero()[:, 0])
            if not len(walk.rows):
                break
        if step < steps:
            walk.point = walk.ball.project_(rule(walk, step))
    if not keep_best:
        return Peak(walk.point, lowest)
    peak.points[walk.rows], peak.values[walk.rows] = walk.best, walk.best_value
    return peak
