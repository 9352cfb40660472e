"""Watch a model's layers while it runs once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Call(NamedTuple):
    path: str
    layer: nn.Module
    input: Tensor
    output: Tensor


def trace_layers(model: nn.Module, images: Tensor) -> list[Call]:
    """Every call of a convolution, linear map or batch normalisation, in order."""
    calls: list[Call] = []
    kinds = nn.Conv2d | nn.Linear | nn.BatchNorm2d
    paths: dict[nn.Module, str] = {layer: path for path, layer in model.named_modules() if isinstance(layer, kinds)}

    def note(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        if inputs:
            calls.append(Call(paths[layer], layer, inputs[0], output))

    hooks = [layer.register_forward_hook(note) for layer in paths]
    try:
        with torch.no_grad():
            model(images.clone())
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def multiply_adds(calls: list[Call]) -> int:
    """The arithmetic in those calls."""
    weighted = [call for call in calls if isinstance(call.layer, nn.Conv2d | nn.Linear)]
    return sum(call.output.numel() * call.layer.state_dict().get("weight", call.input)[0].numel() for call in weighted)
