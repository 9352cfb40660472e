"""Auto-PGD (Croce and Hein, 2020): its step rule and its losses."""

import torch
from torch import Tensor

from advbench import Ascent, Goal, Rule, per_image


def dlr(goal: Goal, logits: Tensor, labels: Tensor) -> Tensor:
    """The difference-of-logits ratio. With two classes there is no third logit to scale by, so it is the margin."""
    if logits.shape[2] < 3:
        return goal.margins(logits, labels).mean(0)
    top = logits.topk(3).values
    return (goal.margins(logits, labels) / (top[..., 0] - top[..., 2] + 1e-12)).mean(0)


def targeted_dlr(goal: Goal, logits: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
    lead = goal.targeted_margins(logits, labels, classes)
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

    def rule(state: Ascent, step: int) -> Tensor:
        memory, point, direction = state.memory, state.point, state.threat.direction(state.gradient)
        if step == 0:
            memory["size"] = torch.full_like(state.value, 2 * state.threat.eps)
            memory["rises"], memory["halved"] = (
                torch.zeros_like(state.value),
                torch.ones_like(state.value, dtype=torch.bool),
            )
            memory |= {"last_value": state.value, "checked_value": state.value, "best_direction": direction.clone()}
        improved = (state.value >= state.best_value).nonzero()[:, 0]
        memory["best_direction"][improved] = direction[improved]
        memory["rises"] += state.value > memory["last_value"]
        if step in windows:
            stalled = ~memory["halved"] & (memory["checked_value"] >= state.best_value)
            halve = (memory["rises"] <= 0.75 * windows[step]) | stalled
            memory |= {"halved": halve, "checked_value": state.best_value, "rises": torch.zeros_like(state.value)}
            memory["size"] = torch.where(halve, memory["size"] / 2, memory["size"])
            point = torch.where(per_image(halve), state.best, point)
            direction = torch.where(per_image(halve), memory["best_direction"], direction)
        ahead = state.ball.project_(direction.mul_(per_image(memory["size"])).add_(point))
        if step:
            # x + 0.75·(ahead − x) + 0.25·(x − previous)
            ahead.mul_(0.75).add_(point, alpha=0.5).sub_(memory["previous"], alpha=0.25)
        # The reference compares the first step's loss with zero, not with the start's.
        memory |= {"previous": point, "last_value": state.value if step else torch.zeros_like(state.value)}
        return ahead

    return rule
