from dataclasses import dataclass

import torch
from torch import Tensor

from advbench import Ball, Randomness, per_image
from advbench_plugins.threats.guesses import likely_edges, likely_places, places_beside, worth_of
from advbench_plugins.threats.sparse import CorneredBall, SparseThreat

HALVINGS = 24
HELD_SHARE, BESIDE_SHARE = 0.2, 0.3
FRANK_WOLFE_SHARES = (0.03, 0.12, 0.4)
PIXELS_PER_UNIT = 4
"""A plain step of size eps moves this many pixels for each unit of it."""


class L1(SparseThreat):
    """L1: the pixels' changes add up to at most eps."""

    name = "l1"

    def size(self, change: Tensor) -> Tensor:
        return change.abs().sum((1, 2, 3))

    def tolerance(self, images: Tensor) -> float:
        return 4e-6 * self.eps + 6e-8 * images.shape[1:].numel()

    def direction(self, gradient: Tensor) -> Tensor:
        """The steepest direction moves one pixel, which soon meets the edge of [0, 1]. This spreads over several."""
        flat = gradient.flatten(1)
        places = flat.abs().topk(round(min(flat.shape[1], max(1, PIXELS_PER_UNIT * self.eps)))).indices
        signs = torch.zeros_like(flat).scatter_(1, places, flat.gather(1, places).sign()).view(gradient.shape)
        return signs / per_image(self.size(signs).clamp_min(1))

    def project(self, points: Tensor, images: Tensor) -> Tensor:
        """Onto the ball and [0, 1] at once. Clipping after a projection onto the ball would waste part of eps."""
        clipped = points.clamp(0, 1)
        room = (clipped - images).abs_()
        fits = room.sum((1, 2, 3), keepdim=True) <= self.eps * (1 + 2e-6)
        if points.is_cpu and fits.all():
            return clipped
        change = points - images
        lengths = change.abs()
        low, high = torch.zeros_like(lengths[:, :1, :1, :1]), lengths.amax((1, 2, 3), keepdim=True)
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            is_over = (lengths - middle).clamp_min_(0).clamp_max_(room).sum((1, 2, 3), keepdim=True) > self.eps
            low, high = torch.where(is_over, middle, low), torch.where(is_over, high, middle)
        shrunk = (lengths - high).clamp_min_(0).clamp_max_(room).mul_(change.sign_()).add_(images).clamp_(0, 1)
        return torch.where(fits, clipped, shrunk)

    def around(self, images: Tensor) -> Ball:
        return _Diamond(self, images)

    def first_guess(self, images: Tensor, randomness: Randomness) -> Tensor:
        return _Diamond(self, images).corner(randomness.normal(*images.shape[1:])) - images


@dataclass(frozen=True)
class _Diamond(CorneredBall):
    def corner(self, gradient: Tensor) -> Tensor:
        """The steepest pixels go to their edges."""
        change, eps = ((gradient > 0).float() - self.images).flatten(1), torch.as_tensor(self.threat.eps).view(-1, 1)
        slopes = (gradient.flatten(1) * change.sign()).clamp_min_(0)
        slopes, places = slopes.topk(min(slopes.shape[1], 32 + round(4 * float(eps.max()))))
        room = (moves := change.gather(1, places)).abs() * slopes.sign()
        taken = (eps.to(room.device) - room.cumsum(1) + room).clamp_min_(0).clamp_max_(room)
        return self.images + torch.zeros_like(change).scatter_(1, places, taken * moves.sign()).view(gradient.shape)

    def advance(self, points: Tensor, gradient: Tensor, size: float, memory: dict[str, Tensor]) -> Tensor:
        """A Frank–Wolfe step, which needs no projection. From the clean image it goes all the way to the corner."""
        unused = 1 - per_image(self.threat.size(points - self.images)) / self.threat.eps
        return points.lerp(self.corner(self.heading(gradient, memory)), unused.square().clamp(size / 3, 1))

    def neighbours(self, points: Tensor, gradient: Tensor, count: int, randomness: Randomness) -> Tensor:
        """One value goes to its edge, and the weakest of the change pays for it. A few are Frank–Wolfe steps."""
        clean, slopes, change = self.images.flatten(1), gradient.flatten(1), (points - self.images).flatten(1)
        lengths, places = change.abs().topk(min(clean.shape[1], 12 + round(3 * self.threat.eps)))
        kind, place, down, across, edge, reach, by_length, jitter = randomness.uniform(8, count).unbind(1)
        held = torch.searchsorted(sums := lengths.cumsum(1), place * sums[:, -1:]).clamp_max(places.shape[1] - 1)
        held, anywhere = places.gather(1, held), likely_places(worth_of(gradient, self.images), place)
        beside = places_beside(held, down, across, points) % clean.shape[1]
        new = torch.where(kind < HELD_SHARE, held, torch.where(kind < HELD_SHARE + BESIDE_SHARE, beside, anywhere))
        edges, under = likely_edges(slopes.gather(1, new), edge), clean.gather(1, new)
        edges = torch.where(kind < HELD_SHARE, (change.gather(1, new) > 0).float(), edges)
        move = torch.where((edges - under).abs() < 0.02, 1 - edges, edges) - under
        move = (move * (2 * reach + 0.3).clamp_max(1)).clamp(-self.threat.eps, self.threat.eps)

        signs = change.gather(1, places).sign()
        use = signs * slopes.gather(1, places)
        use, size = (each / each.abs().amax(1, keepdim=True).clamp_min(1e-30) for each in (use, lengths))
        noise = randomness.fork("order").uniform(count, places.shape[1])
        order = (use[:, None].lerp(size[:, None], by_length[..., None]) + jitter[..., None] ** 2 * noise).argsort(
            descending=True
        )
        places, lengths, signs = (each[:, None].expand_as(order).gather(2, order) for each in (places, lengths, signs))
        lengths = lengths.masked_fill(places == new[..., None], 0)
        left = self.threat.eps - move.abs()[..., None] - lengths.cumsum(2) + lengths
        found = clean[:, None].repeat(1, count, 1).scatter_add_(2, places, signs * left.clamp_min(0).minimum(lengths))
        found = found.scatter_add_(2, new[..., None], move[..., None]).clamp_(0, 1).unflatten(2, points.shape[1:])
        corner = self.corner(gradient)
        for number, share in enumerate(FRANK_WOLFE_SHARES[: count // 4]):
            found[:, number] = points.lerp(corner, share * (0.5 + per_image(reach[:, number])))
        return found
