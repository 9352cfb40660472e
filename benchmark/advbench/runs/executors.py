"""Where the work that needs a model is done: in this process, or on a Ray cluster."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

from advbench.runs.completion import Job, Outline
from advbench.runs.experiment import Experiment
from advbench.runs.recording import Recording


class Executor:
    """Works in this process. `remote_gpus` is true for a subclass whose GPUs this process does not hold."""

    remote_gpus = False

    def __init__(self) -> None:
        # Only the latest is kept, because a recording holds copies of its model on the device.
        self.recording = lru_cache(1)(Recording.at)

    def describe(self, experiment: Experiment) -> str:
        """Where the work will be done, for the first line."""
        return str(experiment.device)

    def each(self, work: Callable[[Experiment], None], experiments: Sequence[Experiment]) -> None:
        for experiment in experiments:
            work(experiment)

    def train(self, experiment: Experiment) -> Path:
        return experiment.training.obtain(experiment.device, experiment.registry.all("observers"))

    def outline(self, experiment: Experiment, place: int) -> Outline:
        """`place` is one among the experiment's `recorded_threats`."""
        return self.recording(experiment, place).outline()

    def attack(self, experiment: Experiment, place: int, job: Job) -> None:
        self.recording(experiment, place).attack(job)
