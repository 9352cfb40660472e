"""Carry out a request. One experiment's failure does not stop the others."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from advbench.base.errors import InputError, PluginError, TrainingError, require, unknown
from advbench.base.progress import say
from advbench.leaderboard.boards import board_name, update_boards
from advbench.results.run_folder import RunFolder
from advbench.results.schema import Row, attacks_met
from advbench.runs.checks import check_for_attack, check_for_training, check_output, check_writable, refuse_torchrun
from advbench.runs.cluster.driver import on_ray
from advbench.runs.completion import complete
from advbench.runs.executors import Executor
from advbench.runs.experiment import Experiment
from advbench.runs.planning import plan
from advbench.runs.request import Request
from advbench.training.checkpoint import copy_trained

EXECUTORS = ("local", "ray")


@dataclass
class Done:
    """`rows` are this request's, `paths` the boards or model folders written, and `failures` is keyed by experiment."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    failures: dict[str, Exception] = field(default_factory=dict)


def run(request: Request | Sequence[Request]) -> Done:
    """Train or reuse each model, attack it, and update the boards under `request.out`."""
    refuse_torchrun()
    shown: dict[tuple[str, str], Row] = {}

    def work(executor: Executor, experiment: Experiment, done: Done) -> None:
        for place, threat in enumerate(experiment.recorded_threats):
            outline = executor.outline(experiment, place)
            suite = complete(experiment, outline, partial(executor.attack, experiment, place))
            rows, paths = update_boards(experiment.workspace.out, RunFolder(outline.path))
            test = experiment.test_of(threat)
            names = dict.fromkeys(
                board_name(experiment.dataset.name, **test, suite=each) for each in ("", experiment.suite)
            )
            done.paths += [paths[name] for name in names if name in paths]
            # This run's breaks may have lowered a row that is done already.
            for key in rows.keys() & list(shown):
                shown[key].update(rows[key])
            if threat not in experiment.threats:
                continue
            if (key := (outline.path.name, suite)) in rows:
                done.rows.append(shown.setdefault(key, rows[key]))
            else:
                say(f"{experiment.title} is withdrawn. To list it again, delete {outline.path / 'withdrawn.json'}.")

    return _carry_out(_listed(request), check_for_attack, check_output, work)


def train(request: Request | Sequence[Request]) -> Done:
    """Train or reuse each model, and put a copy under `request.out`/models, which `--model` accepts."""
    requests = [each for each in _listed(request) if not each.model]
    require(bool(requests), "A --model is already trained. Give --defense.")
    if requests[0].executor != "local":
        refuse_torchrun()

    def work(executor: Executor, experiment: Experiment, done: Done) -> None:
        cached, models = executor.train(experiment), experiment.workspace.out / "models"
        copy_trained(cached, models / cached.name)
        done.paths.append(models / cached.name)

    return _carry_out(requests, check_for_training, lambda each: check_writable(each.workspace.out / "models"), work)


def _listed(request: Request | Sequence[Request]) -> list[Request]:
    requests: list[Any] = list(request) if isinstance(request, list | tuple) else [request]
    is_sound = bool(requests) and all(isinstance(each, Request) for each in requests)
    require(is_sound, f"Give an advbench.Request or a list of them, as read_config returns, not {request!r}.")
    require(len({each.executor for each in requests}) == 1, "All the runs of one command need the same executor.")
    return requests


@contextmanager
def _executor_for(request: Request) -> Iterator[Executor]:
    if request.executor not in EXECUTORS:
        raise unknown("executor", request.executor, EXECUTORS)
    with on_ray(request) if request.executor == "ray" else nullcontext(Executor()) as executor:
        yield executor


def _carry_out(
    requests: Sequence[Request],
    check: Callable[[Experiment], None],
    check_destination: Callable[[Experiment], None],
    work: Callable[[Executor, Experiment, Done], None],
) -> Done:
    with _executor_for(requests[0]) as executor:
        plans = [plan(request, remote_gpus=executor.remote_gpus) for request in requests]
        for line in dict.fromkeys(_announcement(experiments[0], executor) for experiments in plans):
            say(line)
        parts = {experiment: Done() for experiments in plans for experiment in experiments}
        for experiment, done in parts.items():
            try:
                check(experiment)
            except Exception as error:
                # A fault in the request stops everything. A fault in one defense's code stops that defense.
                if isinstance(error, InputError) and not isinstance(error, PluginError):
                    raise
                _fail(experiment, error, done)
        sound = [experiment for experiment, done in parts.items() if not done.failures]
        for experiment in {each.workspace: each for each in sound}.values():
            check_destination(experiment)

        def attempt(experiment: Experiment) -> None:
            try:
                work(executor, experiment, parts[experiment])
            except Exception as error:
                _fail(experiment, error, parts[experiment])

        executor.each(attempt, sound)
    return _joined(list(parts.values()))


def _announcement(experiment: Experiment, executor: Executor) -> str:
    request, preset = experiment.request, experiment.workspace.preset
    parts = [
        experiment.dataset.name,
        experiment.suite if experiment.corrupt else ", ".join(map(str, experiment.threats)),
        f"on {executor.describe(experiment)}",
    ]
    if request.preset or (not request.dataset and experiment.workspace.dataset_spec == preset.dataset):
        parts.insert(0, f"Preset {preset.name}" + ("" if request.preset else " (the default on this device)"))
    elif not request.model:
        parts.append(f"defaults for the network and recipe from preset {preset.name}")
    return "; ".join(parts)


def _fail(experiment: Experiment, error: Exception, done: Done) -> None:
    done.failures[experiment.title] = error
    if isinstance(error, InputError | TrainingError | OSError):
        say(f"{experiment.title} failed. The rest carries on.")
    else:
        say(f"{experiment.title} failed. The rest carries on.\n{traceback.format_exc()}")


def _joined(parts: Sequence[Done]) -> Done:
    # Two spellings of one value, as in --set a.b=1,1.0, lead to one row.
    rows = {(row["run"], row["options"], row["suite"], *attacks_met(row)): row for part in parts for row in part.rows}
    paths = dict.fromkeys(path for part in parts for path in part.paths)
    return Done(
        list(rows.values()), list(paths), {key: error for part in parts for key, error in part.failures.items()}
    )
