"""The one PGD loop. Every attack and every defense's inner attack is a probe and a step rule for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from advbench.threats.threat import Ball, Threat, per_image


class LossAndGradient(NamedTuple):
    """What a probe says about each point. Rows marked `finished` leave the loop."""

    value: Tensor
    gradient: Tensor | None = None
    finished: Tensor | None = None


class BestIterate(NamedTuple):
    """The best point of each row, and its value, which is infinite where the row broke the model."""

    points: Tensor
    values: Tensor


@dataclass
class Ascent:
    """The rows still in the loop. A rule keeps tensors with one entry per row in `memory`, which shrinks with them."""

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


Probe = Callable[[Tensor, Tensor, int], LossAndGradient]
"""Called with the points, their rows in the original batch, and the step."""

Rule = Callable[[Ascent, int], Tensor]
"""Returns the next points as a new tensor. The loop projects them."""


def steps_of(sizes: Sequence[float]) -> Rule:
    """Steepest ascent, with the size of each step in units of eps."""

    def rule(state: Ascent, step: int) -> Tensor:
        return torch.add(state.point, state.threat.direction(state.gradient), alpha=sizes[step] * state.threat.eps)

    return rule


def ascend(
    probe: Probe, threat: Threat, images: Tensor, start: Tensor, rule: Rule, steps: int, *, keep_best: bool = True
) -> BestIterate:
    """Take `steps` steps from `start` within the threat around `images`, and return each row's best point.

    Without `keep_best`, the last point is returned unprobed and the loop never waits for the device.
    """
    lowest = images.new_full((len(images),), -torch.inf)
    state = Ascent(threat, torch.arange(len(images), device=images.device), threat.around(images), start, start, lowest)
    best = BestIterate(torch.empty_like(start), lowest.clone())
    for step in range(steps + keep_best if len(images) else 0):
        probed = probe(state.point, state.rows, step)
        state.value = probed.value
        if probed.gradient is not None:
            state.gradient = probed.gradient
        if keep_best:
            improved = state.value > state.best_value
            state.best = torch.where(per_image(improved), state.point, state.best)
            state.best_value = torch.where(improved, state.value, state.best_value)
        if probed.finished is not None and probed.finished.any():
            leaving = state.rows[probed.finished]
            best.points[leaving], best.values[leaving] = state.best[probed.finished], state.best_value[probed.finished]
            state.keep((~probed.finished).nonzero()[:, 0])
            if not len(state.rows):
                break
        if step < steps:
            state.point = state.ball.project_(rule(state, step))
    if not keep_best:
        return BestIterate(state.point, lowest)
    best.points[state.rows], best.values[state.rows] = state.best, state.best_value
    return best
