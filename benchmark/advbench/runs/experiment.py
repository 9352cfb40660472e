"""One model and one seed, with the images and attacks that they are to meet."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import nn

from advbench.base.digests import digest
from advbench.base.errors import InputError, require
from advbench.base.numbers import ANY_RADIUS
from advbench.base.randomness import repeatably
from advbench.data.corruptions import CorruptedImages
from advbench.data.image_set import ImageSet
from advbench.data.preprocessing import Preprocessing
from advbench.evaluation.attack import DEFAULT_SUITE, Search
from advbench.evaluation.evaluator import Evaluator
from advbench.models.fingerprint import code_digest
from advbench.models.guard import in_eval_mode
from advbench.plugins.registry import CONFIGURABLE_KINDS
from advbench.plugins.versions import edits_of
from advbench.runs.behaviour import Behaviour, behaviour_of
from advbench.runs.model_cache import CachedTraining
from advbench.runs.model_under_test import ModelSpec, ModelUnderTest, open_model, open_trained
from advbench.runs.request import Request, split_list, split_setting
from advbench.runs.trainings import defense_training, surrogate_training
from advbench.runs.workspace import Workspace
from advbench.threats.targeted import goal_from
from advbench.threats.threat import Threat
from advbench.training.defense import Defense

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
        self.corrupt = None if request.attack else self.registry.get("suites", self.suite).corrupt
        self._asked = sorted({self._threat(eps) for eps in split_list(request.eps)}, key=lambda each: each.eps)
        self.threats = self._tested_threats()
        self.goal = goal_from(request.reject_class, request.target or None)
        self._surrogate: Callable[[str], ModelUnderTest] = cache(self._open_surrogate)

    def _threat(self, eps: str) -> Threat:
        if not eps:
            norms = [kind.name for kind in self.registry.threat_kinds(self.request.norm)]
            for norm in set(norms).difference(self.dataset.eps):
                raise InputError(f"{self.dataset.name} has no usual {norm} radius. Give --eps.")
            eps = "+".join(repr(float(self.dataset.eps[norm])) for norm in norms)
        return self.registry.threat(self.request.norm, eps)

    def _tested_threats(self) -> list[Threat]:
        """Where no radius is tested, `--eps` only says which to train at."""
        request = self.request
        if self.corrupt or any(search.attack.minimal for search in self.searches.values()):
            is_single = len(self.registry.threat_kinds(request.norm)) == 1 and len(self._asked) < 2
            require(is_single, f"The {self.suite} suite takes one --norm, and at most one --eps to train at.")
            is_plain = not (request.target or request.eight_bit)
            require(is_plain or not self.corrupt, f"Leave out --target and --eight-bit: {self.suite} runs no attack.")
            return [self.registry.threat(request.norm, ANY_RADIUS, request.eight_bit)]
        threats = self._asked or [self._threat("")]
        require(
            len(threats) == 1 or len(threats[0].members) == 1, "A union takes one --eps. Run the others separately."
        )
        return [self.registry.threat(request.norm, each.record["eps"], request.eight_bit) for each in threats]

    @property
    def recorded_threats(self) -> list[Threat]:
        """Each gets a run, in this order. A union's members come before it."""
        return list(dict.fromkeys(each for threat in self.threats for each in (*threat.members, threat)))

    def test_of(self, threat: Threat) -> dict[str, Any]:
        """The norm and the radius that name a board. Rows of two boards cannot be ranked together."""
        target = self.goal.record.get("target")
        norm = self.suite if self.corrupt else threat.record["norm"]
        return threat.record | {"norm": norm if target is None else f"{norm}, target {target}"}

    @property
    def title(self) -> str:
        seed = [f"seed {self.seed}"] if self.seed else []
        named = [self.request.name] if self.request.name else [self.request.model, self.request.defense]
        return " ".join(filter(None, [*named, *self.request.set, *seed]))

    @cached_property
    def explicit_request(self) -> Request:
        """The request with the defaults that depend on the machine spelled out, so that it means the same on any."""
        workspace = self.workspace
        return replace(
            self.request, preset=workspace.preset.name, dataset=workspace.dataset_spec, n=len(self.test_images)
        )

    @cached_property
    def source_key(self) -> str:
        """A digest of what the model and its scores will come from. It can be had without training."""
        model = self.model.key if self.request.model else self.training.key
        code = code_digest(*filter(None, [self.wrapper]), *(search.attack for search in self.searches.values()))
        return digest(model, code, self.test_set.digest, edits_of(self.threats[0]))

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
        request = self.request
        kind = Defense if self.wrapper else self.registry.get("defenses", request.defense)
        only = len(self._asked) == 1 and not request.train_eps
        threat = self._asked[0] if only else self._threat(request.train_eps)
        return defense_training(self.workspace, request, self.title, kind, threat, self.settings, self._recipe_settings)

    def _open(self, given: ModelSpec, arch: str = "") -> ModelUnderTest:
        return open_model(given, self.dataset.name, self.threats[-1], self.registry, arch)

    def _trained(self, training: CachedTraining) -> ModelUnderTest:
        return open_trained(training.obtain(self.device, self.registry.all("observers")), self.registry)

    @cached_property
    def model(self) -> ModelUnderTest:
        """The model. This is where training happens, unless it is cached."""
        request = self.request
        bare = (
            self._open(request.model_spec(request.model), request.arch)
            if request.model
            else self._trained(self.training)
        )
        if not self.wrapper:
            return bare
        name = f"{bare.name}+{request.defense}" if request.model else request.defense
        return bare.within(self.wrapped(bare.module, bare.preprocessing), self.wrapper, name)

    @cached_property
    def behaviour(self) -> Behaviour:
        evaluator = cache(partial(self.evaluator, speedups=()))
        return behaviour_of(self.model, self.workspace.out, self.goal.record, evaluator)

    def wrapped(self, model: nn.Module, preprocessing: Preprocessing | None = None) -> nn.Module:
        """A model inside this experiment's wrapper, if it has one."""
        if self.wrapper:
            with repeatably():
                model = self.wrapper.wrap(model)
                if type(self.wrapper).prepare is not Defense.prepare:
                    self.wrapper.prepare(model, self.workspace.split("train", preprocessing))
        return in_eval_mode(model)

    def surrogate(self, search: Search) -> ModelUnderTest | None:
        if self.request.surrogate:
            return self._surrogate("")
        return self._surrogate(search.attack.surrogate) if search.attack.surrogate else None

    def _open_surrogate(self, arch: str) -> ModelUnderTest:
        return (
            self._trained(surrogate_training(self.workspace, arch))
            if arch
            else self._open(ModelSpec(self.request.surrogate))
        )

    @cached_property
    def _preprocessing(self) -> Preprocessing | None:
        return self.model.preprocessing if self.request.model else self.training.preprocessing

    @cached_property
    def test_set(self) -> ImageSet:
        """All that is scored."""
        images = self.test_images
        return CorruptedImages(images, self.corrupt(self.dataset.name, images)) if self.corrupt else images

    @cached_property
    def test_images(self) -> ImageSet:
        whole, n = self.workspace.split("test", self._preprocessing), self.request.n
        if n is not None and not 1 <= n <= len(whole):
            raise InputError(f"--n is {n}, but the test set of {self.dataset.name} has {len(whole)} images.")
        return whole.subset(torch.arange(n or min(self.workspace.default_n or len(whole), len(whole))))

    @cached_property
    def training_set(self) -> ImageSet | None:
        with suppress(InputError):
            return self.workspace.split("train", self._preprocessing)
        return None

    @cached_property
    def held_out(self) -> ImageSet | None:
        """Images that are not scored: the training set, or failing that the rest of the test set."""
        whole, scored = self.workspace.split("test", self._preprocessing), len(self.test_images)
        return self.training_set or (whole.subset(torch.arange(scored, len(whole))) if scored < len(whole) else None)

    def evaluator(self, model: Any = None, images: ImageSet | None = None, **options: Any) -> Evaluator:
        """This experiment's model, or another, on its test images or on others."""
        return Evaluator(
            self.model.module if model is None else model,
            images or self.test_set,
            self.seed,
            self.device,
            batch_size=self.request.batch_size,
            views=self.registry.all("views"),
            goal=self.goal,
            held_out=lambda: self.held_out,
            **options,
        )

    def check(self) -> Evaluator:
        """Meet the model's errors without training it, on an evaluator that holds an untrained twin."""
        if self.request.model:
            return self.evaluator(speedups=())
        self.training.check()
        training = self.training.training
        with repeatably():
            network = training.defense.wrap(training.build_network())
        return self.evaluator(self.wrapped(network), speedups=())
