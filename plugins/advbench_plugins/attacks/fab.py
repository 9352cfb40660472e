"""The targeted Fast Adaptive Boundary attack (Croce and Hein, 2020), stopped as soon as it is inside the ball.

It is written here because the library's version cannot average over draws, and sorts every pixel at every step.
"""

import torch
from torch import Tensor

from advbench import Randomness, Target, Threat, per_image

OVERSHOOT, LARGEST_BIAS, RETREAT = 1.05, 0.1, 0.9
MOST_NEWTON_STEPS = 12


def move_to_plane(points: Tensor, normal: Tensor, rise: Tensor, threat: Threat) -> Tensor:
    """The smallest move within [0, 1] for which normal·move = rise, or the nearest that [0, 1] allows.

    Each pixel moves at its own speed until it meets the edge. The rise is concave and piecewise linear in time, so
    Newton's method reaches it from below in a few steps, with no sorting.
    """
    flat, uphill = points.flatten(1), normal.flatten(1) * rise.sign()[:, None]
    velocity = threat.direction(uphill.view(points.shape)).flatten(1)
    slopes, needed = uphill * velocity, rise.abs()[:, None]
    time = needed / slopes.sum(1, keepdim=True).clamp_min(1e-30)
    for _ in range(MOST_NEWTON_STEPS):
        free = torch.addcmul(flat, velocity, time)
        inside = free.clamp(0, 1)
        blocked = free.sub_(inside).sign_().abs_()
        move = inside.sub_(flat)
        missing = needed - torch.linalg.vecdot(move, uphill)[:, None]
        slope = torch.linalg.vecdot(slopes, blocked.neg_().add_(1))[:, None]
        unsettled = (missing > 1e-3 * needed) & (slope > 0)
        if not unsettled.any():
            break
        time = torch.where(unsettled, time + missing / slope, time)
    return move.view(points.shape)


def fab(
    target: Target,
    images: Tensor,
    labels: Tensor,
    classes: Tensor,
    threat: Threat,
    randomness: Randomness,
    steps: int,
    draws: int,
) -> Tensor:
    """Each image's closest adversarial point, or its last point if none was found, projected onto the ball."""
    found, closest = images.clone(), torch.full((len(images),), torch.inf, device=images.device)
    rows, clean, point = torch.arange(len(images), device=images.device), images, images
    for step in range(steps):
        wanted, stream = (labels[rows], classes[rows]), randomness[rows].fork(step)
        logits, gradient = target.gradient(point, target.goal.targeted_margin, *wanted, randomness=stream, draws=draws)
        scale = gradient.abs().amax((1, 2, 3)).clamp_min(1e-30)
        normal = gradient / per_image(scale)
        rise = (-target.goal.targeted_margin(logits, *wanted).float() / scale).nan_to_num(0).clamp(-1e6, 1e6)
        here = move_to_plane(point, normal, rise, threat)
        home = move_to_plane(clean, normal, rise + (normal * (point - clean)).sum((1, 2, 3)), threat)
        near, far = threat.size(here).clamp_min(1e-8), threat.size(home).clamp_min(1e-8)
        bias = per_image((near / (near + far)).clamp_max(LARGEST_BIAS))
        point = point.add(here, alpha=OVERSHOOT).lerp_(clean.add(home, alpha=OVERSHOOT), bias).clamp_(0, 1)

        logits, distance = target.logits(point, stream.fork("check"), draws), threat.size(point - clean)
        crossed = target.goal.margin(logits, wanted[0]) > 0
        inside = (crossed & (distance <= threat.eps)).nonzero()[:, 0]
        done = inside[target.broken(point[inside], wanted[0][inside], logits[:, inside], stream[inside])]
        record = (crossed & (distance < closest[rows])).index_fill(0, done, True)
        found[rows[record]], closest[rows[record]] = point[record], distance[record]
        point = point.lerp(clean, per_image(crossed * (1 - RETREAT)))
        if len(done):
            going = torch.ones_like(crossed).index_fill(0, done, False)
            rows, clean, point = rows[going], clean[going], point[going]
        if not len(rows):
            break
    never = closest[rows].isinf()
    found[rows[never]] = point[never]
    return threat.project(found, images)
