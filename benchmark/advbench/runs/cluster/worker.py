"""What a Ray task does: rebuild the driver's experiment from its request, and do one piece of the work on it."""

import os
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from advbench.base.errors import InputError
from advbench.runs.cluster.parcel import Parcel
from advbench.runs.completion import Job
from advbench.runs.executors import Executor
from advbench.runs.experiment import Experiment
from advbench.runs.request import Request
from advbench.runs.workspace import Workspace

_SHARE_IT = "Ray's workers need the current folder, --out and ADVBENCH_CACHE on a file system that all of them share."
_IN_PROCESS = Executor()


@dataclass(frozen=True)
class Setting:
    """What is the same for every task of one command. `folders` holds the values of ADVBENCH_CACHE and _DATA."""

    token: str
    directory: Path
    folders: tuple[tuple[str, str], ...]
    parcels: tuple[Parcel, ...]

    def __hash__(self) -> int:
        return hash(self.token)


def perform(setting: Setting, request: Request, code: str, step: str, *arguments: Any) -> Any:
    """Call the method `step` of an in-process executor. `code` is the driver's key for the model to be worked on."""
    experiment = _experiment(setting, request)
    if experiment.source_key != code:
        raise InputError(
            f"A Ray worker has other code or data for {experiment.title} than this machine. Install the same "
            "versions everywhere, and edit nothing while the run lasts."
        )
    if step == "attack":
        _check_job(experiment, *arguments)
    return getattr(_IN_PROCESS, step)(experiment, *arguments)


def _check_job(experiment: Experiment, place: int, job: Job) -> None:
    if _IN_PROCESS.recording(experiment, place).result_name(experiment.searches[job.column]) != job.result:
        raise InputError(f"Two Ray workers disagree on {experiment.title}'s weights or on {job.column}. {_SHARE_IT}")


@lru_cache(1)
def _workspace(setting: Setting, request: Request) -> Workspace:
    for folder in (setting.directory, setting.directory / Path(request.out).expanduser()):
        if not folder.is_dir():
            raise InputError(f"A Ray worker cannot see {folder}. {_SHARE_IT}")
    os.chdir(setting.directory)
    os.environ.update(setting.folders)
    return Workspace(replace(request, plugin=tuple(str(parcel.unpacked()) for parcel in setting.parcels)))


@lru_cache(1)
def _experiment(setting: Setting, request: Request) -> Experiment:
    return Experiment(request, _workspace(setting, replace(request, defense="", seed="0", set=())))
