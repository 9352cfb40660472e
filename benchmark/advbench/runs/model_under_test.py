"""The model under test, and what a row says about it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from advbench.base.digests import digest
from advbench.base.errors import InputError
from advbench.base.options import changed_options, configure
from advbench.base.randomness import repeatably
from advbench.data.preprocessing import Preprocessing
from advbench.models.fingerprint import code_digest, model_digest
from advbench.models.guard import in_eval_mode
from advbench.plugins.registry import Registry
from advbench.threats.threat import Threat
from advbench.training.checkpoint import is_trained, read_trained
from advbench.training.defense import Defense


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

    def __post_init__(self) -> None:
        # Taken before the model is ever called, since a call may change its attributes.
        object.__setattr__(self, "key", digest(model_digest(self.module), code_digest(*self.code)))

    def within(self, module: nn.Module, wrapper: Defense, name: str) -> "ModelUnderTest":
        """`module` is this model inside `wrapper`."""
        options = (*self.options, *changed_options(wrapper, type(wrapper)(), f"{wrapper.name}."))
        return replace(self, module=module, name=name, options=options, code=(*self.code, wrapper))


def trained_folder(spec: str) -> Path | None:
    """The checkpoint in a folder that `train` wrote, or in a run's folder."""
    path = Path(spec).expanduser()
    return next((folder for folder in (path, path / "model") if spec and is_trained(folder)), None)


def open_trained(folder: Path, registry: Registry) -> ModelUnderTest:
    weights, training = read_trained(folder)
    kind = Defense if training["defense"] == Defense.name else registry.get("defenses", training["defense"])
    defense = configure(kind(), training["defense_options"], kind.name)
    architecture, arguments = registry.architecture(training["arch"])
    with repeatably():
        module = defense.wrap(architecture.build(tuple(training["shape"]), training["classes"], *arguments))
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{folder} does not fit today's {kind.name} on {training['arch']}: {error}") from None
    code = (defense, architecture.build)
    return ModelUnderTest(
        module.eval(), kind.name, training["arch"], tuple(training["options"]), code, None, folder, training
    )


def open_model(spec: str, weights: str, dataset: str, threat: Threat, registry: Registry) -> ModelUnderTest:
    """The model that a `--model` or a `--surrogate` names."""
    if folder := trained_folder(spec):
        if weights:
            raise InputError(f"{spec} has its own weights. Leave out --weights.")
        return open_trained(folder, registry)
    loader = next((loader for loader in registry.all("loaders") if loader.accepts(spec)), None)
    if loader is None:
        forms = ", ".join(loader.name for loader in registry.all("loaders"))
        raise InputError(f"Cannot tell what model {spec!r} is. Give a folder that `train` wrote, or one of: {forms}.")
    with repeatably():
        loaded = loader.open(spec, dataset, threat, weights)
    options = (f"weights={weights}",) if weights else ()
    return ModelUnderTest(
        in_eval_mode(loaded.module), loaded.name, loaded.arch, options, tuple(loaded.code), loaded.preprocessing
    )
