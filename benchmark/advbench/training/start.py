"""How a training starts: its first weights, and two steps on two images. Code alone misses what a defense reads."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advbench.base.digests import tensor_digest
from advbench.base.errors import PluginError
from advbench.base.randomness import repeatably
from advbench.models.guard import evaluating
from advbench.training.batch import Batch, BatchNumber
from advbench.training.defense import Defense
from advbench.training.optimizers import Optimizers
from advbench.training.ranks import alone
from advbench.training.trainer import Training

Start = dict[str, Any]
PREPARED_IMAGES, BATCH = 64, 2
PROGRESS = (0.05, 0.95)
SAME_KERNELS, OTHER_KERNELS = 1e-5, 0.05
"""The relative error allowed. An inner attack's signs magnify the least difference in rounding."""


def start_of(training: Training) -> Start | None:
    """It is the same for every seed and device. None if the defense cannot take these steps on a CPU."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with repeatably(), alone(), torch.enable_grad():
            return _start(training, torch.device("cpu"))
    except PluginError:
        raise
    except Exception:
        # If the fault is real, the training itself will meet it.
        return None
    finally:
        torch.set_num_threads(threads)


def _summary(tensors: Iterable[Tensor | None]) -> list[float]:
    """The length of all these values, and of their sums with their neighbours, which depends on signs and order."""
    flat = [each.detach().flatten().float().cpu() for each in tensors if each is not None and each.numel()]
    squares = [
        [float(each.square().sum()), float((each + each.roll(1)).square().sum()), float(each.clamp_min(0).sum())]
        for each in flat
    ]
    return np.sum(squares, 0).tolist() if squares else []


def _start(training: Training, cpu: torch.device) -> Start:
    images = training.images.subset(
        torch.linspace(0, len(training.images) - 1, min(len(training.images), PREPARED_IMAGES)).long()
    )
    network, (pixels, labels) = training.network(0, images, cpu), images.batch(range(BATCH * len(PROGRESS)))
    with evaluating(network):
        point = pixels[:BATCH].clone().requires_grad_()
        kernels = tensor_digest(
            {"": torch.autograd.grad(network(point).square().sum(), point, materialize_grads=True)[0]}
        )
    model, steps = training.model(network, images, cpu).train(), []
    weights = _summary(model.state_dict().values())
    # Making an optimiser takes a second, and the recipe's own is known from the recipe.
    is_own = type(training.defense).optimizers is not Defense.optimizers
    optimizers = Optimizers(training.defense, model, training.recipe, 100) if is_own else None

    def update(compute_loss: Callable[[], Tensor], optimizer: int | None = None) -> None:
        model.zero_grad()
        loss = compute_loss()
        optimizers.descend(loss, optimizer) if optimizers else loss.backward()
        steps.extend([float(loss.detach()), *_summary(weight.grad for weight in model.parameters())])

    for index, progress in enumerate(PROGRESS):
        ids = torch.arange(index * BATCH, (index + 1) * BATCH) % len(labels)
        batch = Batch(
            pixels[ids],
            labels[ids],
            training.threat.members[-index],
            BatchNumber(index),
            progress,
            ids,
            **training.teaching(cpu),
        )
        training.defense.step(model, batch, update)
    rates = [rate for each in optimizers.describe() for rate in each["lr"]] if optimizers else []
    steps += _summary(model.state_dict().values())
    return {
        "kernels": kernels,
        "weights": np.nan_to_num([*weights, *rates]).tolist(),
        "steps": np.nan_to_num(steps).tolist(),
    }


def is_same_start(first: Start | None, second: Start | None) -> bool:
    """One that is not known agrees with any."""
    if not (first and second):
        return True
    errors = {
        "weights": 10 * SAME_KERNELS,
        "steps": SAME_KERNELS if first["kernels"] == second["kernels"] else OTHER_KERNELS,
    }
    return all(
        len(first[name]) == len(second[name]) and np.allclose(first[name], second[name], error, 1e-12)
        for name, error in errors.items()
    )
