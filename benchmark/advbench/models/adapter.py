"""A user's model, called as it needs to be, behind the face of a plain classifier."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from advbench.base.errors import InputError, ModelError, require
from advbench.models.batching import join
from advbench.models.outputs import Kind, as_logits, logits_in, outputs_in, rows_of


@dataclass(frozen=True)
class Habits:
    """What a model takes and gives. inspection.py finds these out by running it.

    - `output` is the place of the logits among its outputs, and `kind` and `classes` say how to read them.
    - It takes batches of `least` to `most` images.
    - `needs_grad` is true if its forward pass takes gradients itself.
    - `backward` is "usual", "enclosed" where only `backward()` on a graph of its own works, or "none".
    """

    dtype: torch.dtype
    device: torch.device
    output: int = 0
    kind: Kind = "logits"
    classes: int | None = None
    least: int = 1
    most: int | None = None
    needs_grad: bool = False
    backward: Literal["usual", "enclosed", "none"] = "usual"
    randomized: bool = False
    batch_dependent: bool = False


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, images: Tensor) -> Any:
        return self.function(images)


def as_module(model: Any, device: torch.device) -> nn.Module:
    """The model itself if it is on `device` and can be differentiated, else a copy that is and can."""
    require(callable(model), f"A model must be a torch module or a function of images, not {type(model).__name__}.")
    module = model if isinstance(model, nn.Module) else Function(model)
    tensors = chain(module.parameters(), module.buffers())
    elsewhere = any(each.device != device or each.is_inference() for each in tensors)
    return copy.deepcopy(module).to(device) if elsewhere else module


def input_type(model: nn.Module) -> torch.dtype:
    weights = (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())
    return next((weight.dtype for weight in weights), torch.float32)


@contextmanager
def blaming_the_model(direction: str, images: Tensor) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise ModelError(
            f"The model's {direction} pass failed: {type(error).__name__}: {str(error).strip()} "
            f"(on a batch of {'×'.join(map(str, images.shape))}, with pixels in [0, 1])"
        ) from error


class Adapted(nn.Module):
    """Takes float32 images in a batch of any size, leaves them as they are, and returns images × classes."""

    def __init__(self, model: nn.Module, habits: Habits) -> None:
        super().__init__()
        self.model, self.habits = model, habits

    @property
    def sample_logits(self) -> Callable[[Tensor, int], Tensor]:
        """Like the model's, it is an AttributeError where there is none."""
        sampler: Any = self.model.sample_logits
        return lambda images, draws: logits_in(sampler(self._given(images), draws)).to(images.device)

    @property
    def batch_size(self) -> int | None:
        """The one size of batch that the model itself is given, if it has one."""
        return self.habits.most

    def _given(self, images: Tensor) -> Tensor:
        # The copy protects the search from a model that normalises its input in place.
        images = images.detach() if self.habits.backward == "none" else images
        return images.to(self.habits.device, self.habits.dtype, copy=True)

    def outputs(self, images: Tensor) -> list[Tensor | None]:
        """All that the model returns for one batch that it can take, each as images × values if it can be."""
        count, tracking = len(images), torch.is_grad_enabled() and self.habits.backward != "none"
        if count < self.habits.least:
            images = images[torch.arange(self.habits.least, device=images.device) % count]
        with torch.set_grad_enabled(torch.is_grad_enabled() or self.habits.needs_grad):
            returned = self.model(self._given(images))
        found = (rows_of(output, len(images)) for output in outputs_in(returned))
        kept = (each if each is None or len(each) == count else each[:count] for each in found)
        return [each if each is None else (each if tracking else each.detach()).to(images.device) for each in kept]

    def _logits(self, images: Tensor) -> Tensor:
        habits, outputs = self.habits, self.outputs(images)
        if habits.output >= len(outputs) or (values := outputs[habits.output]) is None:
            raise ModelError(
                f"The model returned no row of logits, and no label, for each of {len(images)} images. "
                "It must return images × classes, alone, in a tuple, or as `logits`."
            )
        if habits.kind == "probability" and bool(((values < 0) | (values > 1)).any()):
            raise InputError("The model's one output looked like a probability, but is not. Return two logits.")
        return as_logits(values, habits.kind, habits.classes)

    def forward(self, images: Tensor) -> Tensor:
        if not len(images):
            return self(images.new_zeros(1, *images.shape[1:]))[:0]
        enclosed = self.habits.backward == "enclosed" and images.requires_grad and torch.is_grad_enabled()
        call = partial(_Enclosed.apply, self._logits) if enclosed else self._logits
        return join([call(part) for part in images.split(self.habits.most)]) if self.habits.most else call(images)


class _Enclosed(torch.autograd.Function):
    """Re-entrant checkpointing refuses `autograd.grad`, and some models overwrite what their backward pass needs."""

    @staticmethod
    def forward(ctx: Any, model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        with torch.enable_grad(), saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            ctx.point = images.detach().requires_grad_()
            ctx.logits = model(ctx.point)
        return ctx.logits.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None]:
        from unittest import mock

        ctx.point.grad = None
        # The checkpoint would take the caller's `autograd.grad` for this pass, which does reach every input.
        with mock.patch("torch.autograd._is_checkpoint_valid", lambda: True):
            ctx.logits.backward(gradient, retain_graph=True)
        return None, ctx.point.grad
