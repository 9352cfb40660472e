"""From a request to a training: which network, which recipe, which options."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from advbench.base.errors import InputError, unknown
from advbench.base.options import changed_options, configure
from advbench.base.randomness import derive_seed, repeatably
from advbench.data.npz import read_npz
from advbench.plugins.registry import Settings
from advbench.runs.model_cache import CachedTraining
from advbench.runs.request import Request
from advbench.runs.workspace import Workspace
from advbench.threats.threat import DEFAULT_NORM, Threat
from advbench.training.defense import Defense
from advbench.training.network import Network
from advbench.training.recipe import Recipe
from advbench.training.trainer import Training

WITHOUT_NORMALISATION = "unnormalised"


def defense_training(
    workspace: Workspace,
    request: Request,
    title: str,
    kind: type[Defense],
    threat: Threat,
    settings: Settings,
    recipe_settings: Mapping[str, Any],
) -> CachedTraining:
    preset = workspace.preset
    arch = request.arch or preset.arch_by_dataset.get(workspace.dataset.name, preset.arch)
    named = _recipe(workspace, kind, request.recipe or preset.recipe, arch)
    epochs = {} if request.epochs is None else {"epochs": request.epochs}
    recipe = configure(named, {**recipe_settings, **epochs}, "recipe")
    by_recipe = configure(kind(), recipe.options, kind.name)
    defense = workspace.registry.with_settings(by_recipe, settings)
    labels = {"options": changed_options(defense, by_recipe), "recipe": [named.name, *changed_options(recipe, named)]}
    return _cached(workspace, title, defense, recipe, threat, int(request.seed), {"arch": arch, **labels})


def surrogate_training(workspace: Workspace, arch: str) -> CachedTraining:
    """A plainly trained network with a seed of its own, the same for every defense and radius."""
    arch = workspace.preset.surrogates.get(arch, arch)
    recipe, threat = (
        _recipe(workspace, Defense, workspace.preset.recipe, arch),
        workspace.registry.threat(DEFAULT_NORM, 0),
    )
    labels = {"arch": arch, "options": [], "recipe": [recipe.name]}
    return _cached(workspace, f"surrogate {arch}", Defense(), recipe, threat, derive_seed("surrogate") % 2**31, labels)


def _builder(workspace: Workspace, arch: str) -> Callable[[], Network]:
    (architecture, arguments), images = workspace.registry.architecture(arch), workspace.split("train", None)
    return partial(architecture.build, images.shape, images.classes, *arguments)


def _recipe(workspace: Workspace, kind: type[Defense], name: str | None, arch: str) -> Recipe:
    recipes = {recipe.name: recipe for recipe in (*workspace.registry.all("recipes"), *kind.recipes)}
    name = name or kind.recipes[0].name
    if name not in recipes:
        raise unknown(f"recipe for {kind.name}", name, recipes)
    if (variant := f"{name}/{WITHOUT_NORMALISATION}") in recipes:
        with repeatably():
            if not any("Norm" in type(layer).__name__ for layer in _builder(workspace, arch)().modules()):
                return recipes[variant]
    return recipes.get(f"{name}/{workspace.dataset.name}", recipes[name])


def _cached(
    workspace: Workspace,
    title: str,
    defense: Defense,
    recipe: Recipe,
    threat: Threat,
    seed: int,
    labels: dict[str, Any],
) -> CachedTraining:
    dataset, images, build = workspace.dataset, workspace.split("train", None), _builder(workspace, labels["arch"])
    extra = read_npz(Path(recipe.extra).expanduser()) if recipe.extra else None
    if extra and (extra.shape != images.shape or extra.classes > images.classes):
        raise InputError(
            f"{recipe.extra} has images of shape {extra.shape} in {extra.classes} classes, "
            f"but {dataset.name} has {images.shape} in {images.classes}."
        )
    training = Training(title, defense, build, images, extra, dataset.augment, recipe, threat, seed)
    return CachedTraining(training, {"dataset": dataset.name, "dataset_path": str(dataset.path or ""), **labels})
