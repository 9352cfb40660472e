"""The models that attacks are measured on: six public checkpoints, and six trained here with different losses."""

import argparse
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

import advbench
from advbench import Request
from advbench.base.storage import cache_folder
from advbench.runs.planning import plan

PLUGIN = (str(Path(__file__).with_name("bounded_loss.py")),)
PUBLIC = {
    "resnet2b": Request(dataset="cifar10", eps="2/255", n=1000),
    "resnet4b": Request(dataset="cifar10", eps="2/255", n=1000),
    "convex_mnist": Request(dataset="mnist", eps="0.1", n=1000),
    "lenet_pgd": Request(dataset="mnist", eps="0.3", n=250),
    "trades_mnist": Request(dataset="mnist", eps="0.3", n=100),
    "mnist_cnn_a_adv": Request(dataset="mnist", eps="0.3", n=1000),
}
_RESNET = Request(preset="small", arch="small-resnet", n=200, plugin=PLUGIN)
TRAINED = {
    "fashion-trades": Request("trades", preset="demo", n=500),
    "fashion-pgd-l2": Request("pgd_at", preset="demo", norm="l2", n=500),
    "resnet-bounded": replace(_RESNET, defense="bounded", epochs=4, set=("recipe.lr=0.03",)),
    # These three played no part in choosing the search's thresholds.
    "fashion-mart": Request("mart", preset="demo", n=500),
    "cnn-fbf": Request("fbf", preset="small", n=500),
    "cnn-trades-l2": Request(
        "trades", preset="small", norm="l2", epochs=3, n=500, set=("trades.steps=3", "trades.step_size=0.5")
    ),
}
UNDEFENDED = {
    f"cnn-normal{suffix}": Request("normal", preset="small", epochs=4, seed=str(seed), n=500)
    for seed, suffix in enumerate(("", "-1", "-2"))
}
RESNET_START = replace(_RESNET, defense="fbf", epochs=14, set=("recipe.lr=0.2",))


@dataclass
class Case:
    name: str
    model: torch.nn.Module
    images: torch.Tensor
    labels: torch.Tensor
    norm: str
    eps: float

    @property
    def arguments(self) -> tuple[nn.Module, Tensor, Tensor, str, float]:
        return self.model, self.images, self.labels, self.norm, self.eps

    def evaluate(self, model: Any = None, **options: Any) -> advbench.Report:
        device = self.images.device
        return advbench.evaluate(
            model or self.model, self.images, self.labels, self.eps, self.norm, device=device, **options
        )


def parser(description: str | None, default_cases: Iterable[str]) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument(
        "cases", nargs="*", default=list(default_cases), help="case names, or trained models' folders"
    )
    arguments.add_argument("--zoo", type=Path, help="the file whose functions load the public checkpoints")
    arguments.add_argument("--n", type=int, help="images, in place of each case's own count")
    arguments.add_argument("--device", default="")
    arguments.add_argument("--fresh", action="store_true", help="run the reference again, even if it is stored")
    return arguments


def _trained(name: str, request: Request) -> Path:
    """Kept by name, so that an edit to a defense does not discard the stored reference verdicts."""
    folder = cache_folder() / "perf" / name
    if not folder.exists():
        if request.defense == "bounded":
            request = replace(request, set=(*request.set, f"bounded.start={_trained('resnet-fbf', RESNET_START)}"))
        with TemporaryDirectory() as out:
            shutil.copytree(advbench.train(replace(request, out=out, n=None)).paths[0], folder)
    return folder


def load(name: str, options: argparse.Namespace) -> Case:
    if name in PUBLIC:
        if not options.zoo:
            raise SystemExit(f"{name} is a public checkpoint. Give --zoo FILE.py, with a function of that name.")
        request = replace(PUBLIC[name], model=f"{options.zoo}:{name}")
    elif made := (TRAINED | UNDEFENDED).get(name):
        request = Request(model=str(_trained(name, made)), norm=made.norm, n=made.n, plugin=PLUGIN)
    else:
        request = Request(model=name)
    (experiment,) = plan(replace(request, n=options.n or request.n, device=options.device))
    images, labels = experiment.test_set.batch(range(len(experiment.test_set)), experiment.device)
    threat = experiment.threats[0]
    return Case(Path(name).name, experiment.model.module.to(experiment.device), images, labels, threat.norm, threat.eps)


def print_line(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: object) -> None:
    print_line(*cells)
    print("|---" * len(cells) + "|")


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result
