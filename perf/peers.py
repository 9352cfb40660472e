"""Other attacks, in plain PyTorch and sharing no code with advbench, to measure against."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize


def _gradient(function: Callable[[Tensor], Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
    points = points.detach().requires_grad_()
    values = function(points)
    return values.detach(), torch.autograd.grad(values.sum(), points)[0]


def _clip(points: Tensor, images: Tensor, radius: float) -> Tensor:
    return torch.minimum(torch.maximum(points, images - radius), images + radius).clamp(0, 1)


def _jitter(points: Tensor, radius: float) -> Tensor:
    return points + radius * (2 * torch.rand_like(points) - 1)


def pgd(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float, steps: int = 50) -> Tensor:
    """Steps of eps/4 on cross-entropy from a random start, in batches of 250, keeping the last point."""

    def attack(clean: Tensor, true: Tensor) -> Tensor:
        points = _jitter(clean, eps).clamp(0, 1) if norm == "linf" else clean
        for _ in range(steps):
            _, gradient = _gradient(lambda each: cross_entropy(model(each), true, reduction="none"), points)
            if norm == "linf":
                points = _clip(points + eps / 4 * gradient.sign(), clean, eps)
            else:
                change = points - clean + eps / 4 * normalize(gradient.flatten(1)).view(clean.shape)
                points = (clean + change.renorm(2, 0, eps)).clamp(0, 1)
        return points

    return torch.cat([attack(*batch) for batch in zip(images.split(250), labels.split(250), strict=True)])


class ConstraintRelaxation:
    """The L∞ attack of github.com/fzjcdt/constraint-relaxation-attack, written from a description of it."""

    def __init__(self, model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> None:
        self.model, self.images, self.labels, self.eps = model, images, labels, eps
        self.found = images.clone()
        with torch.no_grad():
            logits = model(images)
        self.robust, self.targets = logits.argmax(1) == labels, math.ceil(math.log(logits.shape[1]))

    def __call__(self) -> Tensor:
        wanted = self.robust[:, None].repeat(1, self.targets)
        for _ in range(5):
            classes = self._rank(wanted.any(1) & self.robust)
            for rank in range(self.targets):
                rows = (wanted[:, rank] & self.robust).nonzero()[:, 0]
                wanted[:, rank] = self._lower_margin(rows, classes[:, rank]) < 0.05
        return self.found

    def _record(self, rows: Tensor, points: Tensor, wrong: Tensor) -> None:
        self.found[rows[wrong]], self.robust[rows[wrong]] = points[wrong], False

    def _rank(self, wanted: Tensor) -> Tensor:
        classes, rows = self.labels.new_zeros(len(self.labels), self.targets), wanted.nonzero()[:, 0]
        points = _jitter(self.images[rows], self.eps).clamp(0, 1)
        for step in range(11 if len(rows) else 0):
            points = points.detach().requires_grad_()
            logits, true = self.model(points), self.labels[rows]
            wrong = logits.argmax(1) != true
            self._record(rows, points.detach(), wrong)
            classes[rows] = logits.scatter(1, true[:, None], -torch.inf).topk(self.targets).indices
            if step == 10 or wrong.all():
                break
            (gradient,) = torch.autograd.grad(cross_entropy(logits, true, reduction="sum"), points)
            points = _clip(points + self.eps / (4 if step == 5 else 2) * gradient.sign(), self.images[rows], self.eps)
            rows, points = rows[~wrong], points[~wrong]
        return classes

    def _lower_margin(self, rows: Tensor, classes: Tensor) -> Tensor:
        """Five cycles on one class. Returns each image's lowest checked margin."""
        eps, lowest = self.eps, torch.full(self.labels.shape, torch.inf, device=rows.device)
        points = _jitter(self.images[rows], eps).clamp(0, 1)

        def margin(each: Tensor) -> Tensor:
            logits = self.model(each).gather(1, torch.stack([self.labels[rows], classes[rows]], 1))
            return logits[:, 0] - logits[:, 1]

        for size in (0.5, 0.25, 0.125, 0.0625, 0.05):
            for step in range(30):
                if not len(rows):
                    return lowest
                clean = self.images[rows]
                if step == 20:
                    points = _jitter(_clip(points, clean, (1 - size) * eps), size * eps).clamp(0, 1)
                checked, (values, gradient) = points, _gradient(margin, points)
                points = _clip(points - size * eps * gradient.sign(), clean, (1 + size) * eps if step < 10 else eps)
                if step <= 10:
                    checked = _clip(points, clean, eps)
                    with torch.no_grad():
                        values = margin(checked)
                lowest[rows] = torch.minimum(lowest[rows], values)
                self._record(rows, checked, values < 0)
                going = (values >= 0) & ((values <= size) | (step != 19))
                rows, points = rows[going], points[going]
        return lowest
