"""Exact singular values and vectors of convolutions with wrap-around padding (Tsuzuku and Sato, Propositions 1–5).

Such a map sends the wave exp(2πi(l·u/H + m·v/W)) to the same wave, and only mixes its channels. A stride then keeps
every s-th pixel, so that s² waves land on one. The whole SVD is therefore one small SVD for each output frequency.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, nn

from advbench import InputError, require

Pair = tuple[int, int]
ENTRIES_PER_BLOCK = 2**22


def _waves(frequencies: Tensor, positions: Tensor) -> Tensor:
    """exp(2πi·f·p) for each frequency and position. The exponent is a product, not the sum that the paper prints."""
    return torch.exp(2j * math.pi * (frequencies @ positions.double().T))


def _grid(size: Pair) -> Tensor:
    return torch.cartesian_prod(torch.arange(size[0]), torch.arange(size[1]))


def _dense(blocks: Tensor) -> Tensor:
    """Groups as one block-diagonal matrix."""
    count, groups, outputs, inputs = blocks.shape
    spread = torch.einsum("fgoi,gh->fgohi", blocks, torch.eye(groups, dtype=blocks.dtype))
    return spread.reshape(count, 1, groups * outputs, groups * inputs)


@dataclass(frozen=True)
class Convolution:
    """A linear map of images that commutes with shifts by its stride. Biases change no spectrum, and are left out.

    `response` takes F×2 frequencies, in cycles per input pixel, and gives F × groups × outputs × inputs complex gains.
    `a.then(b)` is a stack, and `a + b` a skip connection.
    """

    response: Callable[[Tensor], Tensor]
    stride: Pair = (1, 1)

    @classmethod
    def from_kernel(
        cls, weight: Tensor, stride: Pair = (1, 1), padding: Pair = (0, 0), dilation: Pair = (1, 1), groups: int = 1
    ) -> "Convolution":
        """Output pixel p is Σₖ weight[k]·x[stride·p + dilation·k − padding], with positions taken around the edges."""
        outputs, inputs, height, width = weight.shape
        taps = weight.detach().cpu().to(torch.complex128).reshape(outputs * inputs, -1).T
        offsets = _grid((height, width)) * torch.tensor(dilation) - torch.tensor(padding)
        return cls(lambda at: (_waves(at, offsets) @ taps).view(len(at), groups, outputs // groups, inputs), stride)

    @classmethod
    def scaling(cls, factors: Tensor) -> "Convolution":
        """One factor for each channel: normalisation at test time."""
        return cls.from_kernel(factors.reshape(-1, 1, 1, 1), groups=factors.numel())

    @classmethod
    def identity(cls, channels: int) -> "Convolution":
        return cls.scaling(torch.ones(channels))

    @classmethod
    def of(cls, layer: nn.Module) -> "Convolution":
        """From a Conv2d, a BatchNorm2d as it acts at test time, or a Sequential of those."""
        if isinstance(layer, nn.Sequential) and len(layer):
            return reduce(cls.then, map(cls.of, layer))
        if isinstance(layer, nn.BatchNorm2d) and layer.running_var is not None:
            gain = layer.weight.detach().double() if layer.affine else 1
            return cls.scaling(gain / (layer.running_var.double() + layer.eps).sqrt())
        if not isinstance(layer, nn.Conv2d):
            raise InputError(
                f"This {type(layer).__name__} has no spectrum. "
                "Give a Conv2d, a BatchNorm2d with running statistics, or a Sequential of those."
            )
        reach = [gap * (taps - 1) for gap, taps in zip(layer.dilation, layer.kernel_size, strict=True)]
        named = {"same": [each // 2 for each in reach], "valid": [0, 0]}
        padding = named[layer.padding] if isinstance(layer.padding, str) else layer.padding
        return cls.from_kernel(layer.weight, pair(layer.stride), pair(padding), pair(layer.dilation), layer.groups)

    @property
    def channels(self) -> Pair:
        """Inputs and outputs."""
        _, groups, outputs, inputs = self.response(torch.zeros(1, 2, dtype=torch.float64)).shape
        return groups * inputs, groups * outputs

    def then(self, after: "Convolution") -> "Convolution":
        require(self.channels[1] == after.channels[0], f"{self.channels[1]} channels cannot feed {after.channels[0]}.")

        def response(at: Tensor) -> Tensor:
            return _dense(after.response(at * torch.tensor(self.stride))) @ _dense(self.response(at))

        return Convolution(response, (self.stride[0] * after.stride[0], self.stride[1] * after.stride[1]))

    def __add__(self, other: "Convolution") -> "Convolution":
        require(
            (self.channels, self.stride) == (other.channels, other.stride),
            "The two paths of a skip connection must have the same channels and stride.",
        )
        return Convolution(lambda at: _dense(self.response(at)) + _dense(other.response(at)), self.stride)

    def svd(self, size: Pair, *, vectors: bool = True) -> "Spectrum":
        """The decomposition on inputs of this height and width, in float64."""
        require(
            all(side >= 1 and side % step == 0 for side, step in zip(size, self.stride, strict=True)),
            f"With wrap-around padding, the stride {self.stride} must divide the size {tuple(size)}.",
        )
        reduced = size[0] // self.stride[0], size[1] // self.stride[1]
        frequencies, shape = _grid(reduced), torch.tensor(reduced)
        # Real weights treat f and −f alike, up to conjugation, so one of each pair is decomposed.
        own, opposite = ((each % shape) @ torch.tensor([reduced[1], 1]) for each in (frequencies, -frequencies))
        kept, source = torch.minimum(own, opposite).unique(return_inverse=True)
        aliases = (frequencies[kept, None] + _grid(self.stride) * shape) / torch.tensor(size, dtype=torch.float64)
        step = max(1, ENTRIES_PER_BLOCK // self.response(aliases[0]).numel())
        matrices = (self._folded(block) for block in aliases.split(step))
        if vectors:
            parts = [torch.linalg.svd(matrix, full_matrices=False) for matrix in matrices]
            left, values, right = (torch.cat(factor) for factor in zip(*parts, strict=True))
        else:
            left, values, right = None, torch.cat([torch.linalg.svdvals(matrix) for matrix in matrices]), None
        values, order = values.flatten(1).sort(descending=True)
        factors = None if left is None or right is None else _Factors(left, right.mH, order, aliases)
        return Spectrum(values[source].view(*reduced, -1), size, source.view(reduced), own.gt(opposite), factors)

    def _folded(self, aliases: Tensor) -> Tensor:
        """For each output frequency, the matrix from all the input waves that land on it."""
        gains = self.response(aliases.flatten(0, 1)).unflatten(0, aliases.shape[:2])
        return gains.permute(0, 2, 3, 4, 1).flatten(3) / math.sqrt(aliases.shape[1])


def pair(value: int | tuple[int, ...] | list[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


@dataclass(frozen=True)
class _Factors:
    left: Tensor
    right: Tensor
    order: Tensor
    aliases: Tensor


@dataclass(frozen=True)
class Spectrum:
    """`values[l, m]` holds the singular values at output frequency (l, m), largest first."""

    values: Tensor
    size: Pair
    _source: Tensor
    _conjugated: Tensor
    _factors: _Factors | None

    def vectors(self, row: int, column: int, rank: int = 0) -> tuple[Tensor, Tensor]:
        """The left and right vectors of `values[row, column, rank]`, as complex C×H×W images of unit norm."""
        if self._factors is None:
            raise InputError("This spectrum was computed with vectors=False.")
        factors, source, reduced = self._factors, self._source[row, column], pair(self._source.shape)
        group, place = divmod(int(factors.order[source, rank]), factors.left.shape[-1])
        aliases, stride = factors.aliases[source], torch.tensor(self.size) // torch.tensor(reduced)

        def image(factor: Tensor, frequencies: Tensor, size: Pair) -> Tensor:
            weights = torch.zeros_like(factor[source, :, :, place])
            weights[group] = factor[source, group, :, place]
            pixels = weights.reshape(-1, len(frequencies)) @ _waves(frequencies, _grid(size))
            pixels = pixels.view(-1, *size) / math.sqrt(math.prod(size))
            return pixels.conj().resolve_conj() if self._conjugated.view(reduced)[row, column] else pixels

        return image(factors.left, aliases[:1] * stride, reduced), image(factors.right, aliases, self.size)
