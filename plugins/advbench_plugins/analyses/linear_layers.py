"""The convolutions and linear maps that a model runs, each with the normalisation that follows it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from advbench import trace_layers
from advbench_plugins.analyses.convolution import Convolution, Pair, pair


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


def _normalised(layer: Layer, inputs: Tensor, normalise: Callable[[Tensor], Tensor]) -> Layer:
    # Reading the gains off two constant inputs serves every form of the call. They are all zero if the layer uses
    # the batch's own statistics, and then it is not a linear map.
    high, low = (normalise(torch.full_like(inputs, level)).double() for level in (256, 0))
    if not torch.allclose(normalise(inputs).double(), low + (high - low) / 256 * inputs, rtol=0.05, atol=0.05):
        return layer
    gains = ((high - low)[0] / 256).reshape(inputs.shape[1], -1)[:, 0]
    return replace(layer, weight=layer.weight * gains.view(-1, 1, 1, 1), normalised=True)


@torch.no_grad()
def find_layers(model: nn.Module, images: Tensor) -> list[Layer]:
    """The layers in the order in which they run. The model must be in eval mode."""
    layers: list[Layer] = []
    uses: Counter[str] = Counter()
    open_to_normalisation = False
    for call in trace_layers(model, images):
        if call.kind == "batch_norm":
            if call.follows and open_to_normalisation:
                layers[-1] = _normalised(layers[-1], call.arguments["input"], call.again)
            open_to_normalisation = False
            continue
        name, arguments = call.path or f"{call.kind} {len(layers) + 1}", call.arguments
        uses[name] += 1
        name, weight = name + f" (call {uses[name]})" * (uses[name] > 1), arguments["weight"].double()
        if call.kind == "linear":
            layers.append(Layer(name, weight.reshape(-1, weight.shape[-1], 1, 1), (1, 1)))
        else:
            steps = pair(arguments.get("stride", 1)), pair(arguments.get("dilation", 1))
            layers.append(Layer(name, weight, pair(call.shape[-2:]), *steps, arguments.get("groups", 1)))
        open_to_normalisation = call.kind == "conv2d" or call.output.ndim == 2
    return layers
