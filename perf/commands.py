"""Time every command and its Python call, on small and large inputs.

    python perf/commands.py --model models/pgd_at-KEY --imagenet FOLDER

`--model` is a CIFAR-10 model that `train` wrote, and `--imagenet` a folder of ImageNet's classes. A command's time
includes starting Python and importing its libraries. A call's does not.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import advbench
from advbench.leaderboard.boards import update_all_boards
from advbench.runs.planning import plan
from cases import print_header, print_line, timed

Steps = dict[str, tuple[list[Any], Callable[[], Any]]]
Timings = Iterator[tuple[str, float, float]]
MADE_UP_RUNS = Path(__file__).parents[1] / "tests" / "helpers" / "made_up_runs.py"


def command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "advbench", *map(str, words)], check=True, capture_output=True)


def on_boards(name: str, other: str, out: Path, folder: Path) -> Steps:
    """The commands that need only records, each with its call."""
    return {
        "compare": (["compare", name, other], partial(advbench.compare, name, other, out)),
        "publish": (["publish", "--to", folder / "site"], partial(advbench.publish, out=out, to=folder / "site2")),
        "merge": (["merge", out, "--out", folder / "merged"], partial(advbench.merge, [out], out=folder / "merged2")),
        "withdraw": (["withdraw", name], partial(advbench.withdraw, other, out=out)),
    }


def both_ways(steps: Steps, out: Path) -> Timings:
    for step, (words, call) in steps.items():
        by_command = partial(command, *words, *([] if "--out" in words else ["--out", out]))
        yield step, timed(by_command)[0], timed(call)[0]


def with_model(settings: dict[str, Any], folder: Path) -> Timings:
    out, request = folder / "out", advbench.Request(**settings, out=str(folder / "out"))
    words = [word for name, value in settings.items() for word in (f"--{name}", value)]
    (experiment,) = plan(request)
    model, eps = experiment.model.module, experiment.threats[0].eps
    images, labels = experiment.test_set.batch(range(len(experiment.test_set)))
    np.save(folder / "images.npy", images.numpy())
    yield from both_ways({"run": (["run", *words], partial(advbench.evaluate, model, images, labels, eps))}, out)
    (name,) = (run.name for run in (out / "runs").glob("[!.]*"))
    (other,) = advbench.run(advbench.Request(**settings, attack="noise", seed="1", out=str(out))).rows
    steps: Steps = {
        "run, repeated": (["run", *words], partial(advbench.run, request)),
        "verify": (["verify", name, "--trust"], partial(advbench.verify, [name], out=out, trust=True)),
        "judge": (
            ["judge", name, folder / "images.npy", "--trust"],
            partial(advbench.judge, name, folder / "images.npy", out=out, trust=True),
        ),
    }
    yield from both_ways(steps | on_boards(name, other["run"], out, folder), out)


def with_many_rows(folder: Path) -> Timings:
    out = folder / "out"
    advbench.import_file(MADE_UP_RUNS).add_random_rows(out, range(1000), 10_000)
    update_all_boards(out)
    verify: Steps = {"verify": (["verify", "--records-only"], partial(advbench.verify, out=out, records_only=True))}
    yield from both_ways(verify | on_boards("defense1", "defense2", out, folder), out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--imagenet", required=True)
    parser.add_argument("--only", help="the first word of one input's name")
    options = parser.parse_args()
    large = {"model": "timm:resnet18.a1_in1k", "dataset": options.imagenet, "eps": "4/255", "n": 60}
    inputs: dict[str, Callable[[Path], Timings]] = {
        "1 image": partial(with_model, {"model": options.model, "n": 1}),
        "10,000 images": partial(with_model, {"model": options.model, "n": 10_000}),
        "224 pixels, 1,000 classes": partial(with_model, large),
        "1,000 rows": with_many_rows,
    }
    table: dict[str, dict[str, str]] = {}
    for name, steps in inputs.items():
        if options.only in (None, name.split()[0]):
            with TemporaryDirectory() as folder:
                for step, by_command, by_call in steps(Path(folder)):
                    table.setdefault(step, {})[name] = f"{by_command:.1f} / {by_call:.2f}"
    print_header("Seconds, command / call", *inputs)
    for step, cells in table.items():
        print_line(f"`{step}`", *(cells.get(name, "") for name in inputs))


if __name__ == "__main__":
    main()
