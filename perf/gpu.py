"""What to measure on a GPU, in order of importance: python perf/gpu.py OUT [STEP ...]

A call stops after --minutes. Finished steps are skipped next time and the others resume, so run it again
until it says that all is done. Logs, boards and run records go to OUT; nothing in OUT/report is large.
With --rehearse it runs the same commands on the CPU, on a small part of the demo.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

PERF = Path(__file__).resolve().parent
CHEAPEST_FIRST = "normal,nfgsm,pgd_at,gat,nuat,trades,mart,awp,trades_awp"
TRAINING = {
    False: ["--device", "cuda", "--job", "preact-resnet18,256,50", "--ratio-batches", "50"],
    True: ["--device", "cpu", "--job", "lenet5,8,1", "--defense", "fbf", "--ratio-batches", "0"],
}


def steps(out: Path, rehearse: bool) -> dict[str, Callable[[], list[str]]]:
    python, run = [sys.executable], [sys.executable, "-m", "advbench", "run", "--out", str(out)]
    tiny = ["--epochs", "1", "--n", "8"] if rehearse else []
    paper = ["--preset", "demo" if rehearse else "paper"]
    train_fbf = [*python, "-m", "advbench", "train", "--out", str(out), "--defense", "fbf", *paper, *tiny[:2]]
    count = "8" if rehearse else "1000"

    def speed() -> list[str]:
        folder = subprocess.run(train_fbf, capture_output=True, text=True, check=True).stdout.strip()
        return [*python, str(PERF / "fast.py"), folder, "--n", count, "--fresh"]

    tests = [*python, "-m", "pytest", "-q", str(PERF.parent / "tests" / ("threats" if rehearse else ""))]
    demo = [*run, "--preset", "demo", "--defense", "fbf,phaseat" if rehearse else "all", *tiny]
    return {
        "tests": lambda: tests,
        **{
            f"demo-{suite}": [*demo, "--suite", suite].copy
            for suite in ("fast", "whitebox", "blackbox", "fourier", "standard")
        },
        "headline-fast": lambda: [*run, *paper, "--defense", "phaseat,fbf", *tiny],
        "headline-whitebox": lambda: [
            *run,
            *paper,
            "--defense",
            "phaseat,fbf",
            "--suite",
            "whitebox",
            "--n",
            count,
            *tiny,
        ],
        "speed-fast": speed,
        "speed-training": lambda: [*python, str(PERF / "training.py"), *TRAINING[rehearse]],
        "paper-rows": lambda: [*run, *paper, "--defense", "normal" if rehearse else CHEAPEST_FIRST, *tiny],
    }


def attempt(name: str, command: list[str], out: Path, seconds: float) -> bool:
    log = out / "logs" / f"{name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        try:
            status: int | str = subprocess.run(
                command, stdout=file, stderr=file, timeout=seconds, check=False
            ).returncode
        except subprocess.TimeoutExpired:
            status = "unfinished"
    print(f"{name}: {'done' if status == 0 else status}", flush=True)
    if status == 0:
        log.with_suffix(".done").touch()
    return status == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("steps", nargs="*")
    parser.add_argument("--minutes", type=float, default=9, help="the time that this call may take")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    out, deadline = options.out.resolve(), time.monotonic() + 60 * options.minutes
    os.environ.setdefault("ADVBENCH_CACHE", str(out / "cache"))
    planned = steps(out, options.rehearse)
    left = [name for name in options.steps or planned if not (out / "logs" / f"{name}.done").exists()]
    for name in list(left):
        if time.monotonic() < deadline and attempt(name, planned[name](), out, deadline - time.monotonic()):
            left.remove(name)
    small = shutil.ignore_patterns("report", "cache", "models", "model", "images", ".*")
    shutil.copytree(out, out / "report", ignore=small, dirs_exist_ok=True)
    if left:
        sys.exit(f"Still to do: {', '.join(left)}")
    print("All is done.")


if __name__ == "__main__":
    main()
