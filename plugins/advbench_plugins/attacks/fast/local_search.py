"""The end of a sparse search. Pixels that move a long way wake units that no gradient sees, so points must be tried."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from advbench import Threat
from advbench_plugins.attacks.fast.halving import PIXELS_AT_ONCE, Pairs

NEIGHBOURS, FIRST_STEPS, ROUNDS = 16, 4, 7
LEAST_DISTANCE, MOST_DISTANCE, NARROWING = 0.5, 3.5, 0.55
PER_SURPRISE, HOPE = 6.0, 3.0


def search_locally(pairs: Pairs, rows: Tensor, budget: float) -> None:
    """Each round is twice as long as the last, for the images that are near or are still gaining fast enough.

    What counts as near widens with how much the search has added to the gradients, in the upper quartile of images.
    """
    best, factor = pairs.best, math.sqrt(budget)
    everyone = rows
    by_gradients = pairs.distance[rows].amin(1).clamp_max(100)
    for number in range(ROUNDS):
        before = pairs.left[rows].amin(1)
        count, steps = NEIGHBOURS * 2 ** (number // 3), round(FIRST_STEPS * factor * 2 ** (number - number // 3))
        for part in rows.split(max(1, PIXELS_AT_ONCE // count // best.images[0].numel())) if len(rows) else ():
            _climb(pairs, part, count, max(1, steps), number)
        left, distance = pairs.left[rows].amin(1), pairs.distance[rows].amin(1)
        surprise = ((1 + by_gradients) / (1 + pairs.distance[everyone].amin(1).clamp_max(100)) - 1).quantile(0.75)
        reach = factor * (PER_SURPRISE * surprise).clamp(LEAST_DISTANCE, MOST_DISTANCE) * NARROWING**number
        is_hopeful = (distance < reach) | (left < factor * HOPE * (before - left))
        rows = rows[(is_hopeful | distance.isinf()) & ~best.broken[rows]]


def _climb(pairs: Pairs, rows: Tensor, count: int, steps: int, tag: int) -> None:
    best, view = pairs.best, pairs.view
    goal, points, going = best.goal, best.points[rows], torch.arange(len(rows), device=rows.device)
    for step in range(steps):
        own, here = rows[going], points[going]
        labels, draws = best.labels[own], best.randomness[own].fork("local", tag)
        logits, gradient = view.gradient(here, goal.cross_entropy, labels, randomness=draws, draws=pairs.draws)
        tried = best.threat.around(best.images[own]).neighbours(here, gradient, count, draws.fork(step))
        copies = torch.arange(len(own), device=own.device).repeat_interleave(count)
        tried = best.threat.snap(tried.flatten(0, 1), best.images[own[copies]] if best.threat.eight_bit else here)
        scores = view.logits(tried, draws[copies], pairs.draws)
        margins, chosen = goal.margin(scores, labels[copies]).nan_to_num(torch.inf).view(-1, count).max(1)
        chosen += count * torch.arange(len(own), device=own.device)
        is_better = ~(margins < goal.margin(logits, labels))
        points[going[is_better]] = tried[chosen[is_better]]
        going = going[~(is_better & view.broken(tried[chosen], labels, scores[:, chosen], draws))]
        if not len(going):
            break
    best.consider(rows, points)
    pairs.observe(rows, points)


def is_count(threat: Threat, images: Tensor) -> bool:
    """A size that does not halve with the change counts something, so it is a whole number."""
    unit = replace(threat, eps=1.0).direction(torch.ones_like(images[:1]))
    return bool(threat.size(unit / 2) == threat.size(unit))
