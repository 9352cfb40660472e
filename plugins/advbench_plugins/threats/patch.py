from dataclasses import dataclass

import torch
from torch import Tensor

from advbench import Ball, Randomness
from advbench_plugins.threats.guesses import likely_edges, likely_places, worth_of
from advbench_plugins.threats.repainting import Canvas, Repainting

JUMPING, SLIDING = 0.4, 0.2


class Patch(Repainting):
    """A patch: one square with a side of eps pixels, anywhere, takes any content."""

    name = "patch"

    def size(self, change: Tensor) -> Tensor:
        """The side of the smallest square that holds the change."""
        changed = (change != 0).any(1)
        spans = [
            (line.cumsum(1) > 0) & (line.flip(1).cumsum(1) > 0).flip(1) for line in (changed.any(1), changed.any(2))
        ]
        return torch.maximum(*(span.sum(1) for span in spans)).float()

    def sides(self, images: Tensor) -> tuple[int, int]:
        return int(min(self.eps, images.shape[2])), int(min(self.eps, images.shape[3]))

    def sums(self, worth: Tensor) -> Tensor:
        """Over the square at each position of its top left corner."""
        for axis, side in enumerate(self.sides(worth), 2):
            worth = worth.unfold(axis, side, 1).sum(4)
        return worth

    def choose(self, worth: Tensor) -> Tensor:
        (height, width), sums = self.sides(worth), self.sums(worth)
        corner = sums.flatten(1).argmax(1).view(-1, 1, 1, 1)
        rows = torch.arange(worth.shape[2], device=worth.device)[:, None] - corner // sums.shape[3]
        columns = torch.arange(worth.shape[3], device=worth.device) - corner % sums.shape[3]
        return (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)

    def around(self, images: Tensor) -> Ball:
        return _Square(self, images)


@dataclass(frozen=True)
class _Square(Canvas):
    threat: Patch

    def neighbours(self, points: Tensor, gradient: Tensor, count: int, randomness: Randomness) -> Tensor:
        """The patch jumps, slides, or has some of its pixels painted again."""
        (height, width), device, shape = self.threat.sides(points), points.device, points.shape
        offsets = (
            torch.arange(height, device=device)[:, None] * shape[3] + torch.arange(width, device=device)
        ).flatten()
        sums = self.threat.sums((points - self.images).abs().sum(1, keepdim=True))
        here, columns = sums.flatten(1).argmax(1, keepdim=True), sums.shape[3]

        def places(corners: Tensor) -> Tensor:
            flat = corners // columns * shape[3] + corners % columns
            return (flat[..., None, None] + offsets).expand(-1, -1, shape[1], -1)

        def read(images: Tensor, corners: Tensor) -> Tensor:
            return images.flatten(2)[:, None].expand(-1, corners.shape[1], -1, -1).gather(3, places(corners))

        kind, place, down, across, share, style = randomness.uniform(6, count).unbind(1)
        worth = worth_of(gradient, self.images).sum(1, keepdim=True)
        slid = (here // columns + (5 * down).long() - 2).clamp(0, sums.shape[2] - 1) * columns
        slid += (here % columns + (5 * across).long() - 2).clamp(0, columns - 1)
        jumps, slides = kind < JUMPING, kind < JUMPING + SLIDING
        corners = torch.where(jumps, likely_places(self.threat.sums(worth), place), torch.where(slides, slid, here))

        lots = randomness.fork("colours").uniform(count, shape[1] + 1, len(offsets))
        solid = (lots[..., :1, :1] < 0.5).float() if shape[1] == 1 else (lots[..., 1:, :1] < 0.5).float()
        colours = likely_edges(read(gradient, corners), lots[:, :, 1:] + (style > 0.6)[..., None, None] * 0.2)
        colours = torch.where((style < 0.3)[..., None, None], solid, colours)
        painted = torch.where(slides, (share > 0.5).float(), share**2)[..., None, None]
        is_painted = (lots[:, :, :1] < painted) | (lots[:, :, :1] == lots[:, :, :1].amin(3, keepdim=True)) & ~slides[
            ..., None, None
        ]
        content = torch.where(is_painted, colours, read(points, here))
        found = self.images.flatten(2)[:, None].repeat(1, count, 1, 1)
        return found.scatter_(3, places(corners), content).unflatten(3, shape[2:])
