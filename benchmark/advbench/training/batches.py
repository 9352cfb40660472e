"""Batches, cut and augmented on the device that holds the bytes."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from advbench.data.image_set import ImageSet, as_floats
from advbench.training.recipe import Recipe


def crop_and_mirror(pixels: Tensor, padding: str, *, shift: bool = True) -> Tensor:
    """Shift each image by up to an eighth of its side, and mirror half of them."""
    count, _, height, width = pixels.shape
    border, device = min(height, width) // 8 if shift else 0, pixels.device
    padded = functional.pad(pixels, (border,) * 4, mode=padding).permute(0, 2, 3, 1)
    top, left = torch.randint(2 * border + 1, (2, count, 1), device=device)
    rows, columns = top + torch.arange(height, device=device), left + torch.arange(width, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns, columns.flip(1))
    cropped = padded[torch.arange(count, device=device)[:, None, None], rows[:, :, None], columns[:, None, :]]
    return cropped.permute(0, 3, 1, 2)


class Batches:
    """An epoch has as many whole batches as the training set fills, whatever share of each is extra."""

    def __init__(
        self, images: ImageSet, extra: ImageSet | None, recipe: Recipe, augment: bool, device: torch.device
    ) -> None:
        self.recipe, self.augment, self.device = recipe, augment and recipe.augment, device
        self.size = min(recipe.batch_size, len(images))
        self.count = len(images) // self.size
        extra_size = min(self.size - 1, math.ceil(self.size * recipe.extra_share)) if extra else 0
        self.sources = [(images.to(device), self.size - extra_size)]
        if extra and extra_size:
            self.sources.append((extra.to(device), extra_size))

    def epoch(self, seed: int, rank: int = 0, ranks: int = 1) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """All ranks shuffle alike by `seed`, and the images of every batch are dealt out to them in turn.

        A batch is images, labels and ids. Those of extra images follow on from the training set's.
        """
        shuffler, orders, dealt, first_id = torch.Generator().manual_seed(seed), [], 0, 0
        for source, share in self.sources:
            rounds = -(-self.count * share // len(source))
            order = torch.cat([torch.randperm(len(source), generator=shuffler) for _ in range(rounds)])
            own = order[: self.count * share].view(self.count, share)[:, (rank - dealt) % ranks :: ranks]
            if own.numel():
                orders.append((source, own.to(source.labels.device), (own + first_id).to(self.device)))
            dealt, first_id = dealt + share, first_id + len(source)
        for index in range(self.count):
            parts = [(*self._read(source, order[index]), ids[index]) for source, order, ids in orders]
            images, labels, ids = (torch.cat(column) for column in zip(*parts, strict=True))
            yield images.contiguous(memory_format=torch.channels_last), labels, ids

    def _read(self, source: ImageSet, rows: Tensor) -> tuple[Tensor, Tensor]:
        pixels = self._moved(source.training_pixels(rows) if self.recipe.augment else source.pixels(rows))
        if self.augment:
            pixels = crop_and_mirror(pixels, self.recipe.padding, shift=not source.crops_itself)
        return as_floats(pixels), self._moved(source.labels[rows])

    def _moved(self, tensor: Tensor) -> Tensor:
        # Only a copy from pinned memory lets the host run ahead of the GPU.
        if self.device.type == "cuda" and not tensor.is_cuda:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)
