"""Residual networks."""

from torch import Tensor, nn

from advbench import InputError, Network
from advbench_plugins.architectures.parts import activation, convolution, dropout, is_large, pooled


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *convolution(inputs, outputs, stride=stride), nn.ReLU(inplace=True), *convolution(outputs, outputs)
        )
        self.project = nn.Sequential(*convolution(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return (self.branch(features) + self.project(features)).relu_()


class PreActBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, drop_rate: float = 0) -> None:
        super().__init__()
        self.activate = nn.Sequential(*activation(inputs))
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            *activation(outputs),
            *dropout(drop_rate),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )
        self.project = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if stride > 1 or inputs != outputs else None

    def forward(self, features: Tensor) -> Tensor:
        activated = self.activate(features)
        return self.branch(activated) + (self.project(activated) if self.project else features)


def resnet18(shape: tuple[int, ...], classes: int, base_width: str | None = None) -> Network:
    inputs = int(base_width or 64)
    if is_large(shape):
        body = nn.Sequential(*convolution(shape[0], inputs, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    else:
        body = nn.Sequential(*convolution(shape[0], inputs), nn.ReLU(inplace=True))
    for stride in (1, 2, 2, 2):
        width = inputs * stride
        body.extend([BasicBlock(inputs, width, stride), BasicBlock(width, width, 1)])
        inputs = width
    return Network(body.extend(pooled()), shape, inputs, classes)


def _preactivated(
    shape: tuple[int, ...], classes: int, stem: int, widths: list[int], blocks: int, drop_rate: float = 0
) -> Network:
    body, inputs = nn.Sequential(nn.Conv2d(shape[0], stem, 3, 1, 1, bias=False)), stem
    for stage, width in enumerate(widths):
        body.append(PreActBlock(inputs, width, 2 if stage else 1, drop_rate))
        body.extend(PreActBlock(width, width, 1, drop_rate) for _ in range(blocks - 1))
        inputs = width
    return Network(body.extend([*activation(inputs), *pooled()]), shape, inputs, classes)


def preact_resnet18(shape: tuple[int, ...], classes: int) -> Network:
    return _preactivated(shape, classes, 64, [64, 128, 256, 512], 2)


def wide_resnet(
    shape: tuple[int, ...], classes: int, depth: str = "34", factor: str = "10", drop_rate: str | None = None
) -> Network:
    blocks, spare = divmod(int(depth) - 4, 6)
    if spare or blocks < 1:
        raise InputError(f"A WideResNet cannot have depth {depth}. Give 6n + 4, such as 16, 28 or 34.")
    widths = [width * int(factor) for width in (16, 32, 64)]
    network = _preactivated(shape, classes, 16, widths, blocks, float(drop_rate or 0))
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return network
