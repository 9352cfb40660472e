"""Checks on the search itself: are the gradients true, and does what it skipped do any better?"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from advbench import Target, targeted_margin
from advbench_plugins.attacks.fast.effort import Effort, Stage
from advbench_plugins.attacks.fast.gradient_free import run_square
from advbench_plugins.attacks.fast.halving import Pairs

PROBED_IMAGES = 16
SHORTEST_PROBE, LONGEST_PROBE = 1e-4, 1e-3
LARGEST_SLOPE_ERROR = 0.3
AUDITED_SHARE, FEWEST_AUDITED = 0.008, 2
FURTHER_CLASSES = 4
MORE_STEPS, OTHER_GRADIENTS, SQUARE_QUERIES = Stage(0, 16), Stage(0, 2), Stage(0, 32)


def slope_is_off(pairs: Pairs, scale: float = 1) -> bool:
    """Whether the slope along a random direction, as the gradient gives it, differs from a central difference."""
    hunt, target = pairs.hunt, pairs.route.at("precise")
    rows = hunt.randomness.fork("probe").uniform(1)[:, 0].argsort()[:PROBED_IMAGES]
    draws, goals = hunt.randomness[rows].fork("probe"), (hunt.labels[rows], pairs.rivals[rows, 0])
    weights = next(target.model.parameters(), hunt.images)
    size = scale * min(LONGEST_PROBE, max(SHORTEST_PROBE, hunt.threat.per_pixel(hunt.images) / 4))
    size = max(size, 8 * torch.finfo(weights.dtype).eps) if weights.is_floating_point() else size
    centre = hunt.threat.sample(hunt.images[rows], draws).clamp(size, 1 - size)
    step = size * draws.fork("direction").signs(*centre.shape[1:])
    _, gradient = target.gradient(centre, targeted_margin, *goals, randomness=draws, draws=1)
    ahead, behind = (targeted_margin(target.logits(centre + way * step, draws, 1), *goals) for way in (1, -1))
    # Along random signs, the slope is typically as large as the gradient's length.
    error = ((gradient * step).sum((1, 2, 3)) - (ahead - behind) / 2).abs() / (size * gradient.flatten(1).norm(dim=1))
    return bool(error.nan_to_num(0, 1e9).double().quantile(0.75) > LARGEST_SLOPE_ERROR)


def sample_of_survivors(pairs: Pairs, budget: float) -> Tensor:
    """The nearest few, as many at random, and the farthest, where a mask that covers only some images would show."""
    hunt, standing = pairs.hunt, pairs.hunt.standing
    count = max(FEWEST_AUDITED, round(AUDITED_SHARE * budget * len(standing)))
    ordered = standing[pairs.distance[standing].amin(1).argsort(stable=True)]
    lots = hunt.randomness[ordered[count:]].fork("audit").uniform(1)[:, 0]
    return torch.cat([ordered[:count], ordered[count:][lots.argsort()[:count]], ordered[-(count // 2) :]]).unique()


def surprises(pairs: Pairs, rows: Tensor, attempt: Callable[[], object], bends: float = 0) -> bool:
    """Whether the attempt gains more on some image than the search's thresholds allow for.

    The gain is the relative rise in the share of the margin removed. A break needs a gain equal to the distance.
    """
    before, nearest = pairs.distance[rows].min(1)
    allowed = torch.minimum(0.75 * before, (bends * pairs.bend[rows, nearest]).clamp_min(0.6)).clamp_min(0.1)
    attempt()
    gain = (1 + before) / (1 + pairs.distance[rows].amin(1)) - 1
    return bool((gain > allowed).any())


def longer_search_surprises(pairs: Pairs, rows: Tensor, effort: Effort) -> bool:
    def attempt() -> None:
        chosen = torch.zeros_like(pairs.tried).index_fill(0, rows, True)
        promise = pairs.estimate(chosen[:, 0], slice(effort.rivals, None))
        promise[:, : effort.rivals] = torch.inf
        worthwhile = promise.argsort(descending=True).argsort() < effort.rivals + FURTHER_CLASSES
        pairs.glance(chosen & worthwhile & ~pairs.tried, effort)
        nearest = torch.zeros_like(chosen).scatter(1, pairs.distance.argmin(1, keepdim=True), True)
        pairs.restart(chosen & nearest & ~pairs.hunt.broken[:, None], MORE_STEPS, "audit")

    return surprises(pairs, rows, attempt, 0.75 * effort.follow.within)


def square_surprises(pairs: Pairs, rows: Tensor) -> bool:
    standing = rows[~pairs.hunt.broken[rows]]
    return surprises(pairs, rows, lambda: run_square(pairs, standing, SQUARE_QUERIES, "audit", from_best=True))


def other_gradients_surprise(pairs: Pairs, rows: Tensor, routes: Iterable[Target]) -> bool:
    def attempt() -> None:
        nearest = torch.zeros_like(pairs.tried)
        nearest[rows, pairs.distance[rows].argmin(1)] = True
        for route in routes:
            pairs.restart(nearest & ~pairs.hunt.broken[:, None], OTHER_GRADIENTS, "audit", route)

    return surprises(pairs, rows, attempt)
