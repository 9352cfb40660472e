"""advbench.testing passes the built-in plugins, and fails the mistakes that it claims to catch."""

import itertools
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import advbench
from advbench.plugins.registry import KINDS
from advbench.testing import check_attack, check_defense, check_view, tiny_network

REGISTRY = advbench.Registry()


def built_in(kind):
    return [name for name, entry in REGISTRY.entries(kind).items() if "advbench_plugins" in entry.origin]


@cache
def model_of(defense):
    return check_defense(REGISTRY.get("defenses", defense))


def test_every_built_in_plugin_loads():
    assert all(built_in(kind) for kind in KINDS)
    assert not [origin for origin in REGISTRY.failures if "advbench_plugins" in origin]


@pytest.mark.parametrize("name", built_in("defenses"))
def test_built_in_defense(name):
    assert isinstance(model_of(name), nn.Module)


@pytest.mark.parametrize("name", built_in("views"))
def test_built_in_view(name):
    view = REGISTRY.get("views", name)
    owners = (
        each for each in built_in("defenses") if holds(REGISTRY.get("defenses", each)().wrap(tiny_network()), view)
    )
    check_view(view, model_of(next(owners)))


def holds(model, view):
    return any(isinstance(module, view.of) for module in model.modules())


@pytest.mark.parametrize("name", built_in("attacks"))
def test_built_in_attack(name):
    needs = {"model": model_of("phaseat"), "views": REGISTRY.all("views")} if name == "frequency" else {}
    check_attack(REGISTRY.get("attacks", name), **needs)


class Layered(nn.Module):
    def __init__(self, network, before):
        super().__init__()
        self.network, self.before, self.shift = network, before, 0.0

    def forward(self, images):
        return self.network(self.before(images) + self.shift)


def plain_loss(self, model, batch):
    return cross_entropy(model(batch.images), batch.labels)


STEPS = itertools.count()
BAD_DEFENSES = {
    "needs a name": {"name": "plain"},
    "a default": {"__annotations__": {"level": int}},
    "must return a torch module": {"wrap": lambda self, network: None},
    "logits of shape": {"wrap": lambda self, network: nn.Sequential(network, nn.Flatten(0))},
    "others in its batch": {"wrap": lambda self, network: Layered(network, lambda images: images - images.mean(0))},
    "NaN": {"loss": lambda *arguments: plain_loss(*arguments) * torch.nan},
    "every weight as it was": {"loss": lambda *arguments: plain_loss(*arguments) * 0},
    "stopped and resumed": {"loss": lambda *arguments: plain_loss(*arguments) * (1 + next(STEPS))},
    "saved and loaded": {
        "wrap": lambda self, network: Layered(network, nn.Identity()),
        "prepare": lambda self, model, images: setattr(model, "shift", 0.5),
        "loss": plain_loss,
    },
}


@pytest.mark.parametrize("complaint", BAD_DEFENSES)
def test_a_bad_defense_fails(complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_defense(type("Bad", (advbench.Defense,), {"name": "bad", **BAD_DEFENSES[complaint]}))


def step(target, images, labels, threat, size=1.0):
    gradient = target.gradient(images, advbench.margin, labels)[1]
    return threat.project(images + size * threat.eps * threat.direction(gradient), images)


def tampering(target, *arguments):
    target.model.head.bias.data += 1e-9
    target.model.body[1].num_batches_tracked += 1
    return step(target, *arguments)


BAD_ATTACKS = {
    "outside": lambda target, images, labels, threat: images + 1,
    "shape": lambda target, images, labels, threat: images[0],
    "nearer to a mistake": lambda target, images, labels, threat: images,
    "differs for one seed": lambda *arguments: step(*arguments, size=1 - 1e-3 * (next(STEPS) % 100)),
    "changed the model": tampering,
}


@pytest.mark.parametrize("complaint", BAD_ATTACKS)
def test_a_bad_attack_fails(complaint):
    body = {"name": "bad", "__call__": lambda self, *arguments: BAD_ATTACKS[complaint](*arguments[:4])}
    with pytest.raises(AssertionError, match=complaint):
        check_attack(type("Bad", (advbench.Attack,), body))


def in_place(module):
    module.before = nn.Identity()
    return module


@pytest.mark.parametrize(
    ("build", "complaint"), [(lambda module: module, "not zero"), (in_place, "changed the real model")]
)
def test_a_bad_view_fails(build, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_view(advbench.View("bad", Layered, build), Layered(tiny_network(), torch.round))
