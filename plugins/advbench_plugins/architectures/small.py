"""Networks that train in minutes on a CPU."""

import math

from torch import Tensor, nn

from advbench import Network
from advbench_plugins.architectures.parts import convolution, feature_count


def _flattened(layers: list[nn.Module], shape: tuple[int, ...]) -> tuple[nn.Sequential, int]:
    """The layers followed by a flattening, and how many features come out."""
    body = nn.Sequential(*layers, nn.Flatten())
    return body, feature_count(body, shape)


def mlp(shape: tuple[int, ...], classes: int) -> Network:
    body = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 1000), nn.ReLU(), nn.Linear(1000, 1000), nn.ReLU())
    return Network(body, shape, 1000, classes)


def lenet5(shape: tuple[int, ...], classes: int) -> Network:
    first = [nn.Conv2d(shape[0], 6, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()]
    body, width = _flattened([*first, nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU()], shape)
    body.extend([nn.Linear(width, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()])
    return Network(body, shape, 84, classes)


def small_cnn(shape: tuple[int, ...], classes: int) -> Network:
    plan = [(shape[0], 32, 4, 2), (32, 64, 3, 2), (64, 64, 3, 1), (64, 128, 3, 2)]
    body, width = _flattened([layer for sizes in plan for layer in (*convolution(*sizes), nn.ReLU())], shape)
    body.extend([nn.Linear(width, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU()])
    return Network(body, shape, 128, classes)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(*convolution(width, width), nn.SiLU(), *convolution(width, width))

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.silu(features + self.branch(features))


def small_resnet(shape: tuple[int, ...], classes: int) -> Network:
    layers = [*convolution(shape[0], 32, 4, 2), nn.SiLU()]
    for inputs, outputs in ((32, 96), (96, 208)):
        layers += [*convolution(inputs, outputs, stride=2), nn.SiLU(), _Residual(outputs)]
    body, width = _flattened([*layers, nn.AvgPool2d(2, ceil_mode=True)], shape)
    return Network(body, shape, width, classes)
