from dataclasses import dataclass

import torch
from torch import Tensor

from advbench import Ball, Randomness
from advbench_plugins.threats.guesses import likely_edges, likely_places, places_beside, worth_of
from advbench_plugins.threats.repainting import Canvas, Repainting

BESIDE_SHARE = 0.3


class L0(Repainting):
    """L0: at most eps pixel positions change, each to any colour."""

    name = "l0"

    def size(self, change: Tensor) -> Tensor:
        return (change != 0).any(1).sum((1, 2)).float()

    def choose(self, worth: Tensor) -> Tensor:
        flat, eps = worth.flatten(1), torch.as_tensor(self.eps).view(-1, 1)
        places = flat.topk(min(flat.shape[1], int(eps.max()))).indices
        within = torch.arange(1, places.shape[1] + 1, device=worth.device) <= eps.to(worth.device)
        return torch.zeros_like(flat, dtype=torch.bool).scatter_(1, places, within.expand_as(places)).view(worth.shape)

    def around(self, images: Tensor) -> Ball:
        return _Pixels(self, images)


@dataclass(frozen=True)
class _Pixels(Canvas):
    def neighbours(self, points: Tensor, gradient: Tensor, count: int, randomness: Randomness) -> Tensor:
        """One pixel moves elsewhere, as in Sparse-RS (Croce et al., 2022): likely a weak one, and to a good place."""
        channels, area = points.shape[1], points[0, 0].numel()
        lots, change = randomness.uniform(5 + channels, count), points - self.images
        held = self.threat.choose(change.abs().sum(1, keepdim=True)).flatten(1)
        # Places that are not in use come first, and then those whose change does least.
        use = (gradient * change).sum(1).flatten(1).masked_fill((change == 0).all(1).flatten(1), -1e30)
        weakest = (
            use.masked_fill(~held, torch.inf).topk(pixels := int(min(self.threat.eps, area)), largest=False).indices
        )
        old = weakest.gather(1, (lots[:, 0] ** 2.5 * pixels).long())
        new = likely_places(worth_of(gradient, self.images).sum(1, keepdim=True), lots[:, 1])
        beside = places_beside(weakest.gather(1, (lots[:, 1] * pixels).long()), lots[:, 2], lots[:, 3], points) % area
        new = torch.where(lots[:, 4] < BESIDE_SHARE, beside, new)
        old, new = (each[:, None].expand(-1, channels, -1) for each in (old, new))
        colours, under = likely_edges(gradient.flatten(2).gather(2, new), lots[:, 5:]), self.images.flatten(2)
        # A colour that the pixel nearly has would waste the query.
        colours = torch.where((colours - under.gather(2, new)).abs().amax(1, keepdim=True) < 0.25, 1 - colours, colours)
        found = points.flatten(2)[:, None].repeat(1, count, 1, 1)
        found.scatter_(3, old.mT[..., None], under.gather(2, old).mT[..., None])
        return found.scatter_(3, new.mT[..., None], colours.mT[..., None]).unflatten(3, points.shape[2:])
