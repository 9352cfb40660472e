"""Cheap first looks at a model: does it accept the images, is it random, does it have gradients?"""

import random

import numpy as np
import torch
from torch import Tensor, nn

from advbench.base.errors import InputError
from advbench.base.hardware import is_out_of_memory
from advbench.base.randomness import seed_everything
from advbench.models.classifier import Classifier, Meter
from advbench.threats.goal import margin


def _generator_states(device: torch.device) -> list[object]:
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    torch_states = [state.numpy().tobytes() for state in (torch.get_rng_state(), on_device)]
    return [*torch_states, random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]]


def first_look(module: nn.Module, images: Tensor, meter: Meter) -> tuple[Classifier, Tensor]:
    """The model as a classifier that knows whether it is random, and its outputs on the images."""
    model = Classifier(module, False, meter)
    seed_everything(0, images.device)
    states = _generator_states(images.device)
    try:
        with torch.no_grad():
            first = model(images)[0]
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"The model cannot take images of shape {tuple(images.shape[1:])} (channels, height, width): {error}"
        ) from error
    if first.ndim != 2 or len(first) != len(images) or first.shape[1] < 2:
        raise InputError(
            f"The model returned shape {tuple(first.shape)} for {len(images)} images. "
            "It must return one logit per class, for two classes or more."
        )
    try:
        second = model(images.clone().requires_grad_())[0].detach()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        # It calls .numpy() on its input, for instance. The search then meets a zero gradient.
        model.takes_gradients = False
        second = model(images)[0]
    change, size = (first - second).nan_to_num(0, 0, 0).abs().max(), first.nan_to_num(0, 0, 0).abs().max()
    randomized = bool(change > 1e-5 * size) or states != _generator_states(images.device)
    return model.of(module, randomized=randomized), first


def input_gradient(values: Tensor, point: Tensor, *, again: bool = False) -> Tensor:
    """The gradient of each row's value. It is zero where the model's graph is cut or cannot be differentiated."""
    if values.requires_grad:
        try:
            return torch.autograd.grad(values.sum(), point, retain_graph=again, materialize_grads=True)[0].contiguous()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
    return torch.zeros_like(point)


def gradient_faults(gradient: Tensor, logits: Tensor) -> set[str]:
    """Flags for gradients that are not finite, or are zero on most images. NaN logits excuse either."""
    sizes = gradient.abs().amax((1, 2, 3))[~logits.isnan().any(1)]
    flags = set() if sizes.isfinite().all() else {"nan-gradients"}
    return flags | ({"masked-gradients"} if (sizes == 0).double().mean() > 0.5 else set())


def probe_gradients(model: Classifier, images: Tensor, labels: Tensor) -> set[str]:
    point = images.clone().requires_grad_()
    logits = model(point)
    return gradient_faults(input_gradient(margin(logits, labels), point), logits[0])
