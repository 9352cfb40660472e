"""Find the convolutions and linear maps that a model runs, however it is written.

Calls are watched rather than modules, so functional code, exported graphs and weights computed on the fly all count.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from advbench_plugins.analyses.convolution import Convolution, Pair, pair

CONVOLUTION_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


@dataclass(frozen=True)
class Layer:
    """`weight` includes the normalisation that follows, if `normalised`. A linear map is a 1×1 kernel on one pixel."""

    name: str
    weight: Tensor
    size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    groups: int = 1
    normalised: bool = False

    @property
    def is_pointwise(self) -> bool:
        return self.weight.shape[2:] == (1, 1)

    def singular_values(self) -> Tensor:
        """By output frequency. A size is rounded up to a multiple of the stride, which wrapping around needs.

        A 1×1 kernel treats all frequencies alike, so it gets only one.
        """
        rounded = [-(-side // step) * step for side, step in zip(self.size, self.stride, strict=True)]
        operator = Convolution.from_kernel(self.weight, self.stride, dilation=self.dilation, groups=self.groups)
        return operator.svd(self.stride if self.is_pointwise else pair(rounded), vectors=False).values


class _Watcher(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        self.layers: list[Layer] = []
        self.names = {id(weight): name.removesuffix(".weight") for name, weight in model.named_parameters()}
        self.entered: tuple[str, Pair] | None = None
        self.last_output: Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, kind = func(*args, **(kwargs or {})), getattr(func, "__name__", "").partition(".")[0]
        if kind in ("conv2d", "linear"):
            self._add(kind, dict(zip(CONVOLUTION_ARGUMENTS, args, strict=False)) | (kwargs or {}))
            self.last_output = output if kind == "conv2d" or output.ndim == 2 else None
        elif self.last_output is not None and args and args[0] is self.last_output:
            if kind == "batch_norm":
                self._normalise(self.last_output, lambda inputs: func(inputs, *args[1:], **(kwargs or {})))
            elif output is self.last_output:
                # It was changed in place, as by ReLU(inplace=True), so what follows is no longer part of the layer.
                self.last_output = None
        return output

    def _add(self, kind: str, call: dict[str, Any]) -> None:
        weight, (name, size) = call["weight"], self.entered or ("", pair(call["input"].shape[-2:]))
        name, self.entered = name or self.names.get(id(weight), f"{kind} {len(self.layers) + 1}"), None
        if repeats := sum(layer.name.partition(" (call ")[0] == name for layer in self.layers):
            name = f"{name} (call {repeats + 1})"
        if kind == "linear":
            self.layers.append(Layer(name, weight.reshape(-1, weight.shape[-1], 1, 1).double(), (1, 1)))
        else:
            steps = pair(call.get("stride", 1)), pair(call.get("dilation", 1))
            self.layers.append(Layer(name, weight.double(), size, *steps, call.get("groups", 1)))

    def _normalise(self, inputs: Tensor, normalise: Callable[[Tensor], Tensor]) -> None:
        # Reading the gains off two constant inputs serves every form of the call. They are all zero if the layer uses
        # the batch's own statistics, and then it is not a linear map.
        high, low = (normalise(torch.full_like(inputs, level)).double() for level in (256, 0))
        gains, layer = ((high - low)[0] / 256).reshape(inputs.shape[1], -1)[:, 0], self.layers[-1]
        if torch.allclose(normalise(inputs).double(), low + (high - low) / 256 * inputs, rtol=0.05, atol=0.05):
            self.layers[-1] = replace(layer, weight=layer.weight * gains.view(-1, 1, 1, 1), normalised=True)


def find_layers(model: nn.Module, images: Tensor) -> list[Layer]:
    """The layers in the order in which they run. The model must be in eval mode."""
    watcher = _Watcher(model)
    paths = {module: path for path, module in model.named_modules() if isinstance(module, nn.Conv2d)}

    def enter(module: Any, inputs: tuple[Tensor, ...]) -> None:
        # A module may pad its input before the call, and the size wanted is the one before that.
        watcher.entered = (paths[module], pair(inputs[0].shape[-2:])) if inputs else None

    hooks = [module.register_forward_pre_hook(enter) for module in paths]
    weights = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    try:
        with torch.no_grad(), watcher:
            model(images.to(next(weights, images.dtype), copy=True))
    finally:
        for hook in hooks:
            hook.remove()
    return watcher.layers
