"""DenseNet-BC with a growth rate of 12 (Huang et al., 2017)."""

import torch
from torch import Tensor, nn

from advbench import InputError, Network
from advbench_plugins.architectures.parts import activation, dropout, pooled

GROWTH = 12


def _unit(inputs: int, outputs: int, size: int, drop_rate: float) -> list[nn.Module]:
    return [*activation(inputs), nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False), *dropout(drop_rate)]


class DenseLayer(nn.Module):
    def __init__(self, inputs: int, drop_rate: float) -> None:
        super().__init__()
        self.branch = nn.Sequential(*_unit(inputs, 4 * GROWTH, 1, drop_rate), *_unit(4 * GROWTH, GROWTH, 3, drop_rate))

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, self.branch(features)], 1)


def densenet_bc(shape: tuple[int, ...], classes: int, depth: str = "100", drop_rate: str | None = None) -> Network:
    layers, spare = divmod(int(depth) - 4, 6)
    if spare or layers < 1:
        raise InputError(f"A DenseNet-BC cannot have depth {depth}. Give 6n + 4, such as 40 or 100.")
    rate, width = float(drop_rate or 0), 2 * GROWTH
    body = nn.Sequential(nn.Conv2d(shape[0], width, 3, padding=1, bias=False))
    for stage in range(3):
        if stage:
            body.extend([*_unit(width, width // 2, 1, rate), nn.AvgPool2d(2, ceil_mode=True)])
            width //= 2
        body.extend(DenseLayer(width + index * GROWTH, rate) for index in range(layers))
        width += layers * GROWTH
    return Network(body.extend([*activation(width), *pooled()]), shape, width, classes)
