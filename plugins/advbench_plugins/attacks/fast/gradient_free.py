"""Searches that need only the model's scores."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from advbench import Target
from advbench_plugins.attacks.fast.effort import Stage
from advbench_plugins.attacks.fast.halving import PIXELS_AT_ONCE, Pairs
from advbench_plugins.attacks.square import square

FULL_SQUARE_QUERIES = 5000
LEAST_SQUARE_GAIN = 1.002
MOST_TILES = 3072
CLASSES_TRIED = 3
STEP_SHARES = (1.0, 0.5, 0.25, 0.1, 0.03)


def run_square(pairs: Pairs, rows: Tensor, stage: Stage, tag: object, *, from_best: bool) -> None:
    best, oracle = pairs.best, pairs.view.oracle()
    if len(rows):
        found = square(
            oracle,
            best.images[rows],
            best.labels[rows],
            best.threat,
            best.randomness[rows].fork("square", tag),
            stage.steps,
            pace=max(1, FULL_SQUARE_QUERIES / stage.steps / 2),
            start=best.points[rows] if from_best else None,
        )
        best.consider(rows, found.points)
        pairs.observe(rows, found.points)


def halve_by_square(pairs: Pairs, rows: Tensor, stages: Sequence[Stage]) -> None:
    """Square from each image's best point, for ever fewer images, and last of all from scratch.

    The two short stages show whether Square can add anything to the gradients on an image. If not, it stops there.
    """
    first = pairs.distance[rows].amin(1)
    for place, stage in enumerate(stages):
        distance = pairs.distance[rows].amin(1)
        gaining = (1 + first > LEAST_SQUARE_GAIN * (1 + distance)) | (place < 2)
        wanted = ((distance <= stage.within) & gaining) | distance.isinf()
        run_square(pairs, rows[wanted & ~pairs.best.broken[rows]], stage, place, from_best=stage is not stages[-1])


def _tiles(shape: torch.Size, device: torch.device) -> Tensor:
    """Each pixel's tile. A small image has a tile for every pixel, and a large one has squares of them."""
    channels, height, width = shape
    side = math.ceil(math.sqrt(shape.numel() / MOST_TILES))
    coarse = channels, -(-height // side), -(-width // side)
    numbers = torch.arange(math.prod(coarse), device=device).view(coarse)
    return numbers.repeat_interleave(side, 1).repeat_interleave(side, 2)[:, :height, :width]


def step_by_differences(pairs: Pairs, row: Tensor, point: Tensor) -> Tensor:
    """Move one tile at a time to learn what each does to every logit, then make the most promising moves together.

    `row` holds one image's place. The moves are as large as the ball, so they see over steps and ripples.
    """
    best, threat = pairs.best, pairs.best.threat
    target: Target = pairs.view.at("float32")
    image, label, draws = best.images[row], best.labels[row], best.randomness[row].fork("differences")

    def logits_of(points: Tensor) -> Tensor:
        # Every copy meets the same draw, so that a random model's noise cancels.
        return target.logits(points, draws[row.new_zeros(len(points))], 1)[0].float().nan_to_num(0)

    move = threat.pixel_moves(point, image)
    tiles, here = _tiles(image.shape[1:], image.device), logits_of(point)
    groups = torch.arange(int(tiles.max()) + 1, device=image.device).split(max(1, PIXELS_AT_ONCE // 4 // image.numel()))
    effects = torch.cat([logits_of(point + move * (tiles == group.view(-1, 1, 1, 1))) for group in groups]) - here
    lead = best.goal.breaking_logits(here[None], label)[0, 0] - best.goal.safe_logit(here[None], label)[0]
    gains = (effects - best.goal.safe_logit(effects[:, None], label)).T
    gains = gains[(lead + gains.clamp_min(0).sum(1)).topk(min(CLASSES_TRIED, len(lead) - 1)).indices]

    # The best few moves made in full suit a box, and a step along all of them suits a round ball.
    ranks, useful = gains.argsort(descending=True).argsort(), (gains > 0).sum(1, keepdim=True)
    uphill = threat.direction(gains[:, tiles] * move)
    changes = [(ranks < share * useful)[:, tiles] * move for share in STEP_SHARES]
    changes += [4 * share * threat.eps * uphill for share in STEP_SHARES]
    candidates = torch.cat([point + change for change in changes])
    candidates = threat.project(candidates, image.expand_as(candidates))
    chosen = candidates[best.goal.margin(logits_of(candidates)[None], label.expand(len(candidates))).argmax()][None]
    best.consider(row, chosen)
    pairs.observe(row, chosen)
    return chosen


def run_differences(
    pairs: Pairs, rows: Tensor, thresholds: tuple[float, ...] = (math.inf, 1.5, 0.5, 0.25, 0.1)
) -> None:
    """Each step costs a pass for every tile, so an image goes on only while it is within the next threshold."""
    best = pairs.best
    for row in rows.split(1) if len(rows) else ():
        # From the surface of the ball, where the best point lies.
        image, signs = best.images[row], best.randomness[row].fork("corner").signs(*best.images.shape[1:])
        point = best.threat.project(image + signs + 1e9 * (best.points[row] - image), image)
        for threshold in thresholds:
            if best.broken[row] or pairs.distance[row].min() > threshold:
                break
            point = step_by_differences(pairs, row, point)
