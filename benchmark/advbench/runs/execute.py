"""Carry out a request. One experiment's failure does not stop the others."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from advbench.errors import InputError, TrainingError
from advbench.leaderboard.boards import check_boards, update_boards
from advbench.options import require
from advbench.progress import say
from advbench.runs.experiment import Experiment, plan
from advbench.runs.recording import Recording
from advbench.runs.request import Request
from advbench.training.checkpoint import copy_trained


@dataclass
class Done:
    """`rows` are this request's, `paths` the boards or model folders written, and `failures` is keyed by experiment."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    failures: dict[str, Exception] = field(default_factory=dict)


def _announce(experiment: Experiment) -> None:
    request, preset = experiment.request, experiment.workspace.preset
    parts = [experiment.dataset.name, ", ".join(map(str, experiment.threats)), f"on {experiment.device}"]
    if request.preset or not request.dataset:
        parts.insert(0, f"Preset {preset.name}" + ("" if request.preset else " (the default on this device)"))
    elif not request.model:
        parts.append(f"defaults for the network and recipe from preset {preset.name}")
    say("; ".join(parts))


def _each(experiments: Sequence[Experiment], done: Done, work: Callable[[Experiment], None]) -> Done:
    for experiment in experiments:
        try:
            work(experiment)
        except Exception as error:
            done.failures[experiment.title] = error
            if not isinstance(error, InputError | TrainingError | OSError):
                say(traceback.format_exc())
    done.paths = list(dict.fromkeys(done.paths))
    return done


def run(request: Request) -> Done:
    """Train or reuse each model, attack it, and update the boards under `request.out`."""
    experiments, done, out = plan(request), Done(), Path(request.out)
    _announce(experiments[0])
    for experiment in experiments:
        experiment.check()
    check_boards(out, experiments[0].dataset.name, experiments[0].threats)

    def work(experiment: Experiment) -> None:
        recording = None
        for threat in experiment.threats:
            recording = Recording(experiment, threat, recording)
            suite = recording.complete()
            rows, paths = update_boards(out, experiment.dataset.name, threat)
            done.rows += [rows[key]] if (key := (recording.folder.name, suite)) in rows else []
            done.paths += [path for board, path in paths.items() if board in ("", experiment.suite)]

    return _each(experiments, done, work)


def train(request: Request) -> Done:
    """Train or reuse each model, and put a copy under `request.out`/models, which `--model` accepts."""
    require(not request.model, "A --model is already trained. Give --defense.")
    experiments, done = plan(request), Done()
    _announce(experiments[0])
    for experiment in experiments:
        require(
            not experiment.wrapper, f"{experiment.request.defense} only wraps a model, so there is nothing to train."
        )
        experiment.check()

    def work(experiment: Experiment) -> None:
        cached = experiment.training.obtain(experiment.device, experiment.registry.all("observers"))
        copy_trained(cached, folder := Path(request.out) / "models" / cached.name)
        done.paths.append(folder)

    return _each(experiments, done, work)
