"""Views that need no knowledge of the defense. Each mends one way in which a gradient gets lost."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from advbench import StandIn, Threat

LEAK = 0.1
STEPS = {"round", "floor", "ceil", "trunc", "fix", "sign"}
RECTIFIERS = {"relu", "relu_"}


def _with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    return value.detach() + (other - other.detach()).to(value.dtype)


class Bypass(StandIn):
    """Treats all that comes before the first weighted layer, and after the classifying one, as the identity.

    That undoes any preprocessing of the image, differentiable or not, and even a model that runs under no_grad.
    """

    def __init__(self, model: nn.Module, classes: int) -> None:
        super().__init__(model)
        self.classes = classes

    def run(self, model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        tracking, original, heads = torch.is_grad_enabled(), images.clone(), []
        entrance: list[nn.Module] = []

        def enter(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
            if entrance or not inputs:
                return None
            entrance.append(layer)
            torch.set_grad_enabled(tracking)
            seen = inputs[0]
            if seen.numel() == original.numel():
                return _with_gradient_of(seen, original.reshape(seen.shape))
            if seen.ndim == 4 and seen.shape[:2] == original.shape[:2]:
                return _with_gradient_of(seen, functional.interpolate(original, seen.shape[2:], mode="bilinear"))
            return None

        def leave(_layer: nn.Module, _inputs: Any, output: Tensor) -> None:
            if output.shape == (len(original), self.classes):
                heads.append(output.clone())

        with ExitStack() as hooks, torch.set_grad_enabled(tracking):
            for layer in self.model.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    hooks.enter_context(layer.register_forward_pre_hook(enter))
                    hooks.enter_context(layer.register_forward_hook(leave))
            output = model(images.detach())
        return heads[0] if len(heads) == 1 and output.ndim == 2 else output


class _Softening(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not (args and isinstance(args[0], Tensor) and args[0].requires_grad):
            return func(*args, **kwargs)
        if name in STEPS:
            return _with_gradient_of(func(args[0].detach(), *args[1:], **kwargs), args[0])
        if name in RECTIFIERS:
            return _with_gradient_of(args[0].detach().relu(), functional.leaky_relu(args[0], LEAK))
        return func(*args, **kwargs)


class Softened(StandIn):
    """The same outputs, but gradients pass straight through rounding steps and leak through dead ReLUs."""

    def run(self, model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        with _Softening():
            return model(images)


class Smoothed(StandIn):
    """The model under noise as large as the threat. The mean gradient then ignores small ripples."""

    def __init__(self, model: nn.Module, threat: Threat) -> None:
        super().__init__(model)
        self.threat = threat

    def run(self, model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        return model((images + self.threat.noise(images.detach())).clamp(0, 1))
