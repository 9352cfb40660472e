"""The contract of a model loader, which turns a `--model` into a module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from advbench.data.dataset import Preprocessing
from advbench.threat import Threat


@dataclass(frozen=True)
class LoadedModel:
    """`module` takes images in [0, 1]. `name` goes on the board.

    `code` lists functions that shape the model but are not among its classes, so that editing them is noticed.
    `weights_into` is the submodule that `--weights` fills, if not the whole.
    """

    module: nn.Module
    name: str
    arch: str
    code: Sequence[Any] = ()
    preprocessing: Preprocessing | None = None
    weights_into: nn.Module | None = None


@dataclass(frozen=True)
class Loader:
    """`load(spec, dataset_name, threat)` is called for the specs that `accepts` says yes to."""

    name: str
    accepts: Callable[[str], bool]
    load: Callable[[str, str, Threat], LoadedModel]
    description: str = ""
