"""VGG with BatchNorm. Average pooling takes the place of the dense layers, as is usual on CIFAR."""

from torch import nn

from advbench import Network
from advbench_plugins.architectures.parts import convolution, pooled

CONVOLUTIONS_PER_STAGE = {"11": (1, 1, 2, 2, 2), "13": (2, 2, 2, 2, 2), "16": (2, 2, 3, 3, 3), "19": (2, 2, 4, 4, 4)}


def vgg(shape: tuple[int, ...], classes: int, depth: str = "11", base_width: str | None = None) -> Network:
    body, inputs = nn.Sequential(), shape[0]
    for count, factor in zip(CONVOLUTIONS_PER_STAGE[depth], (1, 2, 4, 8, 8), strict=True):
        width = factor * int(base_width or 64)
        for _ in range(count):
            body.extend([*convolution(inputs, width), nn.ReLU(inplace=True)])
            inputs = width
        # Rounding up lets images of under 32 pixels through all five stages.
        body.append(nn.MaxPool2d(2, ceil_mode=True))
    return Network(body.extend(pooled()), shape, inputs, classes)
