"""Split work into batches that the model can take."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from advbench.base.errors import ModelError

Part = TypeVar("Part")


def default_batch_size(shape: Sequence[int], device: torch.device) -> int:
    # A CPU is fastest when a batch's activations stay in its cache, and a GPU when it has plenty to do.
    pixels = 2**23 if device.type == "cuda" else 2**18
    return min(2048, max(8, pixels // math.prod(shape[1:])))


class Batcher:
    """Batches shrink for good when a smaller one mends a failure. Libraries report a lack of memory in many ways."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map(self, work: Callable[[slice], Part], count: int, weight: int = 1) -> list[Part]:
        """`weight` is how many images' worth of memory one row takes."""
        parts: list[Part] = []
        done, most = 0, self.size
        while done < count or not parts:
            size = max(1, most // weight)
            try:
                parts.append(work(slice(done, done + size)))
                done += size
            except (ModelError, torch.OutOfMemoryError, MemoryError):
                if (tried := min(size, count - done)) <= 1:
                    raise
                most = tried // 2 * weight
        self.size = most
        return parts


def join(parts: list[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
