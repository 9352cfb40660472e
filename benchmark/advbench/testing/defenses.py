"""The contract of a defense."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from advbench.base.digests import tensor_digest
from advbench.base.errors import TrainingError
from advbench.base.randomness import repeatably
from advbench.models.guard import frozen
from advbench.models.outputs import logits_in
from advbench.models.views import View
from advbench.plugins.registry import Registry
from advbench.testing.tiny_problem import CLASSES, CPU, expect, instance_of, logits_of, tiny_images, tiny_network
from advbench.testing.views import check_view
from advbench.threats.threat import DEFAULT_NORM
from advbench.training.defense import Defense
from advbench.training.observer import Epoch, Observer
from advbench.training.recipe import Recipe
from advbench.training.trainer import Training, train

_IN_BUFFERS = "Keep state in parameters or buffers of the module that `wrap` returns"


class _Interrupted(BaseException):
    pass


def check_defense(
    kind: type[Defense], *, views: Sequence[View] = (), options: Mapping[str, Any] | None = None
) -> nn.Module:
    """Check a defense and its `views`, and return the tiny model that it made.

    One that trains must change the weights, resume to the same weights, and be the same model once saved and loaded.
    """
    defense = instance_of(kind, Defense, options)
    with repeatably():
        model = defense.wrap(tiny_network())
        expect(isinstance(model, nn.Module), f"{kind.name}.wrap must return a torch module, not {model!r}.")
        if not kind.trains():
            defense.prepare(model, tiny_images())
    _check_shape(kind.name, model)
    if kind.trains():
        _check_training(defense, model)
    _check_logits(kind.name, model)
    for view in views:
        check_view(view, model)
    return model.eval()


def _check_shape(name: str, model: nn.Module) -> None:
    shape = tuple(logits_of(model, tiny_images().batch(range(3))[0]).shape)
    expect(shape == (3, CLASSES), f"{name}'s model gave logits of shape {shape} for 3 images and {CLASSES} classes.")


def _check_logits(name: str, model: nn.Module) -> None:
    images, _ = tiny_images().batch(range(4))
    weights = tensor_digest(model.state_dict())
    with repeatably(), frozen(model):
        first, second, alone = (logits_in(model(batch.clone())) for batch in (images, images, images[:1]))
    expect(first.isfinite().all(), f"{name}'s model gave NaN or infinite logits.")
    expect(weights == tensor_digest(model.state_dict()), f"{name}'s model changes its own state in eval mode.")
    independent = not torch.equal(first, second) or torch.allclose(first[:1], alone, atol=1e-4)
    expect(independent, f"In eval mode, {name}'s logits for an image depend on the others in its batch.")


def _check_training(defense: Defense, fresh: nn.Module) -> None:
    """Afterwards `fresh` holds the trained weights."""
    name, recipe = defense.name, Recipe("check", epochs=2, batch_size=8, lr=0.02, weight_decay=0)
    threat = Registry().threat(DEFAULT_NORM, 0.03)
    with repeatably():
        teacher = tiny_network() if defense.needs_teacher else None
    training = Training(name, defense, tiny_network, tiny_images(), None, False, recipe, threat, 0, teacher)
    images, _ = tiny_images().batch(range(4))
    seen: list[tuple[list[Tensor], Tensor]] = []

    def watch(_title: str, _epoch: Epoch, model: nn.Module) -> None:
        seen.append(([weight.clone() for weight in model.parameters()], logits_of(model, images)))

    def interrupt(_title: str, epoch: Epoch, _model: nn.Module) -> None:
        if epoch.number == 2:
            raise _Interrupted

    try:
        with TemporaryDirectory() as folder:
            weights = train(training, CPU, Path(folder, "whole"), [Observer("watch", watch)]).weights
            with suppress(_Interrupted):
                train(training, CPU, Path(folder, "resumed"), [Observer("interrupt", interrupt)])
            resumed = train(training, CPU, Path(folder, "resumed")).weights
    except TrainingError:
        raise AssertionError(f"{name}'s loss or weights turned NaN or infinite.") from None
    (early, _), (late, logits) = seen
    expect(not all(map(torch.equal, early, late)), f"Training by {name} leaves every weight as it was.")
    expect(
        tensor_digest(weights) == tensor_digest(resumed),
        f"{name} trains to other weights when stopped and resumed. {_IN_BUFFERS}, and draw from the global generators.",
    )
    fresh.load_state_dict(weights)
    same = torch.allclose(logits, logits_of(fresh, images), rtol=1e-3, atol=1e-3)
    expect(same, f"{name}'s model gives other logits once it is saved and loaded. {_IN_BUFFERS}.")
