"""Checks on the search itself: are the gradients true, and does what it skipped do any better?"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from advbench import Target
from advbench_plugins.attacks.fast.effort import Effort, Stage
from advbench_plugins.attacks.fast.gradient_free import run_square
from advbench_plugins.attacks.fast.halving import Pairs

PROBED_IMAGES = 16
SHORTEST_PROBE, LONGEST_PROBE = 1e-4, 1e-3
LARGEST_SLOPE_ERROR = 0.3
AUDITED_SHARE, FEWEST_AUDITED = 0.008, 2
FURTHER_CLASSES = 4
MORE_STEPS, OTHER_GRADIENTS, SQUARE_QUERIES = Stage(0, 16), Stage(0, 2), Stage(0, 32)
RUGGED_OTHER_GRADIENTS, RUGGED_SAMPLE = Stage(0, 12), 3
"""Dead ReLUs are likely in a rugged model, so it meets the softened view for longer, on a sample this much larger."""


def slope_is_off(pairs: Pairs) -> Iterator[bool]:
    """Whether the gradient's slope in a random direction differs from a central difference, then from a shorter one."""
    best, target = pairs.best, pairs.view.at("float32")
    rows, loss = best.randomness.fork("probe").uniform(1)[:, 0].argsort()[:PROBED_IMAGES], best.goal.targeted_margin
    draws, wanted = best.randomness[rows].fork("probe"), (best.labels[rows], pairs.classes[rows, 0])
    weights = next(target.model.parameters(), best.images)
    least = 8 * torch.finfo(weights.dtype).eps if weights.is_floating_point() else 0
    longest = min(LONGEST_PROBE, max(SHORTEST_PROBE, best.threat.per_pixel(best.images) / 4))
    sizes = max(least, longest), max(least, longest / 10)
    centre = best.threat.sample(best.images[rows], draws).clamp(sizes[0], 1 - sizes[0])
    signs = draws.fork("direction").signs(*centre.shape[1:])
    _, gradient = target.gradient(centre, loss, *wanted, randomness=draws, draws=1)
    for size in sizes:
        ahead, behind = (loss(target.logits(centre + way * size * signs, draws, 1), *wanted) for way in (1, -1))
        # Along random signs, the slope is typically as large as the gradient's length.
        error = ((gradient * signs).sum((1, 2, 3)) - (ahead - behind) / (2 * size)) / gradient.flatten(1).norm(dim=1)
        yield bool(error.abs().nan_to_num(0, 1e9).double().quantile(0.75) > LARGEST_SLOPE_ERROR)


def sample_of_survivors(pairs: Pairs, budget: float, times: int = 1) -> Tensor:
    """The nearest few, as many at random, and the farthest, where a mask that covers only some images would show."""
    best, robust = pairs.best, pairs.best.robust
    count = times * max(FEWEST_AUDITED, round(AUDITED_SHARE * budget * len(robust)))
    ordered = robust[pairs.distance[robust].amin(1).argsort(stable=True)]
    lots = best.randomness[ordered[count:]].fork("audit").uniform(1)[:, 0]
    return torch.cat([ordered[:count], ordered[count:][lots.argsort()[:count]], ordered[-(count // 2) :]]).unique()


def surprises(pairs: Pairs, rows: Tensor, attempt: Callable[[], object], errors: float = 0) -> bool:
    """Whether the attempt gains more on some image than the search's thresholds allow for.

    The gain is the relative rise in the share of the margin removed. A break needs a gain equal to the distance.
    """
    before, nearest = pairs.distance[rows].min(1)
    allowed = torch.minimum(0.75 * before, (errors * pairs.linear_error[rows, nearest]).clamp_min(0.6)).clamp_min(0.1)
    attempt()
    gain = (1 + before) / (1 + pairs.distance[rows].amin(1)) - 1
    return bool((gain > allowed).any())


def longer_search_surprises(pairs: Pairs, rows: Tensor, effort: Effort) -> bool:
    def attempt() -> None:
        chosen = torch.zeros_like(pairs.tried).index_fill(0, rows, True)
        promise = pairs.estimate(chosen[:, 0], slice(effort.classes, None))
        promise[:, : effort.classes] = torch.inf
        worthwhile = promise.argsort(descending=True).argsort() < effort.classes + FURTHER_CLASSES
        pairs.warm_up(chosen & worthwhile & ~pairs.tried, effort)
        nearest = torch.zeros_like(chosen).scatter(1, pairs.distance.argmin(1, keepdim=True), True)
        pairs.restart(nearest & pairs.still_robust(chosen[:, 0]), MORE_STEPS, "audit")

    return surprises(pairs, rows, attempt, 0.75 * effort.follow.within)


def square_surprises(pairs: Pairs, rows: Tensor) -> bool:
    robust = rows[~pairs.best.broken[rows]]
    return surprises(pairs, rows, lambda: run_square(pairs, robust, SQUARE_QUERIES, "audit", from_best=True))


def other_gradients_surprise(pairs: Pairs, rows: Tensor, view: Target, stage: Stage) -> bool:
    nearest = torch.zeros_like(pairs.tried)
    nearest[rows, pairs.distance[rows].argmin(1)] = True
    return surprises(pairs, rows, lambda: pairs.restart(nearest & pairs.still_robust(), stage, "audit", view))
