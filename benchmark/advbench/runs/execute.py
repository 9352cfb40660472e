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
from advbench.leaderboard.boards import update_boards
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


def run(request: Request) -> Done:
    """Train or reuse each model, attack it, and update the boards under `request.out`."""
    refuse_torchrun()
    out = Path(request.out).expanduser()

    def work(executor: Executor, experiment: Experiment, done: Done) -> None:
        for threat in experiment.threats:
            outline = executor.outline(experiment, threat.eps)
            suite = complete(experiment, outline, partial(executor.attack, experiment, threat.eps))
            rows, paths = update_boards(out, experiment.dataset.name, threat.norm, threat.eps)
            done.paths += [path for board, path in paths.items() if board in ("", experiment.suite)]
            if (outline.path.name, suite) in rows:
                done.rows.append(rows[outline.path.name, suite])
            else:
                say(f"{experiment.title} is withdrawn. To list it again, delete {outline.path / 'withdrawn.json'}.")

    return _carry_out(request, check_for_attack, check_output, work)


def train(request: Request) -> Done:
    """Train or reuse each model, and put a copy under `request.out`/models, which `--model` accepts."""
    require(not request.model, "A --model is already trained. Give --defense.")
    if request.executor != "local":
        refuse_torchrun()
    models = Path(request.out).expanduser() / "models"

    def work(executor: Executor, experiment: Experiment, done: Done) -> None:
        cached = executor.train(experiment)
        copy_trained(cached, models / cached.name)
        done.paths.append(models / cached.name)

    return _carry_out(request, check_for_training, lambda _: check_writable(models), work)


@contextmanager
def _executor_for(request: Request) -> Iterator[Executor]:
    if request.executor not in EXECUTORS:
        raise unknown("executor", request.executor, EXECUTORS)
    with on_ray(request) if request.executor == "ray" else nullcontext(Executor()) as executor:
        yield executor


def _carry_out(
    request: Request,
    check: Callable[[Experiment], None],
    check_destination: Callable[[Experiment], None],
    work: Callable[[Executor, Experiment, Done], None],
) -> Done:
    with _executor_for(request) as executor:
        experiments = plan(request, remote_gpus=executor.remote_gpus)
        _announce(experiments[0], executor)
        parts = {experiment: Done() for experiment in experiments}
        for experiment, done in parts.items():
            try:
                check(experiment)
            except Exception as error:
                # A fault in the request stops everything. A fault in one defense's code stops that defense.
                if isinstance(error, InputError) and not isinstance(error, PluginError):
                    raise
                _fail(experiment, error, done)
        sound = [experiment for experiment, done in parts.items() if not done.failures]
        if sound:
            check_destination(sound[0])

        def attempt(experiment: Experiment) -> None:
            try:
                work(executor, experiment, parts[experiment])
            except Exception as error:
                _fail(experiment, error, parts[experiment])

        executor.each(attempt, sound)
    return _joined(list(parts.values()))


def _announce(experiment: Experiment, executor: Executor) -> None:
    request, preset = experiment.request, experiment.workspace.preset
    parts = [experiment.dataset.name, ", ".join(map(str, experiment.threats)), f"on {executor.describe(experiment)}"]
    if request.preset or (not request.dataset and experiment.workspace.dataset_spec == preset.dataset):
        parts.insert(0, f"Preset {preset.name}" + ("" if request.preset else " (the default on this device)"))
    elif not request.model:
        parts.append(f"defaults for the network and recipe from preset {preset.name}")
    say("; ".join(parts))


def _fail(experiment: Experiment, error: Exception, done: Done) -> None:
    done.failures[experiment.title] = error
    if isinstance(error, InputError | TrainingError | OSError):
        say(f"{experiment.title} failed. The rest carries on.")
    else:
        say(f"{experiment.title} failed. The rest carries on.\n{traceback.format_exc()}")


def _joined(parts: Sequence[Done]) -> Done:
    # Two spellings of one value, as in --set a.b=1,1.0, lead to one row.
    rows = {(row["run"], row["options"]): row for part in parts for row in part.rows}
    paths = dict.fromkeys(path for part in parts for path in part.paths)
    return Done(
        list(rows.values()), list(paths), {key: error for part in parts for key, error in part.failures.items()}
    )
