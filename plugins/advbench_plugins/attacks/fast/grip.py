"""Has the search any grip on the model? It must find breaks that certainly exist (Zimmermann et al., 2022).

A search on labels alone finds a wrong point beyond the radius. The image is then moved most of the way to it, so that
the wrong point lies just inside the ball, and the search is let loose on that.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from advbench import Oracle, Target
from advbench_plugins.attacks.best_so_far import BestSoFar
from advbench_plugins.attacks.labels_only import Rays

PLANTED_IMAGES, PLANTING_QUERIES = 8, 1000
PLANTED_AT = 0.9
LEAST_FOUND = 0.7
DRAWS_ERROR = 0.3
QUERIES = 5000
MOST_DOUBTFUL = 0.05


def _search_labels(best: BestSoFar, oracle: Oracle, rows: Tensor, queries: int, tag: str) -> Rays:
    images = best.images[rows]
    rays = Rays(oracle, images, best.labels[rows], best.threat, best.randomness[rows].fork(tag))
    if len(moved := (change := best.points[rows] - images).flatten(1).any(1).nonzero()[:, 0]):
        rays.offer(moved, best.threat.direction(change[moved]))
    rays.search(queries)
    best.consider(rows, rays.within_threat())
    return rays


def has_grip(best: BestSoFar, target: Target, sample: Tensor, search: Callable[[BestSoFar], None]) -> bool:
    rows = sample[~best.broken[sample]][:PLANTED_IMAGES]
    if not len(rows):
        return True
    queries = PLANTING_QUERIES // (3 if target.randomized else 1)
    rays, eps = _search_labels(best, target.oracle(), rows, queries, "planting"), best.threat.eps
    # An image that labels alone broke is a planted break that the search has missed already.
    missed = 0 if target.randomized else int(best.broken[rows].sum())
    beyond = (rays.radii.isfinite() & (rays.radii > eps)).nonzero()[:, 0]
    beyond = beyond[~rays.is_wrong(beyond, rays.points(beyond, rays.radii[beyond] - PLANTED_AT * eps))]
    if not len(beyond):
        return not missed
    centres, rows = rays.points(beyond, rays.radii[beyond] - PLANTED_AT * eps), rows[beyond]
    planted, known = (
        BestSoFar(
            target,
            centres,
            best.labels[rows],
            replace(best.threat, eight_bit=False),
            best.randomness[rows].fork("planted"),
        )
        for _ in range(2)
    )
    search(planted)
    found = planted.broken
    if target.randomized:
        # A random model's break is a matter of degree, so the search must come near the planted point's.
        known.consider(torch.arange(len(rows), device=rows.device), rays.points(beyond, rays.radii[beyond]))
        found = planted.values >= known.values.clamp_max(0) - DRAWS_ERROR
    return int(found.sum()) >= LEAST_FOUND * (len(rows) + missed)


def is_settled_by_labels(best: BestSoFar, target: Target, budget: float) -> bool:
    """Attack the images that are left by labels alone. True if few stay near enough for a better search to break."""
    if not len(rows := best.robust):
        return True
    queries = round(QUERIES * budget**0.5 / (3 if target.randomized else 1))
    radii = _search_labels(best, target.oracle(), rows, queries, "labels").radii
    # Each query gives one bit of a normal that has a value for every pixel.
    slack = math.sqrt(1 + 5 * best.images[0].numel() / queries)
    doubtful = (radii < slack * best.threat.eps) & (best.values[rows] <= 0)
    return int(doubtful.sum()) <= MOST_DOUBTFUL * len(best.images)
