"""Float twins of PyTorch's quantised operators, which have no gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import functional


def float_twin(function: OpOverload, arguments: Sequence[Any]) -> Tensor | None:
    """What the operator does before it rounds. Its quantised arguments are given as floats."""
    namespace, _, name = function.name().partition(".")[0].partition("::")
    stem, first = name.replace("_dynamic", "").removesuffix("_fp16").removesuffix("_relu"), arguments[0]
    packed: Any = next((each for each in arguments if isinstance(each, torch.ScriptObject)), None)
    if "max_pool" in stem and "quantized" in function.name():
        return getattr(torch, stem.removeprefix("quantized_"))(*arguments)
    if namespace == "aten":
        return first if stem.startswith(("quantize_per", "dequantize")) else None
    if packed is not None and stem in ("linear", "conv2d"):
        weight, bias = torch.ops.quantized.linear_unpack(packed) if stem == "linear" else packed.unpack()
        weights = weight.dequantize(), bias if bias is None else bias.detach()
        if stem == "linear":
            result = functional.linear(first, *weights)
        else:
            geometry = packed.stride(), packed.padding(), packed.dilation(), packed.groups()
            result = functional.conv2d(first, *weights, *geometry)
    elif stem in ("add", "mul", "matmul", "cat", "add_scalar", "mul_scalar"):
        result = getattr(torch, stem.removesuffix("_scalar"))(*arguments[:2])
    elif stem.startswith("batch_norm"):
        _, weight, bias, mean, variance, eps, *_ = arguments
        result = functional.batch_norm(first, mean, variance, weight, bias, eps=eps)
    elif stem == "layer_norm":
        result = functional.layer_norm(*arguments[:5])
    elif stem in ("relu6", "hardswish", "sigmoid", "elu", "leaky_relu"):
        result = getattr(functional, stem)(first)
    else:
        # Any other that keeps the shape, such as a normalisation, passes the gradient straight through.
        return first if isinstance(first, Tensor) else None
    return result.relu() if "_relu" in name and stem != "leaky_relu" else result
