"""The plugin contract.

A plugin is a module with one or more of these functions, each marked with `advbench.hookimpl`:

    @advbench.hookimpl
    def advbench_defenses():
        return [MyDefense]

Register the module under the `advbench` entry-point group, or pass its file as `--plugin FILE.py`. Everything that a
hook returns has a `name`, which must be unique within its kind.
"""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable
from pathlib import Path

import pluggy

from advbench.data.dataset import Dataset
from advbench.evaluation.attack import Attack, Suite
from advbench.models.views import View
from advbench.plugins.analysis import Analysis
from advbench.plugins.loader import Loader
from advbench.plugins.preset import Preset
from advbench.threats.threat import Threat
from advbench.training.defense import Defense
from advbench.training.network import Architecture
from advbench.training.observer import Observer
from advbench.training.recipe import Recipe

hookspec = pluggy.HookspecMarker("advbench")


@hookspec
def advbench_defenses() -> Iterable[type[Defense]]:
    """Ways to train or wrap a network, for `--defense`."""


@hookspec
def advbench_views() -> Iterable[View]:
    """Stand-ins for a defense's module. The defense may be somebody else's."""


@hookspec
def advbench_attacks() -> Iterable[type[Attack]]:
    """Attacks, for `--attack` and for suites."""


@hookspec
def advbench_threats() -> Iterable[type[Threat]]:
    """Threat models, for `--norm`."""


@hookspec
def advbench_suites() -> Iterable[Suite]:
    """Lists of attacks, for `--suite`. Each has a board."""


@hookspec
def advbench_architectures() -> Iterable[Architecture]:
    """Networks, for `--arch`."""


@hookspec
def advbench_datasets() -> Iterable[Dataset]:
    """Named data sets, for `--dataset`."""


@hookspec(firstresult=True)
def advbench_open_dataset(path: Path) -> Dataset | None:
    """The data set at a path given as `--dataset`, or None if this plugin does not know its form."""


@hookspec
def advbench_loaders() -> Iterable[Loader]:
    """Forms of `--model` and `--surrogate`."""


@hookspec
def advbench_recipes() -> Iterable[Recipe]:
    """Recipes that any defense can train by, for `--recipe`."""


@hookspec
def advbench_presets() -> Iterable[Preset]:
    """Sets of defaults, for `--preset`."""


@hookspec
def advbench_observers() -> Iterable[Observer]:
    """Functions that see each epoch of every training run."""


@hookspec
def advbench_analyses() -> Iterable[type[Analysis]]:
    """Analyses, for `advbench analyze`."""
