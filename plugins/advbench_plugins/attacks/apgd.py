"""Auto-PGD (Croce and Hein, 2020): its step rule and its losses."""

import torch
from torch import Tensor

from advbench import Rule, Walk, logit_of, margins, per_image


def dlr(logits: Tensor, labels: Tensor) -> Tensor:
    """The difference-of-logits ratio. With two classes there is no third logit to scale by, so it is the margin."""
    if logits.shape[2] < 3:
        return margins(logits, labels).mean(0)
    top = logits.topk(3).values
    return (margins(logits, labels) / (top[..., 0] - top[..., 2] + 1e-12)).mean(0)


def targeted_dlr(logits: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
    lead = logit_of(logits, rivals) - logit_of(logits, labels)
    if logits.shape[2] < 4:
        return lead.mean(0)
    top = logits.topk(4).values
    return (lead / (top[..., 0] - (top[..., 2] + top[..., 3]) / 2 + 1e-12)).mean(0)


def checkpoints(steps: int) -> dict[int, int]:
    """Each step at which the step size may halve, with the length of the window that ends there."""
    window, shrink, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    found, step = {}, window
    while step < steps:
        found[step] = window
        window = max(window - shrink, shortest)
        step += window
    return found


def apgd_rule(steps: int) -> Rule:
    windows = checkpoints(steps)

    def rule(walk: Walk, step: int) -> Tensor:
        memory, point, direction = walk.memory, walk.point, walk.threat.direction(walk.gradient)
        if step == 0:
            memory["size"] = torch.full_like(walk.value, 2 * walk.threat.eps)
            memory["rises"], memory["halved"] = (
                torch.zeros_like(walk.value),
                torch.ones_like(walk.value, dtype=torch.bool),
            )
            memory |= {"last_value": walk.value, "checked_value": walk.value, "best_direction": direction.clone()}
        improved = (walk.value >= walk.best_value).nonzero()[:, 0]
        memory["best_direction"][improved] = direction[improved]
        memory["rises"] += walk.value > memory["last_value"]
        if step in windows:
            stalled = ~memory["halved"] & (memory["checked_value"] >= walk.best_value)
            halve = (memory["rises"] <= 0.75 * windows[step]) | stalled
            memory |= {"halved": halve, "checked_value": walk.best_value, "rises": torch.zeros_like(walk.value)}
            memory["size"] = torch.where(halve, memory["size"] / 2, memory["size"])
            point = torch.where(per_image(halve), walk.best, point)
            direction = torch.where(per_image(halve), memory["best_direction"], direction)
        ahead = walk.ball.project_(direction.mul_(per_image(memory["size"])).add_(point))
        if step:
            # x + 0.75·(ahead − x) + 0.25·(x − previous)
            ahead.mul_(0.75).add_(point, alpha=0.5).sub_(memory["previous"], alpha=0.25)
        # The reference compares the first step's loss with zero, not with the start's.
        memory |= {"previous": point, "last_value": walk.value if step else torch.zeros_like(walk.value)}
        return ahead

    return rule
