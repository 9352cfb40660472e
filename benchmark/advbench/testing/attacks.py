"""The contract of an attack."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from advbench.data.image_set import ArrayImages
from advbench.errors import InputError
from advbench.evaluation.attack import Attack, Search
from advbench.evaluation.bench import Bench
from advbench.evaluation.judge import Verdicts
from advbench.evaluation.views import View
from advbench.identity import tensor_digest
from advbench.runs.subject import repeatably
from advbench.testing.specimens import CLASSES, CPU, expect, instance_of, logits_of, tiny_images, tiny_network
from advbench.threat import Threat

# Radii at which the tiny network has no robust image, so that a sound attack is soon done.
THREATS = (Threat("linf", 0.3), Threat("l2", 8.0))
IMAGES = 4


def check_attack(
    kind: type[Attack],
    *,
    model: nn.Module | None = None,
    views: Sequence[View] = (),
    threats: Sequence[Threat] = THREATS,
    options: Mapping[str, Any] | None = None,
) -> None:
    """The attack must keep to the ball, make headway, repeat itself for one seed, and leave the model alone.

    For an attack that applies only to some models, give one that `check_defense` returned. For one that knows only
    some norms, give `threats`.
    """
    search = Search(instance_of(kind, Attack, options))
    with repeatably():
        model = tiny_network().eval() if model is None else model
    images, _ = tiny_images().batch(range(IMAGES))
    test_set = ArrayImages(images, logits_of(model, images).argmax(1), CLASSES)
    weights = tensor_digest(model.state_dict())
    for threat in threats:
        clean, found = _attack(search, model, views, test_set, threat)
        expect(
            (found.selection < clean.selection).any(),
            f"At {threat}, {kind.name} brought no image nearer to a mistake. Does it climb the loss, or descend it?",
        )
        again = _attack(search, model, views, test_set, threat)[1]
        expect(torch.equal(found.images, again.images), f"{kind.name} differs for one seed. Draw from `randomness`.")
    expect(weights == tensor_digest(model.state_dict()), f"{kind.name} changed the model's weights or buffers.")


def _attack(
    search: Search, model: nn.Module, views: Sequence[View], test_set: ArrayImages, threat: Threat
) -> tuple[Verdicts, Verdicts]:
    bench = Bench(model, test_set, 0, CPU, views=views, spare=tiny_images, speedups=())
    surrogate = bench.surrogate(model) if search.attack.surrogate else None
    applies = search.attack.applies(bench.target_of(search, surrogate))
    expect(applies, f"{search.name} does not apply to the model. Give the check a `model` to which it does.")
    try:
        return bench.clean(range(IMAGES)).verdicts, bench.attack(
            search, threat, range(IMAGES), surrogate=surrogate
        ).verdicts
    except InputError as error:
        raise AssertionError(str(error)) from error
