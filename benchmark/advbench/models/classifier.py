"""Call any user's model in one way: float32 images in, draws × images × classes out."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from advbench.base.errors import InputError
from advbench.base.hardware import is_out_of_memory
from advbench.base.randomness import Randomness, model_draws

Part = TypeVar("Part")


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, images: Tensor) -> Any:
        return self.function(images)


def as_module(model: Any, device: torch.device) -> nn.Module:
    """The model itself if it is on `device` and can be differentiated, else a copy that is and can."""
    if not callable(model):
        raise InputError(f"A model must be a torch module or a function of images, not {type(model).__name__}.")
    module = model if isinstance(model, nn.Module) else _Function(model)
    elsewhere = any(
        each.device != device or each.is_inference() for each in chain(module.parameters(), module.buffers())
    )
    return copy.deepcopy(module).to(device) if elsewhere else module


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode with no gradients for its weights, and afterwards leave it as it was found."""
    modes = [(module, module.training) for module in model.modules()]
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    model.eval().requires_grad_(False)
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
        for weight in trainable:
            weight.requires_grad_(True)


def logits_in(output: Any) -> Tensor:
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise InputError("The model must return logits: a tensor, a tuple that starts with one, or a `.logits`.")
    return output if output.dtype == torch.float64 else output.float()


def input_type(model: nn.Module) -> torch.dtype:
    weights = (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())
    return next((weight.dtype for weight in weights), torch.float32)


class Meter:
    """Counts images sent forward or backward through any form of the model."""

    passes = 0

    def add(self, passes: int) -> None:
        self.passes += passes


class Classifier:
    """A model that may be random. One that is can offer `sample_logits(images, draws)` to share work between draws."""

    def __init__(self, module: nn.Module, randomized: bool, meter: Meter) -> None:
        self.module, self.randomized, self.meter = module, randomized, meter
        self.dtype, self.takes_gradients = input_type(module), True
        self.sampler = getattr(module, "sample_logits", None) if randomized else None

    def of(self, module: nn.Module, *, randomized: bool = False) -> "Classifier":
        """Another form of the same model."""
        other = Classifier(module, self.randomized or randomized, self.meter)
        other.takes_gradients = self.takes_gradients
        return other

    def passes(self, draws: int) -> int:
        """How many times one image goes through the network."""
        return draws if self.randomized and not self.sampler else 1

    def __call__(self, images: Tensor, randomness: Randomness | None = None, draws: int = 1) -> Tensor:
        images = (images if self.takes_gradients else images.detach()).to(self.dtype)
        with model_draws(randomness) if self.randomized and randomness is not None else nullcontext():
            if self.sampler:
                logits = logits_in(self.sampler(images, draws))
            else:
                # The clone protects the search from a model that normalises its input in place.
                logits = join([logits_in(self.module(images.clone()))[None] for _ in range(self.passes(draws))])
        cost = len(images) * self.passes(draws)
        self.meter.add(cost)
        if logits.requires_grad:
            logits.register_hook(lambda _: self.meter.add(cost))
        return logits


class Batcher:
    """Splits work into batches, which shrink for good when one does not fit in memory."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map(self, work: Callable[[slice], Part], count: int, weight: int = 1) -> list[Part]:
        """`weight` is how many images' worth of memory one row takes."""
        parts: list[Part] = []
        done = 0
        while done < count or not parts:
            size = max(1, self.size // weight)
            try:
                parts.append(work(slice(done, done + size)))
                done += size
            except (RuntimeError, MemoryError) as error:
                tried = min(size, count - done)
                if tried <= 1 or not is_out_of_memory(error):
                    raise
                self.size = tried // 2 * weight
        return parts


def join(parts: list[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def default_batch_size(shape: Sequence[int], device: torch.device) -> int:
    # A CPU is fastest when a batch's activations stay in its cache, and a GPU when it has plenty to do.
    pixels = 2**23 if device.type == "cuda" else 2**18
    return min(2048, max(8, pixels // math.prod(shape[1:])))
