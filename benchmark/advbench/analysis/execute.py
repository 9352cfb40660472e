"""Carry out an analysis, on what a request names or on a model in memory.

The registry imports this package for the contract, so whatever imports the registry is imported here on first use.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from advbench.analysis.contract import Analysis
from advbench.analysis.findings import Findings
from advbench.analysis.specimen import Specimen
from advbench.data.image_set import ArrayImages
from advbench.errors import InputError
from advbench.hardware import pick_device
from advbench.identity import digest
from advbench.options import format_eps, require
from advbench.randomness import preserving_global_state, seed_everything
from advbench.records import RunFolder
from advbench.storage import slug
from advbench.threat import Threat

if TYPE_CHECKING:
    from pandas import DataFrame

    from advbench.runs.experiment import Experiment
    from advbench.runs.request import Request


def analyze(name: str, request: "Request") -> Findings:
    """Train or reuse each model, analyse it, and write a CSV and a PNG under `request.out`/analyses.

    Each model's run folders get a copy, which the site shows on their rows' pages.
    """
    import pandas as pd

    from advbench.runs.checks import check_output, check_writable, refuse_torchrun
    from advbench.runs.planning import plan

    refuse_torchrun()
    experiments, out = plan(request), Path(request.out).expanduser()
    groups: dict[Analysis, list[Specimen]] = {}
    shared = set.intersection(*(set(experiment.request.set) for experiment in experiments))
    for experiment in experiments:
        analysis = experiment.registry.configured("analyses", name, experiment.settings)
        _check_options(experiment, analysis)
        experiment.check()
        groups.setdefault(analysis, []).extend(
            _specimen(experiment, threat, analysis, shared) for threat in experiment.threats
        )
    for analysis, specimens in groups.items():
        analysis.check(specimens)
    check_output(experiments[0])
    check_writable(out / "analyses")
    tables = [table for analysis, specimens in groups.items() for table in _measure(analysis, specimens)]
    findings = Findings(analysis, pd.concat(tables, ignore_index=True))

    shares: dict[Path, list[DataFrame]] = {}
    for specimen, table in zip((each for group in groups.values() for each in group), tables, strict=True):
        for folder in _run_folders(specimen, out):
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
    norm: str = "linf",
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
    from advbench.registry import Registry
    from advbench.runs.experiment import DEFAULT_SUITE

    with torch.inference_mode(False):
        registry = Registry(plugins)
        settings = registry.group_settings(options or {}, kinds=("analyses", "attacks"))
        analysis = registry.configured("analyses", name, settings)
        specimen = Specimen(
            getattr(model, "__name__", type(model).__name__),
            Threat.parse(norm, eps),
            ArrayImages.checked(images, labels),
            seed,
            pick_device(device),
            experiment=None,
            spare=lambda: None,
            _model=lambda: model,
            _surrogate=lambda _search: surrogate,
            _searches=registry.searches(DEFAULT_SUITE, (), settings),
            _registry=registry,
            _bench_options={"batch_size": batch_size, "stand_ins": views},
        )
        analysis.check([specimen])
        return Findings(analysis, _measure(analysis, [specimen])[0])


def _check_options(experiment: "Experiment", analysis: Analysis) -> None:
    request, name = experiment.request, analysis.name
    require(analysis.takes_attacks or not (request.suite or request.attack), f"{name} takes no --suite or --attack.")
    require(request.executor == "local", "Analyses run on this machine only. Leave out --executor.")
    attacks = [search.attack.name for search in experiment.searches.values() if analysis.takes_attacks]
    for owner in experiment.settings.keys() - {name, request.defense, *attacks}:
        raise InputError(f"--set for {owner} has no effect, because the analysis {name} does not use {owner}.")


def _specimen(experiment: "Experiment", threat: Threat, analysis: Analysis, shared: set[str]) -> Specimen:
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
    return Specimen(
        " ".join(filter(None, words)),
        threat,
        images,
        experiment.seed,
        experiment.device,
        experiment,
        spare=lambda: experiment.spare,
        _model=lambda: experiment.subject.module,
        _surrogate=lambda search: (subject := experiment.surrogate(search)) and subject.module,
        _searches=experiment.searches,
        _registry=experiment.registry,
        _bench_options={"batch_size": request.batch_size},
    )


def _measure(analysis: Analysis, specimens: Sequence[Specimen]) -> list["DataFrame"]:
    import pandas as pd

    tables = []
    with preserving_global_state(specimens[0].device):
        seed_everything(specimens[0].seed, specimens[0].device)
        for specimen, rows in zip(specimens, analysis.measure_all(specimens), strict=True):
            dataset = specimen.experiment.dataset.name if specimen.experiment else "the images given"
            identity = {"model": specimen.title, "dataset": dataset, **asdict(specimen.threat), "seed": specimen.seed}
            tables.append(pd.DataFrame([{**identity, **row} for row in rows]))
    return tables


def _run_folders(specimen: Specimen, out: Path) -> set[Path]:
    """The folder that `run` would use for the same options, and those of the same model on another number of images."""
    from advbench.runs.recording import Recording

    assert specimen.experiment is not None
    recording = Recording(specimen.experiment, specimen.threat)
    wanted = {**recording.identity, "model_key": recording.subject.key}
    del wanted["n"]
    same = (run for run in RunFolder.all_in(out) if all(run.record.get(name) == wanted[name] for name in wanted))
    return {recording.folder.path, *(run.path for run in same)}
