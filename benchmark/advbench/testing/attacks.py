"""The contract of an attack."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from advbench.base.digests import tensor_digest
from advbench.base.errors import InputError
from advbench.base.randomness import repeatably
from advbench.data.image_set import ArrayImages
from advbench.evaluation.attack import Attack, Search
from advbench.evaluation.evaluator import Evaluator
from advbench.evaluation.judge import Verdicts
from advbench.models.views import View
from advbench.plugins.registry import Registry
from advbench.testing.tiny_problem import CLASSES, CPU, expect, instance_of, logits_of, tiny_images, tiny_network
from advbench.threats.threat import Threat

# Radii at which the tiny network has no robust image, so that a sound attack is soon done.
RADII = {"linf": 0.3, "l2": 8.0}
IMAGES = 4


def check_attack(
    kind: type[Attack],
    *,
    model: nn.Module | None = None,
    views: Sequence[View] = (),
    threats: Sequence[Threat] = (),
    options: Mapping[str, Any] | None = None,
) -> None:
    """The attack must keep to the ball, make headway, repeat itself for one seed, and leave the model alone.

    For an attack that applies only to some models, give one that `check_defense` returned. Without `threats`, it runs
    under L∞ and L2, or the one of them that it serves.
    """
    search = Search(instance_of(kind, Attack, options))
    with repeatably():
        model = tiny_network().eval() if model is None else model
    images, _ = tiny_images().batch(range(IMAGES))
    test_set = ArrayImages(images, logits_of(model, images).argmax(1), CLASSES)
    threats = threats or [*filter(search.attack.serves, map(Registry().threat, RADII, RADII.values()))]
    expect(threats, f"{kind.name} serves neither L∞ nor L2. Give the check `threats`.")
    for threat in (replace(each, eps=math.inf) if kind.minimal else each for each in threats):
        clean, found = _attack(search, model, views, test_set, threat)
        expect(
            (found.selection < clean.selection).any(),
            f"At {threat}, {kind.name} brought no image nearer to a mistake. Does it raise the loss, or lower it?",
        )
        again = _attack(search, model, views, test_set, threat)[1]
        expect(torch.equal(found.images, again.images), f"{kind.name} differs for one seed. Draw from `randomness`.")


def _attack(
    search: Search, model: nn.Module, views: Sequence[View], test_set: ArrayImages, threat: Threat
) -> tuple[Verdicts, Verdicts]:
    evaluator = Evaluator(model, test_set, 0, CPU, views=views, held_out=tiny_images, speedups=())
    surrogate = evaluator.surrogate(model) if search.attack.surrogate else None
    applies = evaluator.applies(search, threat, surrogate)
    expect(applies, f"{search.name} does not apply to the model. Give the check a `model` to which it does.")
    weights, rows, call = tensor_digest(model.state_dict()), range(IMAGES), type(search.attack).__call__

    def watched(*arguments: Any) -> Any:
        # Once the evaluator is done, it has put back whatever was changed.
        found = call(*arguments)
        expect(weights == tensor_digest(model.state_dict()), f"{search.name} changed the model's weights or buffers.")
        return found

    try:
        with patch.object(type(search.attack), "__call__", watched):
            return evaluator.clean(rows).verdicts, evaluator.attack(search, threat, rows, surrogate=surrogate).verdicts
    except InputError as error:
        raise AssertionError(str(error)) from error
