"""One model and one seed, with the images and attacks that they are to meet."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from advbench.data.dataset import Preprocessing
from advbench.data.image_set import ImageSet
from advbench.data.npz import read_npz
from advbench.errors import InputError, unknown
from advbench.evaluation.attack import Search
from advbench.evaluation.bench import Bench
from advbench.identity import code_digest, digest
from advbench.options import changed_options, configure, require
from advbench.randomness import derive_seed
from advbench.registry import CONFIGURABLE_KINDS
from advbench.runs.model_cache import CachedTraining
from advbench.runs.request import Request, split_list, split_setting
from advbench.runs.subject import Subject, open_model, open_trained, repeatably
from advbench.runs.workspace import Workspace
from advbench.threat import Threat
from advbench.training.defense import Defense
from advbench.training.recipe import Recipe
from advbench.training.trainer import Training

DEFAULT_SUITE = "fast"
CUSTOM_SUITE = "custom"


class Experiment:
    """`request` names one defense, one seed and one value for each option. Nothing loads until it is used."""

    def __init__(self, request: Request, workspace: Workspace | None = None) -> None:
        self.request, self.workspace = request, workspace or Workspace(request)
        self.registry, self.device = self.workspace.registry, self.workspace.device
        self.dataset = self.workspace.dataset
        self.seed = int(request.seed)
        pairs = dict(map(split_setting, request.set))
        self._recipe_settings = {key[7:]: pairs.pop(key) for key in list(pairs) if key.startswith("recipe.")}
        require(not (request.model and self._recipe_settings), "A --model is already trained. Leave out --set recipe.*")
        self.settings = self.registry.group_settings(pairs, CONFIGURABLE_KINDS, also=["recipe"])
        self.suite = CUSTOM_SUITE if request.attack else request.suite or DEFAULT_SUITE
        self.searches: dict[str, Search] = self.registry.searches(self.suite, split_list(request.attack), self.settings)
        self.threats = sorted({self._threat(eps) for eps in split_list(request.eps) or [""]}, key=lambda each: each.eps)
        self._surrogate: Callable[[str], Subject] = cache(self._open_surrogate)

    def _threat(self, eps: str) -> Threat:
        norm = Threat.parse(self.request.norm, 0).norm
        require(bool(eps) or norm in self.dataset.eps, f"{self.dataset.name} has no usual {norm} radius. Give --eps.")
        return Threat.parse(norm, eps or self.dataset.eps[norm])

    @property
    def title(self) -> str:
        seed = [f"seed {self.seed}"] if self.seed else []
        return " ".join(filter(None, [self.request.model, self.request.defense, *self.request.set, *seed]))

    @cached_property
    def explicit_request(self) -> Request:
        """The request with the defaults that depend on the machine spelled out, so that it means the same on any."""
        workspace = self.workspace
        return replace(self.request, preset=workspace.preset.name, dataset=workspace.dataset_spec, n=len(self.test_set))

    @cached_property
    def source_key(self) -> str:
        """A digest of what the model and its scores will come from. It can be had without training."""
        model = self.subject.key if self.request.model else self.training.key
        code = code_digest(*filter(None, [self.wrapper]), *(search.attack for search in self.searches.values()))
        return digest(model, code, self.test_set.digest)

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
        defense = self.registry.with_settings(by_recipe, self.settings)
        threat = (
            self.threats[0] if len(self.threats) == 1 and not request.train_eps else self._threat(request.train_eps)
        )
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
        source = {"dataset": self.dataset.name, "dataset_path": str(self.dataset.path or ""), "arch": arch}
        return CachedTraining(training, source | labels)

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
        name = f"{bare.name}+{request.defense}" if request.model else request.defense
        return bare.within(self.wrapped(bare.module, bare.preprocessing), self.wrapper, name)

    def wrapped(self, model: nn.Module, preprocessing: Preprocessing | None = None) -> nn.Module:
        """A model inside this experiment's wrapper, if it has one."""
        if self.wrapper:
            with repeatably():
                model = self.wrapper.wrap(model)
                if type(self.wrapper).prepare is not Defense.prepare:
                    self.wrapper.prepare(model, self.workspace.split("train", preprocessing))
        return model.eval()

    def surrogate_training(self, arch: str) -> CachedTraining:
        """A plainly trained network with a seed of its own, the same for every defense and radius."""
        preset = self.workspace.preset
        arch, recipe = preset.surrogates.get(arch, arch), self._recipe(Defense, preset.recipe)
        labels = {"options": [], "recipe": [recipe.name]}
        seed = derive_seed("surrogate") % 2**31
        return self._cached(f"surrogate {arch}", Defense(), arch, recipe, Threat("linf", 0.0), seed, labels)

    def surrogate(self, search: Search) -> Subject | None:
        if self.request.surrogate:
            return self._surrogate("")
        return self._surrogate(search.attack.surrogate) if search.attack.surrogate else None

    def _open_surrogate(self, arch: str) -> Subject:
        return self._trained(self.surrogate_training(arch)) if arch else self._open(self.request.surrogate)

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

    def check(self) -> Bench:
        """Meet the model's errors without training it, on a bench that holds an untrained twin."""
        if self.request.model:
            return self.bench(speedups=())
        self.training.check()
        training = self.training.training
        with repeatably():
            network = training.defense.wrap(training.build_network())
        return self.bench(self.wrapped(network), speedups=())
