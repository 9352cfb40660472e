"""What a run and each of its results are called. A name holds a digest of everything that the result depends on."""

from typing import Any

from advbench.base.digests import digest
from advbench.base.numbers import format_eps
from advbench.base.options import option_values
from advbench.base.storage import slug
from advbench.evaluation.attack import Search
from advbench.models.fingerprint import code_digest
from advbench.plugins.versions import edits_of
from advbench.results.run_folder import RunFolder
from advbench.runs.behaviour import code_key_of
from advbench.runs.experiment import Experiment
from advbench.threats.threat import Threat


def describe_run(experiment: Experiment, threat: Threat) -> dict[str, Any]:
    """The fields by which a reader of a board tells one run from another."""
    model = experiment.model
    recipe = list(model.training.get("recipe", []))
    tested = {"norm": threat.norm, "eps": threat.record["eps"]}
    if (trained_at := model.training.get("threat", tested)) != tested:
        norm = "" if trained_at["norm"] == threat.norm else f"{trained_at['norm']}:"
        recipe.append(f"train_eps={norm}{format_eps(trained_at['eps'])}")
    if model.training.get("seed", experiment.seed) != experiment.seed:
        recipe.append(f"train_seed={model.training['seed']}")
    return {
        "defense": experiment.request.name or model.name,
        "options": " ".join(
            [*model.options, *(f"{name}={value}" for name, value in experiment.goal.record.items() if name != "target")]
        ),
        "arch": model.arch,
        "recipe": " ".join(recipe),
        "dataset": experiment.dataset.name,
        **experiment.test_of(threat),
        "seed": experiment.seed,
        "n": len(experiment.test_set),
    }


def name_result(experiment: Experiment, run: RunFolder, run_key: str, search: Search, started_from: str | None) -> str:
    """`started_from` names the result at a smaller radius whose images this one starts with."""
    attack, surrogate, modules = search.attack, experiment.surrogate(search), list(experiment.model.module.modules())
    views = [view for view in experiment.registry.all("views") if any(isinstance(each, view.of) for each in modules)]
    held_out = experiment.held_out if attack.needs_spare else None
    key = digest(
        run_key,
        [search.name, attack.version, *edits_of(attack), option_values(attack)],
        [[(view.name, view.searched) for view in views], code_digest(*(view.build for view in views))],
        [surrogate and surrogate.key, held_out and held_out.digest, started_from],
        # Edited code that gives the same outputs may have other gradients, so it is attacked again.
        *{experiment.model.key} - {code_key_of(run)},
    )
    return f"{slug(search.name)}-{key[:12]}"


def search_options(experiment: Experiment, search: Search) -> list[str]:
    """What sets this search apart from the one that its column is named after."""
    surrogate, spec = experiment.surrogate(search), experiment.request.surrogate
    if spec:
        return [*search.options, f"surrogate={spec}"]
    if surrogate and surrogate.arch != search.attack.surrogate:
        return [*search.options, f"{search.attack.name}.surrogate={surrogate.arch}"]
    return search.options
