"""Pieces that several networks share."""

import torch
from torch import nn

from advbench import InputError


def is_large(shape: tuple[int, ...]) -> bool:
    """Whether a network should begin as on ImageNet, by shrinking the image fourfold."""
    return min(shape[1:]) > 64


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False), nn.BatchNorm2d(outputs)]


def activation(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


def dropout(rate: float) -> list[nn.Module]:
    return [nn.Dropout(rate)] if rate else []


def pooled() -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def feature_count(body: nn.Module, shape: tuple[int, ...]) -> int:
    try:
        with torch.no_grad():
            count = body.eval()(torch.zeros(1, *shape)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"This architecture cannot take images of {'×'.join(map(str, shape))} ({error}). Choose another --arch."
        ) from error
    body.train()
    return count
