"""Turn a request into experiments: one for each defense, seed and swept option."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from advbench.base.errors import require
from advbench.plugins.registry import Registry
from advbench.runs.experiment import Experiment
from advbench.runs.model_under_test import trained_folder
from advbench.runs.request import Request, split_list, split_setting
from advbench.runs.workspace import Workspace


def plan(request: Request, *, remote_gpus: bool = False) -> list[Experiment]:
    _refuse_nonsense(request)
    workspace = Workspace(request, remote_gpus=remote_gpus)
    defenses, seeds = _defenses(request, workspace.registry), _seeds(request)
    require(not request.name or len(defenses) == 1, "--name names one defense or model. Run the others separately.")
    taught = any(workspace.registry.get("defenses", name).needs_teacher for name in filter(None, defenses))
    require(taught or not request.teacher, "--teacher has no effect, because no defense here has needs_teacher = True.")
    narrowed = [
        replace(request, defense=name, seed=seed, set=settings)
        for name in defenses
        for settings in _swept_settings(request, name, defenses, workspace.registry)
        for seed in seeds
    ]
    return [Experiment(single, workspace) for single in narrowed]


def _refuse_nonsense(request: Request) -> None:
    require(bool(split_list(request.defense) or request.model), "Name something to evaluate: --defense or --model.")
    require(bool(request.model or request.init or not request.weights), "--weights needs a --model or an --init.")
    require(bool(request.weights or not request.weights_key), "--weights-key chooses a part of a --weights file.")
    require(bool(request.teacher or not request.teacher_weights), "--teacher-weights needs a --teacher.")
    require(not request.name or bool(request.name.strip()), "--name cannot be blank.")
    require(not (request.suite and request.attack), "Give either --suite or --attack, not both.")
    require(bool(split_list(request.attack) or not request.attack), "--attack names no attack.")
    require(request.batch_size is None or request.batch_size >= 1, "--batch-size must be at least 1.")
    for flag in (
        "recipe",
        "epochs",
        "train-eps",
        "init",
        "teacher",
        *([] if trained_folder(request.model) else ["arch"]),
    ):
        given = getattr(request, flag.replace("-", "_")) not in ("", None)
        require(not (request.model and given), f"A --model is already trained. Leave out --{flag}.")


def _defenses(request: Request, registry: Registry) -> list[str]:
    """`all` is every defense that trains, or with a --model every one that wraps."""
    names = split_list(request.defense)
    if names == ["all"]:
        names = [
            kind.name
            for kind in registry.all("defenses")
            if kind.trains() != bool(request.model) and (request.teacher or not kind.needs_teacher)
        ]
        require(bool(names), "--defense all finds no defense that applies. See `advbench list defenses`.")
    return [registry.get("defenses", name).name for name in names] or [""]


def _seeds(request: Request) -> list[str]:
    seeds = split_list(request.seed)
    valid = bool(seeds) and all(seed.isdecimal() and len(seed) < 19 for seed in seeds)
    require(valid, f"Seeds are whole numbers, as in 0,1,2, not {request.seed!r}.")
    return list(dict.fromkeys(str(int(seed)) for seed in seeds))


def _swept_settings(request: Request, defense: str, asked: list[str], registry: Registry) -> Iterator[tuple[str, ...]]:
    """Every combination of the values given to `--set`, less the options of the other defenses asked for."""
    axes: dict[str, list[str]] = {}
    for setting in request.set:
        key, values = split_setting(setting)
        owner, _, option = key.rpartition(".")
        require(key not in axes, f"--set names {key} twice. To run both values, write {key}=A,B.")
        if owner == defense or owner not in asked or option not in registry.options_of(owner, ["defenses"]):
            axes[key] = [f"{key}={value}" for value in split_list(values)]
    return product(*axes.values())
