"""Faster copies of a model to search on. A copy is used only if its outputs and gradients agree with the original's.

The choice follows from the hardware and the model's size, not from a stopwatch: a timing depends on the machine's
load, and a verdict must not.
"""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from advbench.base.hardware import has_fast_bfloat16
from advbench.base.randomness import Randomness
from advbench.models import stem
from advbench.models.classifier import Classifier
from advbench.models.gradients import input_gradient
from advbench.models.layers import multiply_adds, trace_layers
from advbench.models.views import StandIn, replace_module

BFLOAT16_PAYS_FROM_MULTIPLY_ADDS = 300_000
SPEEDUPS = ("fold-batchnorm", "channels-last", "blocked-stem", "bfloat16")


@dataclass
class Copies:
    """`float32` matches `plain` to float32 rounding. `bf16` is faster, and errs by `error` of the logit range."""

    plain: Classifier
    float32: Classifier
    bf16: Classifier
    error: float = 0.0
    speedups: tuple[str, ...] = ()

    @classmethod
    def of(cls, plain: Classifier) -> "Copies":
        return cls(plain, plain, plain)

    def drop_speedups(self) -> None:
        self.float32 = self.bf16 = self.plain


class _InBfloat16(StandIn):
    def run(self, model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            return model(images)


class _InFloat32(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.layer(features.float())


def _fold_batchnorm(model: nn.Module, images: Tensor) -> nn.Module | None:
    calls = trace_layers(model, images[:1])
    uses = Counter(call.path for call in calls)
    pairs = [
        (first, second)
        for first, second in pairwise(calls)
        if (type(first.layer), type(second.layer)) == (nn.Conv2d, nn.BatchNorm2d)
        and second.follows
        and uses[first.path] == uses[second.path] == 1
        # In a pre-activation network a convolution's output also feeds a shortcut, and both sit in different blocks.
        and first.path.rpartition(".")[0] == second.path.rpartition(".")[0]
    ]
    if not pairs:
        return None
    twin: Any = copy.deepcopy(model)
    for convolution, norm in pairs:
        folded = fuse_conv_bn_eval(twin.get_submodule(convolution.path), twin.get_submodule(norm.path))
        twin.set_submodule(convolution.path, folded.requires_grad_(False))
        twin.set_submodule(norm.path, nn.Identity())
    return twin


def _channels_last(model: nn.Module, _images: Tensor) -> nn.Module | None:
    """Convolutions follow the layout of their weights. The images stay as they are, which normalises faster."""
    twin: Any = copy.deepcopy(model).requires_grad_(False)
    return twin.to(memory_format=torch.channels_last)


def _blocked_stem(model: nn.Module, images: Tensor) -> nn.Module | None:
    calls = trace_layers(model, images[:1])
    first: Any = calls[0].layer if calls else None
    if images.device.type != "cpu" or not stem.suits(first):
        return None
    return replace_module(model, calls[0].path, stem.BlockedStem(first))


def _bfloat16(model: nn.Module, images: Tensor) -> nn.Module | None:
    calls = trace_layers(model, images[:1])
    if not has_fast_bfloat16(images.device) or multiply_adds(calls) < BFLOAT16_PAYS_FROM_MULTIPLY_ADDS:
        return None
    twin = copy.deepcopy(model)
    *body, head = [call for call in calls if call.layer and call.kind != "batch_norm"]
    for call in body:
        twin.get_submodule(call.path).bfloat16()
    # Rounding the logits themselves would be the largest error of all.
    twin.set_submodule(head.path, _InFloat32(twin.get_submodule(head.path)))
    return _InBfloat16(twin)


def _respond(model: Classifier, images: Tensor, randomness: Randomness) -> tuple[Tensor, Tensor]:
    """The logits, and the gradient of a fixed mixture of them."""
    point = images.clone().requires_grad_()
    logits = model(point, randomness)[0]
    return logits.detach(), input_gradient(logits * randomness.normal(logits.shape[1]), point)


def _disagreement(response: tuple[Tensor, Tensor], truth: tuple[Tensor, Tensor]) -> tuple[float, float]:
    """The largest error in a logit, as a share of the logits' range, and the relative error of the gradient."""
    logits, gradient = (part.nan_to_num(0, 0, 0) for part in response)
    true_logits, true_gradient = (part.nan_to_num(0, 0, 0) for part in truth)
    spread = (true_logits.amax(1) - true_logits.amin(1)).clamp_min(1e-30)
    logit_error = ((logits - true_logits).abs().amax(1) / spread).max()
    return float(logit_error), float((gradient - true_gradient).norm() / true_gradient.norm().clamp_min(1e-30))


def accelerate(plain: Classifier, images: Tensor, randomness: Randomness, allowed: Sequence[str]) -> Copies:
    steps: dict[str, tuple[Callable[[nn.Module, Tensor], nn.Module | None], float, float]] = {
        "fold-batchnorm": (_fold_batchnorm, 1e-3, 0.05),
        "channels-last": (_channels_last, 1e-3, 0.05),
        "blocked-stem": (_blocked_stem, 1e-3, 0.05),
        "bfloat16": (_bfloat16, 0.03, 0.3),
    }
    # Flat backgrounds tie in max-pooling, and two correct kernels may break ties differently.
    images = images.lerp(randomness.uniform(*images.shape[1:]), 0.05)
    float32 = bf16 = plain
    error, speedups, truth = 0.0, [], None
    for name in (name for name in steps if name in allowed and plain.dtype == torch.float32):
        transform, logit_tolerance, gradient_tolerance = steps[name]
        try:
            module = transform(float32.module, images)
            if module is None:
                continue
            truth = truth or _respond(plain, images, randomness)
            candidate = plain.of(module)
            logit_error, gradient_error = _disagreement(_respond(candidate, images, randomness), truth)
        except Exception:
            # Users' models may refuse to be copied or reformatted in any number of ways. The original always works.
            continue
        if logit_error <= logit_tolerance and gradient_error <= gradient_tolerance:
            bf16, error = candidate, logit_error
            float32 = float32 if name == "bfloat16" else candidate
            speedups.append(name)
    return Copies(plain, float32, bf16, error, tuple(speedups))
