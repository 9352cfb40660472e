"""A faster input gradient for a network's first convolution on a CPU.

That gradient has one or three channels, so the usual kernel leaves most of each vector register idle, and can take
longer than the rest of a small network's backward pass. Here a block of pixels is computed as the channels of an
ordinary forward convolution, and then laid out as an image again.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def _block_side(layer: nn.Conv2d) -> int:
    return 4 if layer.in_channels == 1 else 2


def suits(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or isinstance(layer.padding, str) or layer.padding_mode != "zeros":
        return False
    square = all(first == second for first, second in (layer.kernel_size, layer.stride, layer.padding))
    plain = layer.groups == 1 and layer.dilation == (1, 1) and not (layer._forward_hooks or layer._forward_pre_hooks)
    return square and plain and layer.in_channels <= 3 and _block_side(layer) % layer.stride[0] == 0


class BlockedStem(nn.Module):
    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.layer, self.block = layer, _block_side(layer)
        size, stride, padding = layer.kernel_size[0], layer.stride[0], int(layer.padding[0])
        # The output positions that one block of pixels reaches, counted from the block's own, and the taps between.
        first, last = -((size - 1 - padding) // stride), (self.block - 1 + padding) // stride
        self.lead, self.reach = -first, last - first + 1
        taps = torch.arange(self.block)[:, None] + padding - stride * torch.arange(first, last + 1)
        taps = torch.where((taps >= 0) & (taps < size), taps, size)
        weight = functional.pad(layer.weight.detach(), (0, 1, 0, 1))[:, :, taps[:, None, :, None], taps[:, None]]
        weight = weight.permute(1, 2, 3, 0, 4, 5).flatten(0, 2).contiguous(memory_format=torch.channels_last)
        self.weights = {dtype: weight.to(dtype) for dtype in (torch.float32, torch.bfloat16)}

    def forward(self, images: Tensor) -> Tensor:
        return _Blocked.apply(images, self) if images.requires_grad else self.layer(images)

    def input_gradient(self, gradient: Tensor, shape: torch.Size, channels_last: bool) -> Tensor:
        (height, width), block = shape[2:], self.block
        stride, rows, columns = block // self.layer.stride[0], -(-height // block), -(-width // block)
        below, right = (
            (blocks - 1) * stride + self.reach - self.lead - have
            for blocks, have in zip((rows, columns), gradient.shape[2:], strict=True)
        )
        padding = self.lead
        if max(below, right) > padding or padding < 0:
            gradient, padding = functional.pad(gradient, (self.lead, right, self.lead, below)), 0
        blocks = functional.conv2d(gradient, self.weights[gradient.dtype], None, stride, padding)
        places = _places(blocks.shape[1:], block, height, width, channels_last)
        pixels = blocks.permute(0, 2, 3, 1).flatten(1).float().index_select(1, places)
        return (
            pixels.view(len(pixels), height, width, shape[1]).permute(0, 3, 1, 2)
            if channels_last
            else pixels.view(shape)
        )


@cache
def _places(blocks: torch.Size, block: int, height: int, width: int, channels_last: bool) -> Tensor:
    """Where each pixel lies among the channels-last blocks. Looking it up is faster than a strided copy."""
    channels, rows, columns = blocks
    numbered = torch.arange(blocks.numel()).view(rows, columns, channels).permute(2, 0, 1)
    places = functional.pixel_shuffle(numbered, block)[:, :height, :width]
    return (places.permute(1, 2, 0) if channels_last else places).flatten()


class _Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, stem: BlockedStem) -> Tensor:
        ctx.stem, ctx.layout = stem, (images.shape, not images.is_contiguous())
        return nn.Conv2d.forward(stem.layer, images)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.stem.input_gradient(gradient, *ctx.layout), None
