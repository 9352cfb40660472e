"""Spread experiments and chunks over Ray's workers. A thread for each experiment sends its tasks and waits."""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from advbench.base.errors import InputError, TrainingError, require
from advbench.base.storage import cache_folder, data_folder
from advbench.runs.cluster.connection import connected
from advbench.runs.cluster.parcel import Parcel
from advbench.runs.cluster.worker import Setting, perform
from advbench.runs.completion import Job, Outline
from advbench.runs.executors import Executor
from advbench.runs.experiment import Experiment
from advbench.runs.request import Request

RETRIES = 3
MOST_THREADS = 256


class _Stopped(BaseException):
    """Ends a waiting thread after Ctrl-C, without counting as its experiment's failure."""


@contextmanager
def on_ray(request: Request) -> Iterator["OnRay"]:
    require(request.device in ("", "cpu", "cuda"), "Ray picks each task's GPU. Give --device cpu or cuda, or neither.")
    with connected() as ray:
        yield OnRay(ray, request.device)


def demands(resources: dict[str, float], device: str) -> tuple[dict[str, int], int]:
    """What one task asks of a cluster with these resources, and how many tasks it can run at once."""
    if device == "cuda" or (device != "cpu" and resources.get("GPU")):
        require(bool(resources.get("GPU")), "The Ray cluster has no GPU. Leave out --device cuda.")
        return {"num_cpus": 1, "num_gpus": 1}, int(resources["GPU"])
    return {"num_cpus": 1}, max(1, int(resources.get("CPU", 1)))


class OnRay(Executor):
    def __init__(self, ray: Any, device: str) -> None:
        wanted, self._slots = demands(ray.cluster_resources(), device)
        self.remote_gpus = "num_gpus" in wanted
        self._ray, self._task = ray, ray.remote(max_retries=RETRIES, **wanted)(perform)
        self._stopping = threading.Event()
        self._orders: dict[Experiment, tuple[Setting, Request, str]] = {}

    def describe(self, experiment: Experiment) -> str:
        return f"Ray, with {self._slots} {'GPU' if self.remote_gpus else 'CPU'}{'s' * (self._slots > 1)}"

    def each(self, work: Callable[[Experiment], None], experiments: Sequence[Experiment]) -> None:
        if not experiments:
            return
        settings = {each.workspace: _setting(each) for each in experiments}
        device = "cuda" if self.remote_gpus else "cpu"
        self._orders = {
            each: (settings[each.workspace], replace(each.explicit_request, device=device), each.source_key)
            for each in experiments
        }
        with ThreadPoolExecutor(MOST_THREADS) as threads:
            try:
                list(threads.map(work, experiments))
            except BaseException:
                self._stopping.set()
                raise

    def train(self, experiment: Experiment) -> Path:
        return self._gather(experiment, "train", [()])[0]

    def outline(self, experiment: Experiment, place: int) -> Outline:
        return self._gather(experiment, "outline", [(place,)])[0]

    def attack(self, experiment: Experiment, place: int, job: Job) -> None:
        # One share for each worker, not one task for each chunk: Ray starts a new process for every task on a GPU.
        chunks, count = list(job.rounds.items()), min(self._slots, len(job.rounds))
        shares = [chunks[each * len(chunks) // count : (each + 1) * len(chunks) // count] for each in range(count)]
        self._gather(experiment, "attack", [(place, replace(job, rounds=dict(share))) for share in shares])

    def _gather(self, experiment: Experiment, step: str, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        tasks = [self._task.remote(*self._orders[experiment], step, *arguments) for arguments in calls]
        # All of them, even if one fails: the caller's lock must outlast every task that writes under it.
        while self._ray.wait(tasks, num_returns=len(tasks), timeout=0.5)[1]:
            if self._stopping.is_set():
                for task in tasks:
                    self._ray.cancel(task, force=True)
                raise _Stopped
        try:
            return self._ray.get(tasks)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError | TrainingError | OSError):
                raise error.cause from None
            raise


def _setting(experiment: Experiment) -> Setting:
    folders = {"ADVBENCH_CACHE": str(cache_folder().resolve()), "ADVBENCH_DATA": str(data_folder().resolve())}
    parcels = [Parcel.of(module) for module in experiment.registry.files]
    return Setting(uuid.uuid4().hex, Path.cwd(), tuple(folders.items()), tuple(parcels))
