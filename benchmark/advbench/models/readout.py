"""Recover logits from a model that hides them behind a softmax, a rounding step or a one-hot vote."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from advbench.models.layers import trace_layers
from advbench.models.outputs import logits_in
from advbench.models.views import StandIn


class _LogOf(StandIn):
    def run(self, model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        return model(images).clamp_min(1e-37).log()


class _LayerOutput(nn.Module):
    def __init__(self, model: nn.Module, path: str) -> None:
        super().__init__()
        self.model, self.path = model, path

    def forward(self, images: Tensor) -> Tensor:
        seen: list[Tensor] = []

        def note(_layer: nn.Module, _inputs: Any, output: Tensor) -> None:
            seen.append(output.flatten(1).clone())

        with self.model.get_submodule(self.path).register_forward_hook(note):
            self.model(images)
        return logits_in(torch.cat(seen)[: len(images)])


def _are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-2).all())


def log_if_probabilities(outputs: Tensor) -> Tensor:
    return outputs.clamp_min(1e-37).log() if _are_probabilities(outputs) else outputs


def is_saturated(outputs: Tensor) -> bool:
    outputs = outputs[~outputs.isnan().any(1)]
    ordered = outputs.sort(1).values[:, -10:]
    mostly_tied = (ordered[:, 1:] == ordered[:, :-1]).any(1).double().mean() > 0.25
    return len(outputs) > 0 and bool(mostly_tied or _are_probabilities(outputs) or _are_probabilities(outputs.exp()))


def unsaturate(model: nn.Module, images: Tensor) -> nn.Module:
    """The output of the classifying layer, if the model's own outputs are only a monotone function of it."""
    captured: list[Tensor] = []
    try:
        with model.register_forward_hook(lambda _model, _inputs, output: captured.append(output)):
            calls = trace_layers(model, images)
    except Exception:
        # The model itself works, so what failed is the looking.
        return model
    outputs = captured[-1]
    finite = ~outputs.isnan().any(1)
    # Several such layers mean an ensemble, for which no single member can speak.
    heads = [call for call in calls if len(call.output) == len(outputs) and call.output.numel() == outputs.numel()]
    if len(heads) == 1 and heads[0].layer and heads[0].output.device == outputs.device:
        in_order = outputs.gather(1, heads[0].output.flatten(1).argsort(1))[finite]
        if (in_order[:, 1:] >= in_order[:, :-1]).all():
            return _LayerOutput(model, heads[0].path)
    return _LogOf(model) if _are_probabilities(outputs[finite]) else model
