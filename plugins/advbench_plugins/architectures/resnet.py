"""Residual networks for small images."""

from torch import Tensor, nn

from advbench import Network


class PreActBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True))
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )
        self.project = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if stride > 1 or inputs != outputs else None

    def forward(self, features: Tensor) -> Tensor:
        activated = self.activate(features)
        return self.branch(activated) + (self.project(activated) if self.project else features)


def preact_resnet18(shape: tuple[int, ...], classes: int) -> Network:
    body, inputs = nn.Sequential(nn.Conv2d(shape[0], 64, 3, 1, 1, bias=False)), 64
    for stage, width in enumerate((64, 128, 256, 512)):
        body.extend([PreActBlock(inputs, width, 2 if stage else 1), PreActBlock(width, width, 1)])
        inputs = width
    body.extend([nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    return Network(body, shape, inputs, classes)
