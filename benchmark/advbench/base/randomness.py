"""Random draws keyed by seed, purpose and image, so that batching, resuming and sharding change no verdict."""

import hashlib
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def derive_seed(*tags: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(tags).encode(), digest_size=8).digest()) >> 1


def _scramble(bits: Tensor) -> Tensor:
    """A bijection of int32 whose outputs look independent, in place. The masks make the shifts logical."""
    bits ^= (bits >> 16) & 0xFFFF
    bits *= 0x7FEB352D
    bits ^= (bits >> 15) & 0x1FFFF
    bits *= 0x846CA68B - 2**32
    return bits


@dataclass(frozen=True)
class Randomness:
    """One stream of random numbers for each row of a batch.

    Drawing does not advance a stream: the same call gives the same numbers. Use `fork` for new ones.
    """

    keys: Tensor
    seed: int

    @classmethod
    def for_images(cls, images: Tensor, seed: int) -> "Randomness":
        """Keys come from the pixels, so an image draws the same numbers wherever it stands in a test set."""
        bits = images.float().flatten(1).contiguous().view(torch.int32)
        places = torch.arange(1, bits.shape[1] + 1, dtype=torch.int32, device=images.device)
        return cls(_scramble(bits + _scramble(places)).sum(1, dtype=torch.int32), derive_seed(seed))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Tensor | slice) -> "Randomness":
        return Randomness(self.keys[rows], self.seed)

    def fork(self, *tags: object) -> "Randomness":
        return Randomness(self.keys, derive_seed(self.seed, *tags))

    def vary(self, tags: Tensor) -> "Randomness":
        """Fork each row by its own integer, such as a target class or a restart."""
        return Randomness(_scramble(self.keys ^ _scramble(tags.to(torch.int32) + 1)), self.seed)

    def uniform(self, *shape: int) -> Tensor:
        """Values in (0, 1), of size rows × shape."""
        starts = _scramble(self.keys ^ (self.seed % 2**31))
        strides = _scramble(starts + (self.seed >> 32)) | 1
        places = torch.arange(math.prod(shape), dtype=torch.int32, device=self.keys.device)
        bits = _scramble((places * strides[:, None]).add_(starts[:, None]))
        return (bits >> 9).float().add_(2**22 + 0.5).mul_(2**-23).view(len(self), *shape)

    def normal(self, *shape: int) -> Tensor:
        return self.uniform(*shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

    def signs(self, *shape: int) -> Tensor:
        return self.uniform(*shape).sub_(0.5).sign_()

    def shared(self) -> random.Random:
        """A generator for choices that all rows share. It does not depend on which rows are present."""
        return random.Random(self.seed)


class _DrawPerImage(TorchFunctionMode):
    """Answer a model's calls to torch.rand, torch.randn and their `_like` forms from each image's own stream."""

    def __init__(self, randomness: Randomness) -> None:
        self.randomness, self.calls = randomness, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.rand_like, torch.randn_like) and args:
            like = torch.empty_like(*args, **kwargs)
        elif func in (torch.rand, torch.randn) and "generator" not in kwargs:
            like = torch.empty(*args, **kwargs)
        else:
            return func(*args, **kwargs)
        if like.shape[:1] != (len(self.randomness),) or not like.is_floating_point() or like.requires_grad:
            return func(*args, **kwargs)
        self.calls += 1
        stream = self.randomness.fork(self.calls)
        draw = stream.uniform if func in (torch.rand, torch.rand_like) else stream.normal
        return like.copy_(draw(*like.shape[1:]))


def seed_everything(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


@contextmanager
def model_draws(randomness: Randomness) -> Iterator[None]:
    """Make a random model's draws repeatable: per image where they can be intercepted, else by the global seeds."""
    seed_everything(randomness.seed, randomness.keys.device)
    with _DrawPerImage(randomness):
        yield


@contextmanager
def preserving_global_state(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def repeatably() -> Iterator[None]:
    """Build a model from fixed seeds, so that what it leaves random is the same, and has the same key, each time."""
    with preserving_global_state(cpu := torch.device("cpu")):
        seed_everything(0, cpu)
        yield
