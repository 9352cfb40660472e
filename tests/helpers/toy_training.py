"""A training small enough to run hundreds of times."""

from functools import cache, partial
from pathlib import Path

import torch
from torch import nn

from advbench import Network, Recipe
from advbench.base.options import configure
from advbench.data.image_set import ArrayImages
from advbench.plugins.registry import Registry
from advbench.training.trainer import Training
from support import threat_of

CPU = torch.device("cpu")
TRAININGS = ["normal", "fbf", "nfgsm", "gat", "nuat", "phaseat", "pgd_at", "trades", "mart", "awp", "trades_awp"]
SHAPE, CLASSES = (3, 8, 8), 3


@cache
def registry():
    return Registry(())


def defense(name, **options):
    return configure(registry().get("defenses", name)(), options, name)


def toy_network(shape, classes):
    body = nn.Sequential(nn.Conv2d(shape[0], 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1))
    return Network(body, shape, 36, classes)


def toy_images(count=64, seed=0):
    """Noise, with the label's channel brighter than the others."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    pixels = torch.randint(156, (count, *SHAPE), generator=generator)
    pixels[torch.arange(count), labels] += 100
    return ArrayImages(pixels.to(torch.uint8), labels, CLASSES)


def toy_training(method, *, threat=None, extra=None, seed=0, **recipe):
    """`method` is a defense, or the name of one."""
    if isinstance(method, str):
        method = defense(method, **({"frequencies": 200} if method == "phaseat" else {}))
    recipe = Recipe("toy", **{"epochs": 3, "batch_size": 16, "lr": 0.05} | recipe)
    build, threat = partial(toy_network, SHAPE, CLASSES), threat or threat_of("linf", 0.05)
    return Training(method.name, method, build, toy_images(), extra, True, recipe, threat, seed)


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


FEW_IMAGES = """
import torch

import advbench
from advbench import Registry


@advbench.hookimpl
def advbench_datasets():
    def load(split, _preprocessing):
        images = Registry(()).dataset("fashion-mini").load(split, None)
        return images.subset(torch.arange({count})) if split == "train" else images

    return [advbench.Dataset("few", load, dict(linf=0.1))]
"""


def few_fashion_images(count):
    """Options that train the demo's network on its first images only."""
    Path(f"few_{count}.py").write_text(FEW_IMAGES.format(count=count))
    return "--plugin", f"few_{count}.py", "--dataset", "few", "--preset", "demo"
