"""From a request to a training: which network, which recipe, which options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from advbench.base.errors import InputError, require, unknown
from advbench.base.options import changed_options, configure
from advbench.base.randomness import derive_seed, repeatably
from advbench.data.npz import read_npz
from advbench.data.preprocessing import Preprocessing
from advbench.plugins.registry import Settings
from advbench.runs.model_cache import CachedTraining
from advbench.runs.model_under_test import ModelSpec, ModelUnderTest, open_model
from advbench.runs.networks import network_builder, started_from
from advbench.runs.request import Request
from advbench.runs.workspace import Workspace
from advbench.threats.threat import DEFAULT_NORM, Threat
from advbench.training.defense import Defense
from advbench.training.network import Network
from advbench.training.recipe import Recipe
from advbench.training.trainer import Training

WITHOUT_NORMALISATION = "unnormalised"
ADAMW = {"lr": 1e-3, "weight_decay": 0.05}
"""In place of a recipe's values for SGD, on which AdamW would diverge."""


class _Start(NamedTuple):
    """`labels` say how to build the network again, `words` describe it on a board, and `inputs` go into the key."""

    build: Callable[[], Network]
    labels: dict[str, Any]
    words: Sequence[str]
    inputs: Sequence[str] = ()
    preprocessing: Preprocessing | None = None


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
    network = (
        _from_model(workspace, request, threat) if request.init else _from_arch(workspace, arch, request.normalize)
    )
    named = _recipe(workspace, kind, request.recipe or preset.recipe, network.build)
    epochs = {} if request.epochs is None else {"epochs": request.epochs}
    is_adamw = recipe_settings.get("optimizer") == "adamw" != named.optimizer
    recipe = configure(named, {**(ADAMW if is_adamw else {}), **recipe_settings, **epochs}, "recipe")
    by_recipe = configure(kind(), recipe.options, kind.name)
    defense = workspace.registry.with_settings(by_recipe, settings)
    words = [named.name, *changed_options(recipe, named), *network.words]
    require(bool(request.teacher) or not kind.needs_teacher, f"{kind.name} learns from a teacher. Give --teacher.")
    teacher = None
    if kind.needs_teacher:
        given = ModelSpec(request.teacher, request.teacher_weights)
        teacher = open_model(given, workspace.dataset.name, threat, workspace.registry)
        words += [f"teacher={given.spec}", *(f"teacher_{option}" for option in given.options)]
    labels = {"options": changed_options(defense, by_recipe), "recipe": words}
    return _cached(workspace, title, defense, recipe, threat, int(request.seed), network, labels, teacher)


def surrogate_training(workspace: Workspace, arch: str) -> CachedTraining:
    """A plainly trained network with a seed of its own, the same for every defense and radius."""
    arch = workspace.preset.surrogates.get(arch, arch)
    network, threat = _from_arch(workspace, arch), workspace.registry.threat(DEFAULT_NORM, 0)
    recipe, seed = _recipe(workspace, Defense, workspace.preset.recipe, network.build), derive_seed("surrogate") % 2**31
    labels = {"options": [], "recipe": [recipe.name]}
    return _cached(workspace, f"surrogate {arch}", Defense(), recipe, threat, seed, network, labels)


def _from_arch(workspace: Workspace, arch: str, normalize: str = "") -> _Start:
    images = workspace.split("train", None)
    build = network_builder(arch, normalize, workspace.registry, images.shape, images.classes)
    return _Start(build, {"arch": arch, "normalize": normalize}, [f"normalize={normalize}"] * bool(normalize))


def _from_model(workspace: Workspace, request: Request, threat: Threat) -> _Start:
    given = request.model_spec(request.init)
    model = open_model(given, workspace.dataset.name, threat, workspace.registry, request.arch)
    require(bool(model.folder or not request.arch), "--init brings its own network. Leave out --arch.")
    require(any(True for _ in model.module.parameters()), f"{request.init} has no weights that could be trained.")
    images = workspace.split("train", model.preprocessing)
    labels = {
        "arch": model.arch,
        "init": asdict(given),
        "preprocessing": model.preprocessing and asdict(model.preprocessing),
    }
    if model.folder and type(model.module) is Network:
        # It is built as that model was, so it does not need that folder again.
        labels |= {name: model.training.get(name) for name in ("init", "normalize")}
    build = partial(started_from, model.module, images.shape, images.classes)
    return _Start(build, labels, [f"init={given.spec}", *given.options], [model.key], model.preprocessing)


def _recipe(workspace: Workspace, kind: type[Defense], name: str | None, build: Callable[[], Network]) -> Recipe:
    recipes = {recipe.name: recipe for recipe in (*workspace.registry.all("recipes"), *kind.recipes)}
    name = name or kind.recipes[0].name
    if name not in recipes:
        raise unknown(f"recipe for {kind.name}", name, recipes)
    if (variant := f"{name}/{WITHOUT_NORMALISATION}") in recipes:
        with repeatably():
            if not any("Norm" in type(layer).__name__ for layer in build().modules()):
                return recipes[variant]
    return recipes.get(f"{name}/{workspace.dataset.name}", recipes[name])


def _cached(
    workspace: Workspace,
    title: str,
    defense: Defense,
    recipe: Recipe,
    threat: Threat,
    seed: int,
    network: _Start,
    labels: dict[str, Any],
    teacher: ModelUnderTest | None = None,
) -> CachedTraining:
    dataset, images = workspace.dataset, workspace.split("train", network.preprocessing)
    extra = read_npz(Path(recipe.extra).expanduser()) if recipe.extra else None
    if extra and (extra.shape != images.shape or extra.classes > images.classes):
        raise InputError(
            f"{recipe.extra} has images of shape {extra.shape} in {extra.classes} classes, "
            f"but {dataset.name} has {images.shape} in {images.classes}."
        )
    module, inputs = teacher.module if teacher else None, [*network.inputs, *([teacher.key] if teacher else [])]
    training = Training(title, defense, network.build, images, extra, dataset.augment, recipe, threat, seed, module)
    where = {"dataset": dataset.name, "dataset_path": str(dataset.path or "")}
    return CachedTraining(training, where | network.labels | labels, workspace.out, inputs, network.preprocessing)
