"""The model under test, and what a row says about it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from advbench.base.digests import digest, tensor_digest
from advbench.base.errors import InputError, require
from advbench.base.options import changed_options, configure
from advbench.base.randomness import repeatably
from advbench.base.storage import cache_folder, read_record, slug
from advbench.data.preprocessing import Preprocessing
from advbench.models.fingerprint import code_digest, model_digest
from advbench.models.guard import in_eval_mode
from advbench.models.normalisation import Normalised
from advbench.models.weights import choosing_weights
from advbench.plugins.registry import Registry
from advbench.runs.networks import is_in_file, network_builder, started_from
from advbench.threats.threat import Threat
from advbench.training.checkpoint import DESCRIPTION, is_trained, read_trained
from advbench.training.defense import Defense
from advbench.training.network import Network


@dataclass(frozen=True)
class ModelUnderTest:
    """`folder` and `training` are the checkpoint and its description, for a model that advbench trained."""

    module: nn.Module
    name: str
    arch: str
    options: tuple[str, ...] = ()
    code: tuple[Any, ...] = ()
    preprocessing: Preprocessing | None = None
    folder: Path | None = None
    training: dict[str, Any] = field(default_factory=dict)
    key: str = field(init=False)
    """A digest of its weights, attributes and code. It only hints at what the model does: behaviour.py decides."""
    weights: str = field(init=False)

    def __post_init__(self) -> None:
        # Taken before the model is ever called, since a call may change its attributes.
        object.__setattr__(self, "key", digest(model_digest(self.module), code_digest(*self.code, installed=False)))
        object.__setattr__(self, "weights", tensor_digest(self.module.state_dict()))

    def within(self, module: nn.Module, wrapper: Defense, name: str) -> "ModelUnderTest":
        """`module` is this model inside `wrapper`."""
        options = (*self.options, *changed_options(wrapper, type(wrapper)(), f"{wrapper.name}."))
        return replace(self, module=module, name=name, options=options, code=(*self.code, wrapper))


def trained_folder(spec: str) -> Path | None:
    """The checkpoint in a folder that `train` wrote, or in a run's folder."""
    path = Path(spec).expanduser()
    return next((folder for folder in (path, path / "model") if spec and is_trained(folder)), None)


@dataclass(frozen=True)
class ModelSpec:
    """A `--model`, `--init`, `--teacher` or `--surrogate`, with the options that go with it."""

    spec: str
    weights: str = ""
    weights_key: str = ""
    normalize: str = ""

    @property
    def options(self) -> tuple[str, ...]:
        return tuple(f"{name}={value}" for name, value in asdict(self).items() if value and name != "spec")


def _builder_on_record(folder: Path, training: dict[str, Any], registry: Registry, arch: str) -> Callable[[], Network]:
    """A checkpoint may be a stranger's, so what it names is loaded only if it was trained here or the user names it."""
    init, shape, classes = training.get("init"), tuple(training["shape"]), training["classes"]
    needed = init["spec"] if init else training["arch"] if is_in_file(training["arch"]) else ""
    cached = cache_folder() / f"{slug(training['defense'])}-{slug(str(training.get('key')))}" / DESCRIPTION
    if needed and not arch and not (cached.is_file() and read_record(cached) == training):
        raise InputError(
            f"{folder} was built on {needed!r}. Nothing is loaded merely because a record names it: "
            "give your own copy as --arch."
        )
    needed = needed and (arch or needed)
    if not init:
        return network_builder(needed or training["arch"], training.get("normalize", ""), registry, shape, classes)
    # The first weights are about to be replaced, so their file may be gone.
    start = ModelSpec(
        **init | {"spec": needed} | ({} if Path(init["weights"]).is_file() else {"weights": "", "weights_key": ""})
    )
    threat = registry.threat(**training["threat"])
    return partial(started_from, open_model(start, training["dataset"], threat, registry).module, shape, classes)


def open_trained(folder: Path, registry: Registry, arch: str = "") -> ModelUnderTest:
    weights, training = read_trained(folder)
    kind = Defense if training["defense"] == Defense.name else registry.get("defenses", training["defense"])
    defense = configure(kind(), training["defense_options"], kind.name)
    build: Any = _builder_on_record(folder, training, registry, arch)
    with repeatably():
        module = defense.wrap(build())
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{folder} does not fit today's {kind.name} on {training['arch']}: {error}") from None
    form = training.get("preprocessing")
    preprocessing = Preprocessing(**form | {"size": tuple(form["size"])}) if form else None
    code, options = (defense, build.func), tuple(training["options"])
    return ModelUnderTest(module.eval(), kind.name, training["arch"], options, code, preprocessing, folder, training)


def open_model(given: ModelSpec, dataset: str, threat: Threat, registry: Registry, arch: str = "") -> ModelUnderTest:
    spec = given.spec
    if folder := trained_folder(spec):
        require(
            not given.options, f"{spec} has its own weights and normalisation. Leave out --weights and --normalize."
        )
        return open_trained(folder, registry, arch)
    loader = next((loader for loader in registry.all("loaders") if loader.accepts(spec)), None)
    if loader is None:
        forms = ", ".join(loader.name for loader in registry.all("loaders"))
        raise InputError(f"Cannot tell what model {spec!r} is. Give a folder that `train` wrote, or one of: {forms}.")
    with repeatably(), choosing_weights(given.weights_key):
        loaded = loader.open(spec, dataset, threat, given.weights)
    require(not (given.normalize and loaded.normalises), f"{spec} normalises its own input. Leave out --normalize.")
    module = Normalised(loaded.module, given.normalize) if given.normalize else loaded.module
    return ModelUnderTest(
        in_eval_mode(module), loaded.name, loaded.arch, given.options, tuple(loaded.code), loaded.preprocessing
    )
