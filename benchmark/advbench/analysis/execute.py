"""Carry out an analysis, on what a request names or on a model in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from advbench.analysis.analyzed_model import AnalyzedModel
from advbench.analysis.findings import Findings
from advbench.base.digests import digest
from advbench.base.errors import InputError, require
from advbench.base.hardware import pick_device
from advbench.base.numbers import format_eps
from advbench.base.randomness import preserving_global_state, seed_everything
from advbench.base.storage import slug
from advbench.data.image_set import ArrayImages
from advbench.evaluation.attack import DEFAULT_SUITE
from advbench.evaluation.evaluator import Evaluator
from advbench.plugins.analysis import Analysis
from advbench.plugins.registry import Registry
from advbench.results.run_folder import RunFolder
from advbench.runs.checks import check_output, check_writable, refuse_torchrun
from advbench.runs.experiment import Experiment
from advbench.runs.planning import plan
from advbench.runs.recording import Recording
from advbench.runs.request import Request
from advbench.threats.threat import DEFAULT_NORM, Threat

if TYPE_CHECKING:
    from pandas import DataFrame


def analyze(name: str, request: Request) -> Findings:
    """Train or reuse each model, analyse it, and write a CSV and a PNG under `request.out`/analyses.

    Each model's run folders get a copy, which the site shows on their rows' pages.
    """
    import pandas as pd

    refuse_torchrun()
    experiments, out = plan(request), Path(request.out).expanduser()
    groups: dict[Analysis, list[AnalyzedModel]] = {}
    shared = set.intersection(*(set(experiment.request.set) for experiment in experiments))
    for experiment in experiments:
        analysis = experiment.registry.configured("analyses", name, experiment.settings)
        _check_options(experiment, analysis)
        experiment.check()
        groups.setdefault(analysis, []).extend(
            _analyzed(experiment, threat, analysis, shared) for threat in experiment.threats
        )
    for analysis, models in groups.items():
        analysis.check(models)
    check_output(experiments[0])
    check_writable(out / "analyses")
    tables = [table for analysis, models in groups.items() for table in _measure(analysis, models)]
    findings = Findings(analysis, pd.concat(tables, ignore_index=True))

    shares: dict[Path, list[DataFrame]] = {}
    for analyzed, table in zip((each for group in groups.values() for each in group), tables, strict=True):
        for folder in _run_folders(analyzed, out):
            shares.setdefault(folder / "analyses" / slug(name), []).append(table)
    key = digest(asdict(request.anywhere()))[:8]
    stem = out / "analyses" / f"{slug(name)}-{slug(Path(request.model).name or request.defense)}-{key}"
    whole = [path for path, share in shares.items() if analysis.compares or len(share) == len(tables)]
    findings.save(stem, *whole)
    findings.paths = [path for path in findings.paths if path.parent == stem.parent]
    for path in shares.keys() - whole:
        Findings(analysis, pd.concat(shares[path], ignore_index=True)).save(path)
    return findings


def analyze_model(
    name: str,
    model: Any,
    images: Any,
    labels: Any,
    eps: float | str = 8 / 255,
    norm: str = DEFAULT_NORM,
    seed: int = 0,
    *,
    options: Mapping[str, Any] | None = None,
    views: Mapping[str, Any] | None = None,
    surrogate: Any = None,
    plugins: Sequence[str | Path] = (),
    batch_size: int | None = None,
    device: str | torch.device | None = None,
) -> Findings:
    """Analyse a model in memory, on all the images given. The arguments are those of `evaluate`. Nothing is written."""

    with torch.inference_mode(False):
        registry = Registry(plugins)
        settings = registry.group_settings(options or {}, kinds=("analyses", "attacks"))
        analysis = registry.configured("analyses", name, settings)
        analyzed = AnalyzedModel(
            getattr(model, "__name__", type(model).__name__),
            registry.threat(norm, eps),
            ArrayImages.checked(images, labels),
            seed,
            device := pick_device(device),
            experiment=None,
            held_out=lambda: None,
            _model=lambda: model,
            _surrogate=lambda _search: surrogate,
            _searches=registry.searches(DEFAULT_SUITE, (), settings),
            _open=partial(
                Evaluator,
                seed=seed,
                device=device,
                batch_size=batch_size,
                views=registry.all("views"),
                given_views=views,
            ),
        )
        analysis.check([analyzed])
        return Findings(analysis, _measure(analysis, [analyzed])[0])


def _check_options(experiment: Experiment, analysis: Analysis) -> None:
    request, name = experiment.request, analysis.name
    require(analysis.takes_attacks or not (request.suite or request.attack), f"{name} takes no --suite or --attack.")
    require(request.executor == "local", "Analyses run on this machine only. Leave out --executor.")
    attacks = [search.attack.name for search in experiment.searches.values() if analysis.takes_attacks]
    for owner in experiment.settings.keys() - {name, request.defense, *attacks}:
        raise InputError(f"--set for {owner} has no effect, because the analysis {name} does not use {owner}.")


def _analyzed(experiment: Experiment, threat: Threat, analysis: Analysis, shared: set[str]) -> AnalyzedModel:
    """`shared` holds the settings of every experiment, which tell none apart and so stay out of titles."""
    request, images = experiment.request, experiment.test_set
    if request.n is None and analysis.default_n and len(images) > analysis.default_n:
        images = images.subset(torch.arange(analysis.default_n))
    words = [
        Path(request.model).name,
        request.defense,
        *(setting for setting in request.set if setting not in shared),
        f"eps={format_eps(threat.eps)}" if len(experiment.threats) > 1 else "",
        f"seed={experiment.seed}" if experiment.seed else "",
    ]
    return AnalyzedModel(
        " ".join(filter(None, words)),
        threat,
        images,
        experiment.seed,
        experiment.device,
        experiment,
        held_out=lambda: experiment.held_out,
        _model=lambda: experiment.model.module,
        _surrogate=lambda search: (found := experiment.surrogate(search)) and found.module,
        _searches=experiment.searches,
        _open=experiment.evaluator,
    )


def _measure(analysis: Analysis, models: Sequence[AnalyzedModel]) -> list["DataFrame"]:
    import pandas as pd

    tables = []
    with preserving_global_state(models[0].device):
        seed_everything(models[0].seed, models[0].device)
        for analyzed, rows in zip(models, analysis.measure_all(models), strict=True):
            dataset = analyzed.experiment.dataset.name if analyzed.experiment else "the images given"
            identity = {"model": analyzed.title, "dataset": dataset, **analyzed.threat.record, "seed": analyzed.seed}
            tables.append(pd.DataFrame([{**identity, **row} for row in rows]))
    return tables


def _run_folders(analyzed: AnalyzedModel, out: Path) -> set[Path]:
    """The folder that `run` would use for the same options, and those of the same model on another number of images."""

    assert analyzed.experiment is not None
    recording = Recording(analyzed.experiment, analyzed.threat)
    wanted = {**recording.identity, "model_key": analyzed.experiment.behaviour.key}
    del wanted["n"]
    same = (run for run in RunFolder.all_in(out) if all(run.record.get(name) == wanted[name] for name in wanted))
    return {recording.folder.path, *(run.path for run in same)}
