"""The contract of a model loader, which turns a `--model` into a module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from advbench.data.preprocessing import Preprocessing
from advbench.models.weights import load_weights
from advbench.threats.threat import Threat


@dataclass(frozen=True)
class LoadedModel:
    """`module` takes images in [0, 1]. `name` goes on the board.

    `code` lists functions that shape the model but are not among its classes, so that editing them is noticed.
    `weights_into` is the submodule that `--weights` fills, if not the whole. `normalises` is true if the loader has
    put the model's normalisation inside it, so that `--normalize` would be a second one.
    """

    module: nn.Module
    name: str
    arch: str
    code: Sequence[Any] = ()
    preprocessing: Preprocessing | None = None
    weights_into: nn.Module | None = None
    normalises: bool = False


@dataclass(frozen=True)
class Loader:
    """`load(spec, dataset_name, threat)` is called for the specs that `accepts` says yes to.

    `load_with(spec, dataset_name, threat, weights)` is for a loader that would otherwise fetch weights of its own
    only to have them replaced.
    """

    name: str
    accepts: Callable[[str], bool]
    load: Callable[[str, str, Threat], LoadedModel]
    description: str = ""
    load_with: Callable[[str, str, Threat, Path], LoadedModel] | None = None

    def open(self, spec: str, dataset: str, threat: Threat, weights: str = "") -> LoadedModel:
        path = Path(weights).expanduser()
        if weights and self.load_with:
            return self.load_with(spec, dataset, threat, path)
        loaded = self.load(spec, dataset, threat)
        if weights:
            load_weights(loaded.module if loaded.weights_into is None else loaded.weights_into, path)
        return loaded
