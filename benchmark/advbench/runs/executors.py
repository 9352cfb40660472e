"""Where the work that needs a model is done: in this process, or on a Ray cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Protocol

from advbench.errors import unknown
from advbench.runs.completion import Job, Outline
from advbench.runs.experiment import Experiment
from advbench.runs.recording import Recording
from advbench.runs.request import Request
from advbench.threat import Threat

EXECUTORS = ("local", "ray")


class Executor(Protocol):
    """`remote_gpus` is true if the work is done on GPUs that this process does not hold."""

    remote_gpus: bool

    def describe(self, experiment: Experiment) -> str:
        """Where the work will be done, for the first line."""

    def each(self, work: Callable[[Experiment], None], experiments: Sequence[Experiment]) -> None: ...

    def train(self, experiment: Experiment) -> Path: ...

    def outline(self, experiment: Experiment, threat: Threat) -> Outline: ...

    def attack(self, experiment: Experiment, threat: Threat, job: Job) -> None: ...


class InProcess:
    remote_gpus = False

    def __init__(self) -> None:
        # Only the latest is kept, because a recording holds copies of its model on the device.
        self.recording = lru_cache(1)(Recording.in_sweep)

    def describe(self, experiment: Experiment) -> str:
        return str(experiment.device)

    def each(self, work: Callable[[Experiment], None], experiments: Sequence[Experiment]) -> None:
        for experiment in experiments:
            work(experiment)

    def train(self, experiment: Experiment) -> Path:
        return experiment.training.obtain(experiment.device, experiment.registry.all("observers"))

    def outline(self, experiment: Experiment, threat: Threat) -> Outline:
        return self.recording(experiment, threat).outline()

    def attack(self, experiment: Experiment, threat: Threat, job: Job) -> None:
        self.recording(experiment, threat).attack(job)


@contextmanager
def executor_for(request: Request) -> Iterator[Executor]:
    if request.executor not in EXECUTORS:
        raise unknown("executor", request.executor, EXECUTORS)
    if request.executor == "local":
        yield InProcess()
        return
    from advbench.runs.cluster.driver import on_ray

    with on_ray(request) as executor:
        yield executor
