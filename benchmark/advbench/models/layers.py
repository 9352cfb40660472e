"""Watch a model's layers while it runs once.

Calls are watched rather than modules, so functional code, exported graphs and weights computed on the fly all count.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from advbench.models.adapter import input_type

_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_MODULES = {"conv2d": nn.Conv2d, "linear": nn.Linear, "batch_norm": nn.BatchNorm2d}


class Call(NamedTuple):
    """A convolution, a linear map or a batch normalisation, as `kind` says.

    `layer` is the module that made it, if one did, and `shape` that of its input before the module padded it. `again`
    repeats it on another input. `follows` is true if its input is the previous call's output, unchanged.
    """

    kind: str
    path: str
    layer: nn.Module | None
    shape: torch.Size
    arguments: dict[str, Any]
    output: Tensor
    again: Callable[[Tensor], Tensor]
    follows: bool


class _Watcher(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        self.calls: list[Call] = []
        self.names = {id(weight): name.removesuffix(".weight") for name, weight in model.named_parameters()}
        self.entered: dict[str, tuple[str, nn.Module, torch.Size]] = {}
        self.unchanged: Tensor | None = None

    def enter(self, kind: str, path: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs:
            self.entered[kind] = path, layer, inputs[0].shape

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, kind = func(*args, **(kwargs := kwargs or {})), getattr(func, "__name__", "").partition(".")[0]
        if kind in _MODULES and args:
            arguments = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
            path, layer, shape = self.entered.pop(
                kind, (self.names.get(id(arguments.get("weight")), ""), None, args[0].shape)
            )
            follows, self.unchanged = args[0] is self.unchanged, output
            self.calls.append(
                Call(kind, path, layer, shape, arguments, output, lambda x: func(x, *args[1:], **kwargs), follows)
            )
        elif output is self.unchanged:
            # It was changed in place, as by ReLU(inplace=True).
            self.unchanged = None
        return output


def trace_layers(model: nn.Module, images: Tensor) -> list[Call]:
    """The calls in the order in which they run. The model must be in eval mode."""
    watcher = _Watcher(model)
    with ExitStack() as hooks, torch.no_grad(), watcher:
        for (path, layer), (kind, base) in product(model.named_modules(), _MODULES.items()):
            if isinstance(layer, base):
                hooks.enter_context(layer.register_forward_pre_hook(partial(watcher.enter, kind, path)))
        model(images.to(input_type(model), copy=True))
    return watcher.calls


def multiply_adds(calls: list[Call]) -> int:
    """The arithmetic in those calls."""
    return sum(call.output.numel() * call.arguments["weight"][0].numel() for call in calls if call.kind != "batch_norm")
