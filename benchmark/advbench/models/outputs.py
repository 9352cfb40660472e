"""Read whatever a model returns as one row of logits for each image."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from advbench.base.errors import require

Kind = Literal["logits", "probability", "labels"]


def outputs_in(returned: Any) -> list[Any]:
    """The tensors and arrays in it. What is named `logits` stands alone."""
    if hasattr(returned, "logits"):
        return [returned.logits]
    if isinstance(returned, Mapping):
        returned = [returned["logits"]] if "logits" in returned else list(returned.values())
    if isinstance(returned, tuple | list) and not all(np.isscalar(each) for each in returned):
        return [output for each in returned for output in outputs_in(each)]
    return [returned] if isinstance(returned, Tensor | np.ndarray | np.number | list | tuple | int | float) else []


def rows_of(output: Any, count: int) -> Tensor | None:
    """An output as images × values, or None if it has no row for each of `count` images."""
    values = output if isinstance(output, Tensor) else torch.as_tensor(np.array(output))
    values = values.dequantize() if values.is_quantized else values
    has_rows = values.shape[:1] == (count,) or (count == 1 and values.ndim < 2)
    return values.reshape(count, -1) if has_rows and sum(side > 1 for side in values.shape[1:]) < 2 else None


def logits_in(returned: Any) -> Tensor:
    """The first output of a model that is known to return logits."""
    outputs = outputs_in(returned)
    require(bool(outputs) and isinstance(outputs[0], Tensor), "The model must return a tensor of logits.")
    return outputs[0] if outputs[0].dtype == torch.float64 else outputs[0].float()


def kind_of(values: Tensor) -> Kind:
    """One value for each image is a label if it is whole, a probability if it keeps to [0, 1], and else a logit."""
    if values.shape[1] > 1:
        return "logits"
    if not values.is_floating_point() or bool((values % 1 == 0).all() and values.min() >= -1 and values.max() > 1):
        return "labels"
    return "probability" if bool(((values >= 0) & (values <= 1)).all()) else "logits"


def as_logits(values: Tensor, kind: Kind, classes: int | None) -> Tensor:
    """`classes` is set for a model that gives only labels, and for its views. The last stands for all others."""
    if kind == "labels":
        assert classes is not None
        # A model that abstains usually says -1.
        return functional.one_hot(values[:, 0].long().clamp(-1, classes - 1) % classes, classes).float()
    values = values if values.dtype == torch.float64 else values.float()
    if kind == "probability":
        values = torch.cat([1 - values, values], 1)
    elif values.shape[1] == 1:
        values = torch.cat([-values, values], 1) / 2
    if classes is None or values.shape[1] == classes:
        return values
    if values.shape[1] > classes:
        return torch.cat([values[:, : classes - 1], values[:, classes - 1 :].amax(1, keepdim=True)], 1)
    least = values.detach().amin(1, keepdim=True)
    below = least - (values.detach().amax(1, keepdim=True) - least)
    return torch.cat([values, below.expand(-1, classes - values.shape[1])], 1)
