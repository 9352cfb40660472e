"""Gradients for operations that have none, or a useless one. Operations are told apart by what they do."""

from collections.abc import Callable, Hashable
from functools import reduce
from typing import Literal

import torch
from torch import Tensor
from torch._ops import OpOverload

Shape = Literal["flat", "linear", "curved"]
SECANTS = ((0.4, 0.8), (4.0, 0.2))
"""The half-width of each secant, in mean deviations of the input, and its weight."""
LEAST_CORRELATION = 0.2

_shapes: dict[Hashable, Shape] = {}


def with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    return value.detach().to(other.dtype) + (other - other.detach())


def shape_of(
    function: OpOverload, key: Hashable, apply: Callable[[Tensor], Tensor], like: Tensor, is_alone: bool
) -> Shape:
    """How the output follows one input. `apply` runs the function on that input, and `key` tells its uses apart."""
    if (function, key) not in _shapes:
        generator, slopes = torch.Generator().manual_seed(0), []
        for _ in range(2):
            probe = (3 * torch.randn(like.shape, generator=generator)).to(like).requires_grad_()
            try:
                output = apply(probe.clone())
                weights = torch.linspace(1, 2, output.numel()).view(output.shape).to(output)
                slopes.append(torch.autograd.grad(output, probe, weights)[0])
            except RuntimeError:
                slopes.append(torch.zeros_like(probe))
        flat, linear = not any(each.any() for each in slopes), torch.equal(*slopes)
        if flat and not is_alone:
            # Another input may have been zero, which says nothing of the function's next use.
            return "flat"
        _shapes[function, key] = "flat" if flat else "linear" if linear else "curved"
    return _shapes[function, key]


def _rows(values: Tensor) -> tuple[int, ...]:
    """The dimensions within one image, so that no slope depends on the rest of the batch."""
    return tuple(range(values.ndim > 1, values.ndim))


@torch.no_grad()
def secant(apply: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
    """An elementwise function's slope over wide steps, which see across a jump, a ripple or a dead zone."""
    spread = (source - source.mean(_rows(source), keepdim=True)).abs_().mean(_rows(source), keepdim=True)
    spread = torch.where(spread > 0, spread, 1)
    rises = []
    for width, weight in SECANTS:
        ahead, behind = (apply(source + way * width * spread).to(source.dtype) for way in (1, -1))
        rises.append(ahead.sub_(behind).nan_to_num_(0, 0, 0).mul_(weight / (2 * width)))
    return reduce(Tensor.add_, rises).div_(spread)


@torch.no_grad()
def fitted_slope(value: Tensor, source: Tensor) -> Tensor | None:
    """The least-squares slope of a tensor on an earlier one, or None if they have little to do with each other."""
    rows = _rows(value)
    value, source = (each - each.mean(rows, keepdim=True) for each in (value.to(source.dtype), source.expand_as(value)))
    together, own, theirs = (
        (first * second).sum(rows, keepdim=True)
        for first, second in ((value, source), (value, value), (source, source))
    )
    if not (together / (own * theirs).sqrt()).abs().nanmean() > LEAST_CORRELATION:
        return None
    return (together / theirs).nan_to_num(0, 0, 0)
