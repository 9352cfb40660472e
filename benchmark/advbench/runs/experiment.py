"""Turn a request into experiments, each one model and one seed, and check them all before any work starts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from advbench.data.dataset import Dataset, Preprocessing
from advbench.data.image_set import ImageSet
from advbench.data.npz import read_npz
from advbench.errors import InputError, unknown
from advbench.evaluation.attack import Search
from advbench.evaluation.bench import Bench
from advbench.hardware import pick_device
from advbench.options import changed_options, configure, require
from advbench.presets import Preset
from advbench.randomness import derive_seed, preserving_global_state
from advbench.registry import Registry
from advbench.runs.model_cache import CachedTraining
from advbench.runs.request import Request, split_list
from advbench.runs.subject import Subject, open_model, open_trained, trained_folder
from advbench.storage import read_record
from advbench.threat import Threat
from advbench.training.checkpoint import DESCRIPTION
from advbench.training.defense import Defense
from advbench.training.recipe import Recipe
from advbench.training.trainer import Training

DEFAULT_SUITE = "fast"
CUSTOM_SUITE = "custom"
CONFIGURABLE_KINDS = ("defenses", "attacks", "analyses")


class Workspace:
    """What the experiments of one request share, so that plugins and data are loaded once."""

    def __init__(self, request: Request) -> None:
        self.registry = Registry(request.plugin)
        self.device = pick_device(request.device)
        self.preset = self._preset(request)
        folder = trained_folder(request.model) if not (request.dataset or request.preset) else None
        trained_on = read_record(folder / DESCRIPTION)["dataset"] if folder else ""
        self.dataset: Dataset = self.registry.dataset(request.dataset or trained_on or self.preset.dataset)
        self.default_n = self.preset.n if request.preset or self.dataset.name == self.preset.dataset else None
        self.split = cache(self._split)

    def _preset(self, request: Request) -> Preset:
        if request.preset:
            return self.registry.get("presets", request.preset)
        kind, role = "cpu" if self.device.type == "cpu" else "gpu", "lends_on" if request.dataset else "default_on"
        preset = next((each for each in self.registry.all("presets") if getattr(each, role) == kind), None)
        if preset is None:
            raise InputError("No default preset is installed. Name one with --preset.")
        return replace(preset, n=None) if request.dataset else preset

    def _split(self, split: str, preprocessing: Preprocessing | None) -> ImageSet:
        return self.dataset.load(split, preprocessing)


def plan(request: Request) -> list["Experiment"]:
    """One experiment for each defense, seed and swept option."""
    require(bool(request.defense or request.model), "Name something to evaluate, with --defense or --model.")
    require(bool(request.model or not request.weights), "--weights needs a --model to load them into.")
    require(not (request.suite and request.attack), "Give either --suite or --attack, not both.")
    for flag in ("arch", "recipe", "epochs", "train-eps"):
        given = getattr(request, flag.replace("-", "_"))
        require(not (request.model and given), f"A --model is already trained. Leave out --{flag}.")
    workspace = Workspace(request)
    defenses = split_list(request.defense) or [""]
    if defenses == ["all"]:
        defenses = [kind.name for kind in workspace.registry.all("defenses") if kind.trains()]
    for name in filter(None, defenses):
        workspace.registry.get("defenses", name)
    seeds = split_list(request.seed)
    require(
        bool(seeds) and all(map(str.isdecimal, seeds)), f"Seeds are whole numbers, as in 0,1,2, not {request.seed!r}."
    )
    narrowed = [
        replace(request, defense=name, seed=seed, set=settings)
        for name in defenses
        for settings in _swept_settings(request, name, defenses, workspace.registry)
        for seed in seeds
    ]
    return [Experiment(single, workspace) for single in dict.fromkeys(narrowed)]


def _swept_settings(request: Request, defense: str, asked: list[str], registry: Registry) -> Iterator[tuple[str, ...]]:
    """Every combination of the values given to `--set`, less the options of other defenses."""
    axes = []
    for setting in request.set:
        key, equals, values = setting.rpartition("=")
        require(bool(equals and split_list(values)), f"Write --set as NAME.option=value, not {setting!r}.")
        owner = key.rpartition(".")[0]
        if owner in registry.entries("defenses") and owner != defense:
            require(owner in asked, f"--set {setting} has no effect, because --defense does not include {owner}.")
        else:
            axes.append([f"{key}={value}" for value in split_list(values)])
    return product(*axes)


class Experiment:
    """One model, trained or brought, with the images and attacks that it is to meet. Nothing loads until it is used."""

    def __init__(self, request: Request, workspace: Workspace | None = None) -> None:
        self.request, self.workspace = request, workspace or Workspace(request)
        self.registry, self.device, self.dataset = (
            self.workspace.registry,
            self.workspace.device,
            self.workspace.dataset,
        )
        self.seed = int(request.seed)
        pairs = dict(setting.rpartition("=")[::2] for setting in request.set)
        self._recipe_settings = {key[7:]: pairs.pop(key) for key in list(pairs) if key.startswith("recipe.")}
        require(not (request.model and self._recipe_settings), "A --model is already trained. Leave out --set recipe.*")
        self.settings = self.registry.group_settings(pairs, CONFIGURABLE_KINDS)
        self.suite = CUSTOM_SUITE if request.attack else request.suite or DEFAULT_SUITE
        self.searches: dict[str, Search] = self.registry.searches(self.suite, split_list(request.attack), self.settings)
        self.threats = sorted({self._threat(eps) for eps in split_list(request.eps) or [""]}, key=lambda each: each.eps)

    def _threat(self, eps: str) -> Threat:
        norm = Threat.parse(self.request.norm, 0).norm
        require(bool(eps) or norm in self.dataset.eps, f"{self.dataset.name} has no usual {norm} radius. Give --eps.")
        return Threat.parse(norm, eps or self.dataset.eps[norm])

    @property
    def title(self) -> str:
        seed = [f"seed {self.seed}"] if self.seed else []
        return " ".join(filter(None, [self.request.model, self.request.defense, *self.request.set, *seed]))

    @cached_property
    def wrapper(self) -> Defense | None:
        """The defense, if it only wraps."""
        name = self.request.defense
        if name and not self.registry.get("defenses", name).trains():
            return self.registry.configured("defenses", name, self.settings)
        require(not (name and self.request.model), f"{name} trains its own model. Leave out --model or --defense.")
        return None

    @cached_property
    def training(self) -> CachedTraining:
        request, preset = self.request, self.workspace.preset
        kind = Defense if self.wrapper else self.registry.get("defenses", request.defense)
        named = self._recipe(kind, request.recipe or preset.recipe)
        epochs = {} if request.epochs is None else {"epochs": request.epochs}
        recipe = configure(named, self._recipe_settings | epochs, "recipe")
        by_recipe = configure(kind(), recipe.options, kind.name)
        defense = configure(by_recipe, self.settings.get(kind.name, {}), kind.name)
        threat = self._threat(request.train_eps or (request.eps if len(self.threats) == 1 else ""))
        arch = request.arch or preset.arch_by_dataset.get(self.dataset.name, preset.arch)
        labels = {
            "options": changed_options(defense, by_recipe),
            "recipe": [named.name, *changed_options(recipe, named)],
        }
        return self._cached(self.title, defense, arch, recipe, threat, self.seed, labels)

    def _cached(
        self, title: str, defense: Defense, arch: str, recipe: Recipe, threat: Threat, seed: int, labels: dict[str, Any]
    ) -> CachedTraining:
        architecture, arguments = self.registry.architecture(arch)
        images = self.workspace.split("train", None)
        extra = read_npz(Path(recipe.extra).expanduser()) if recipe.extra else None
        if extra and (extra.shape != images.shape or extra.classes > images.classes):
            raise InputError(
                f"{recipe.extra} has images of shape {extra.shape} in {extra.classes} classes, "
                f"but {self.dataset.name} has {images.shape} in {images.classes}."
            )
        build = partial(architecture.build, images.shape, images.classes, *arguments)
        training = Training(title, defense, build, images, extra, self.dataset.augment, recipe, threat, seed)
        return CachedTraining(training, {"dataset": self.dataset.name, "arch": arch, **labels})

    def _recipe(self, kind: type[Defense], name: str | None) -> Recipe:
        recipes = {recipe.name: recipe for recipe in (*self.registry.all("recipes"), *kind.recipes)}
        name = name or kind.recipes[0].name
        if name not in recipes:
            raise unknown(f"recipe for {kind.name}", name, recipes)
        return recipes.get(f"{name}/{self.dataset.name}", recipes[name])

    def _open(self, spec: str, weights: str = "") -> Subject:
        return open_model(spec, weights, self.dataset.name, self.threats[-1], self.registry)

    def _trained(self, training: CachedTraining) -> Subject:
        return open_trained(training.obtain(self.device, self.registry.all("observers")), self.registry)

    @cached_property
    def subject(self) -> Subject:
        """The model. This is where training happens, unless it is cached."""
        request = self.request
        bare = self._open(request.model, request.weights) if request.model else self._trained(self.training)
        if not self.wrapper:
            return bare
        return bare.wrapped(self.wrapper, f"{bare.name}+{request.defense}" if request.model else request.defense)

    def surrogate_training(self, arch: str) -> CachedTraining:
        """A plainly trained network with a seed of its own, the same for every defense and radius."""
        preset = self.workspace.preset
        arch, recipe = preset.surrogates.get(arch, arch), self._recipe(Defense, preset.recipe)
        labels = {"options": [], "recipe": [recipe.name]}
        seed = derive_seed("surrogate") % 2**31
        return self._cached(f"surrogate {arch}", Defense(), arch, recipe, Threat("linf", 0.0), seed, labels)

    def surrogate(self, search: Search) -> Subject | None:
        if self.request.surrogate:
            return self._open(self.request.surrogate)
        return self._trained(self.surrogate_training(search.attack.surrogate)) if search.attack.surrogate else None

    @cached_property
    def _preprocessing(self) -> Preprocessing | None:
        return self.subject.preprocessing if self.request.model else None

    @cached_property
    def test_set(self) -> ImageSet:
        whole, n = self.workspace.split("test", self._preprocessing), self.request.n
        if n is not None and not 1 <= n <= len(whole):
            raise InputError(f"--n is {n}, but the test set of {self.dataset.name} has {len(whole)} images.")
        return whole.subset(torch.arange(n or min(self.workspace.default_n or len(whole), len(whole))))

    @cached_property
    def spare(self) -> ImageSet | None:
        """Images that are not scored: the training set, or failing that the rest of the test set."""
        try:
            return self.workspace.split("train", self._preprocessing)
        except InputError:
            whole, scored = self.workspace.split("test", self._preprocessing), len(self.test_set)
            return whole.subset(torch.arange(scored, len(whole))) if scored < len(whole) else None

    def bench(self, model: Any = None, **options: Any) -> Bench:
        """This experiment's model, or another, on its test images."""
        return Bench(
            self.subject.module if model is None else model,
            self.test_set,
            self.seed,
            self.device,
            batch_size=self.request.batch_size,
            views=self.registry.all("views"),
            spare=lambda: self.spare,
            **options,
        )

    def check(self) -> None:
        """Meet now every error that can be met without training, by putting an untrained twin on the bench."""
        if self.request.model:
            model = self.subject.module
        else:
            training = self.training.training
            with preserving_global_state(self.device):
                model = training.defense.wrap(training.build_network())
            model = self.wrapper.wrap(model) if self.wrapper else model
        bench = self.bench(model, speedups=())
        for search in self.searches.values():
            bench.target_of(search)
            if self.request.surrogate:
                bench.surrogate(self._open(self.request.surrogate).module)
            elif search.attack.surrogate:
                self._check_surrogate(search.attack.surrogate)

    def _check_surrogate(self, arch: str) -> None:
        try:
            self.surrogate_training(arch)
        except InputError as error:
            raise InputError(f"No {arch} can be trained to transfer from. Give a --surrogate. {error}") from None
