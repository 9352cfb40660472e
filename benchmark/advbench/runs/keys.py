"""What a run and each of its results are called. A name holds a digest of everything that the result depends on."""

from dataclasses import asdict
from typing import Any

from advbench.evaluation.attack import Search
from advbench.identity import code_digest, digest
from advbench.options import format_eps, option_values
from advbench.runs.experiment import Experiment
from advbench.storage import slug
from advbench.threat import Threat


def describe_run(experiment: Experiment, threat: Threat) -> dict[str, Any]:
    """The fields by which a reader of a board tells one run from another."""
    subject = experiment.subject
    recipe = list(subject.training.get("recipe", []))
    trained_at = Threat(**subject.training["threat"]) if subject.training else threat
    if trained_at != threat:
        norm = "" if trained_at.norm == threat.norm else f"{trained_at.norm}:"
        recipe.append(f"train_eps={norm}{format_eps(trained_at.eps)}")
    if subject.training.get("seed", experiment.seed) != experiment.seed:
        recipe.append(f"train_seed={subject.training['seed']}")
    return {
        "defense": subject.name,
        "options": " ".join(subject.options),
        "arch": subject.arch,
        "recipe": " ".join(recipe),
        "dataset": experiment.dataset.name,
        **asdict(threat),
        "seed": experiment.seed,
        "n": len(experiment.test_set),
    }


def name_result(experiment: Experiment, run_key: str, search: Search, started_from: str | None) -> str:
    """`started_from` names the result at a smaller radius whose images this one starts with."""
    attack, surrogate, modules = search.attack, experiment.surrogate(search), list(experiment.subject.module.modules())
    views = [view for view in experiment.registry.all("views") if any(isinstance(each, view.of) for each in modules)]
    spare = experiment.spare if attack.needs_spare else None
    key = digest(
        run_key,
        [search.name, attack.version, code_digest(attack), option_values(attack)],
        [[(view.name, view.searched) for view in views], code_digest(*(view.build for view in views))],
        [surrogate and surrogate.key, spare and spare.digest, started_from],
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
