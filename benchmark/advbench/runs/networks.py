"""The network that a training starts from: a named one, the user's own, or a trained model."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from advbench.base.errors import InputError, require
from advbench.models.normalisation import Normalised
from advbench.plugins.registry import Registry
from advbench.plugins.user_files import import_file
from advbench.training.network import Network, as_network


def is_in_file(arch: str) -> bool:
    return arch.rpartition(":")[0].endswith(".py")


def _own_network(arch: str, normalize: str) -> Callable[..., Network]:
    place, _, name = arch.rpartition(":")
    function: Any = getattr(import_file(Path(place)), name, None)
    require(callable(function), f"{place} has no function or class named {name!r}. Check the spelling.")
    return partial(_build_own, function, normalize)


def _build_own(function: Callable[..., Any], normalize: str, shape: tuple[int, ...], classes: int) -> Network:
    offered = {"shape": shape, "classes": classes, "num_classes": classes}
    wanted = inspect.signature(function).parameters
    try:
        model = function(**{name: value for name, value in offered.items() if name in wanted})
    except Exception as error:
        raise InputError(
            f"--arch raised {type(error).__name__}: {error}. It is given `shape` and `classes`, if it takes them."
        ) from error
    require(isinstance(model, nn.Module), f"--arch must return a torch module, not {type(model).__name__}.")
    return as_network(Normalised(model, normalize) if normalize else model, shape, classes)


def started_from(model: nn.Module, shape: tuple[int, ...], classes: int) -> Network:
    network = as_network(copy.deepcopy(model).float().requires_grad_(True), shape, classes)
    network.learns_statistics = False
    return network


def network_builder(
    arch: str, normalize: str, registry: Registry, shape: Sequence[int], classes: int
) -> Callable[[], Network]:
    if is_in_file(arch):
        return partial(_own_network(arch, normalize), tuple(shape), classes)
    architecture, arguments = registry.architecture(arch)
    require(not normalize, f"{arch} normalises by the training set. Leave out --normalize.")
    return partial(architecture.build, tuple(shape), classes, *arguments)
