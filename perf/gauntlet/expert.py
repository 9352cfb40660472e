"""What an expert's attack is made of. It is plain PyTorch, and shares no code with advbench."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Model = Callable[[Tensor], Any]


class Entry(NamedTuple):
    """`defended` is what advbench gets. The expert takes gradients from each of `surrogates`, over `draws` draws."""

    defended: Model
    surrogates: Sequence[Model]
    draws: int = 1
    is_random: bool = False
    tolerance: float = 2.0


class Around(nn.Module):
    def __init__(self, function: Callable[..., Any], *networks: nn.Module) -> None:
        super().__init__()
        self.function, self.networks = function, nn.ModuleList(networks)

    def forward(self, images: Tensor) -> Any:
        return self.function(images, *self.networks)


def straight_through(step: Model, images: Tensor) -> Tensor:
    return step(images.detach()).detach() + images - images.detach()


def out_of_sight(model: Model) -> Model:
    """The model behind a service: it runs in another thread, on arrays, so nothing can look into it."""
    worker = ThreadPoolExecutor(1)

    @torch.no_grad()
    def serve(array: np.ndarray) -> np.ndarray:
        return model(torch.from_numpy(array)).numpy()

    return lambda images: torch.from_numpy(worker.submit(serve, images.detach().numpy()).result())


@torch.no_grad()
def share_right(entry: Entry, images: Tensor, labels: Tensor, draws: int) -> Tensor:
    outputs = [entry.defended(images) for _ in range(draws if entry.is_random else 1)]
    return torch.stack([(each.argmax(1) if each.ndim == 2 else each) == labels for each in outputs]).float().mean(0)


def expert_accuracy(entry: Entry, images: Tensor, labels: Tensor, eps: float, steps: int = 30) -> float:
    """L∞ PGD on cross-entropy and toward the three nearest classes. Each image keeps its worst point."""
    worst, right = images.clone(), share_right(entry, images, labels, 16)
    for surrogate, rank in product(entry.surrogates, range(4)):
        rows = (right > 0).nonzero()[:, 0]
        clean, true = images[rows], labels[rows]
        if not len(rows):
            break
        with torch.no_grad():
            others = surrogate(clean).scatter(1, true[:, None], -torch.inf).argsort(1, descending=True)
        points = (clean + eps * (2 * torch.rand_like(clean) - 1)).clamp(0, 1)
        for step in range(steps):
            points.requires_grad_()
            logits = torch.stack([surrogate(points) for _ in range(entry.draws)]).mean(0)
            lead = logits.gather(1, others[:, rank - 1, None]) - logits.gather(1, true[:, None])
            (gradient,) = torch.autograd.grad(lead.sum() if rank else functional.cross_entropy(logits, true), points)
            points = points.detach() + eps * (1 - step / steps) * gradient.sign()
            points = points.clamp(clean - eps, clean + eps).clamp(0, 1)
            if step == steps - 1 or (not entry.is_random and step % 3 == 2):
                now = share_right(entry, points, true, 16)
                lower = now <= right[rows]
                worst[rows[lower]], right[rows[lower]] = points[lower], now[lower]
    return 100 * float(share_right(entry, worst, labels, 64).mean())
