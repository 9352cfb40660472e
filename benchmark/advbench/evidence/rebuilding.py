"""Put a run's model and test images together again."""

import re
import shlex
from typing import Any

from advbench.base.digests import digest
from advbench.base.errors import InputError
from advbench.base.numbers import EIGHT_BIT
from advbench.base.storage import read_record
from advbench.evidence.consent import Consent
from advbench.plugins.registry import Registry
from advbench.results.run_folder import IDENTIFYING_FIELDS, RunFolder
from advbench.runs.experiment import Experiment
from advbench.runs.model_under_test import trained_folder
from advbench.runs.request import Request, split_setting
from advbench.threats.threat import DEFAULT_NORM
from advbench.training.checkpoint import DESCRIPTION, is_trained


def rebuild(run: RunFolder, consent: Consent) -> Experiment:
    """Only installed plugins, the run's own checkpoint and what `consent` names are loaded. Nothing is trained."""
    record, asked = run.record, run.record["request"]

    def allowed(given: Any, field: str) -> Any:
        return given or (asked.get(field) if consent.trust else None) or ""

    plugins = tuple(map(str, allowed(consent.plugins, "plugin")))
    registry = Registry(plugins)
    own = str(run.model_path) if is_trained(run.model_path) else ""
    model = consent.model or own or str(allowed("", "model"))
    weights = consent.weights or ("" if own else allowed("", "weights"))
    named = str(asked.get("dataset") or record["dataset"])
    dataset = allowed(consent.dataset, "dataset") or (named if named in registry.entries("datasets") else "")
    defense = str(asked.get("defense") or "")
    norm, *limits = record["norm"].split(", ")
    suite, norm = (norm, DEFAULT_NORM) if record.get("corruptions") else ("", norm)
    known = set(norm.split("+")) <= set(registry.entries("threats")) and (
        not defense or defense in registry.entries("defenses")
    )
    lacking = {
        "model": not model,
        "weights": asked.get("weights") and not (weights or own or consent.model),
        "dataset": not dataset,
        "plugin": asked.get("plugin") and not plugins and not known,
    }
    if any(lacking.values()):
        raise _needs(run, [field for field, lacks in lacking.items() if lacks])
    wrapper = defense if defense and not registry.get("defenses", defense).trains() else ""
    settings = [text for text in map(str, asked.get("set", ())) if split_setting(text)[0].rpartition(".")[0] == wrapper]
    request = Request(
        defense=wrapper,
        model=model,
        weights=str(weights),
        weights_key=asked.get("weights_key") if weights else "",
        normalize="" if trained_folder(model) else asked.get("normalize"),
        arch=consent.arch or (_built_on(run) if consent.trust and own else ""),
        reject_class=asked.get("reject_class"),
        dataset=str(dataset),
        target=(record.get("goal") or {}).get("target", ""),
        eight_bit=EIGHT_BIT.removeprefix(", ") in limits,
        suite=suite,
        norm=norm,
        eps="" if suite else str(record["eps"]),
        n=asked["n"] if suite else record["n"],
        seed=str(record["seed"]),
        set=tuple(settings),
        plugin=plugins,
        device=consent.device,
        batch_size=consent.batch_size,
    )
    experiment = Experiment(request)
    try:
        experiment.model  # noqa: B018
    except InputError as error:
        if asked.get("plugin") and not plugins:
            raise InputError(f"{error} {_needs(run, ['plugin'])}") from None
        raise
    return experiment


def _built_on(run: RunFolder) -> str:
    training = read_record(run.model_path / DESCRIPTION)
    return str((training.get("init") or {}).get("spec") or training["arch"])


def _needs(run: RunFolder, fields: list[str]) -> InputError:
    asked, words = run.record["request"], []
    if "model" in fields and not asked.get("model"):
        return InputError(
            f"{run.model_path} is missing. Get the whole run folder, or give the trained model's folder as --model."
        )
    for field in fields:
        values = asked.get(field) or run.record.get(field)
        words += [
            word for value in (values if isinstance(values, list) else [values]) for word in (f"--{field}", value)
        ]
    # The repr of each word keeps a stranger's control characters off the terminal.
    flags = shlex.join(repr(str(word))[1:-1] for word in words)
    return InputError(
        f"{run.name} was run with {flags}. Nothing is loaded merely because a record names it: "
        "give your own copy with the same option, or --trust if the record is yours."
    )


def differences(run: RunFolder, experiment: Experiment) -> list[str]:
    """How the rebuilt model and data differ from those on record."""
    record, module, test_set = run.record, experiment.model.module, experiment.test_set
    found = []
    identity = {name: record[name] for name in IDENTIFYING_FIELDS}
    edits = filter(None, [record.get("threat_key")])
    key = digest(identity, record["model_key"], record["images"], record["judge"].get("version"), *edits)[:12]
    if re.search(r"-[0-9a-f]{12}$", run.name) and not run.name.endswith(key):
        found.append("run.json was edited: its defense, data, threat or seed is not what the run's name was made from.")
    if (weights := experiment.model.weights) != record.get("weights"):
        found.append(f"The weights have digest {weights}, but the run was made with {record.get('weights')}.")
    elif (count := sum(weight.numel() for weight in module.parameters())) != record["parameters"]:
        found.append(f"The model has {count:,} parameters, but the record says {record['parameters']:,}.")
    if test_set.digest != record["images"]:
        found.append(f"The test images have digest {test_set.digest}, but the run was made on {record['images']}.")
    elif test_set.labels.tolist() != record["labels"]:
        found.append("The labels in run.json are not those of the data set.")
    return found
