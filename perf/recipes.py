"""Worst-case accuracy against training time, for the small CNN on CIFAR-10. No test image is used.

A candidate is "DEFENSE RECIPE [NAME.option=value ...]". It trains on 45,000 images, and meets `fast` on the rest.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import advbench
from cases import print_header, print_line

USUAL_DECAY = "recipe.weight_decay=0.0005"
ONE_STEP_MART = "mart quick recipe.epochs=5 mart.steps=1 mart.step_size=1"
CANDIDATES = [
    "fbf small recipe.epochs=8",
    f"fbf quick {USUAL_DECAY} recipe.augment=true",
    f"fbf quick {USUAL_DECAY}",
    f"fbf quick {USUAL_DECAY} fbf.step_size=2",
    f"fbf quick {USUAL_DECAY} fbf.step_size=2 recipe.lr=0.07",
    "fbf quick fbf.step_size=2",
    "fbf quick fbf.step_size=2 recipe.weight_decay=0.004",
    f"nuat quick {USUAL_DECAY} recipe.epochs=5 nuat.weight=2",
    f"gat quick {USUAL_DECAY} recipe.epochs=5",
    f"{ONE_STEP_MART} {USUAL_DECAY}",
    ONE_STEP_MART,
    "pgd_at quick recipe.epochs=2",
    "nfgsm quick recipe.epochs=4",
    "nfgsm quick",
]


def measure(candidate: str) -> dict[str, Any]:
    defense, recipe, *settings = candidate.split()
    with TemporaryDirectory() as out:
        request = advbench.Request(
            defense=defense,
            recipe=recipe,
            set=tuple(settings),
            dataset="cifar10-validation",
            arch="small-cnn",
            plugin=(str(Path(__file__).with_name("holdout.py")),),
            out=out,
        )
        [row] = advbench.run(request).rows
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("candidates", nargs="*", default=CANDIDATES)
    candidates = parser.parse_args().candidates
    print_header("candidate", "clean", "worst", "training seconds", "flags")
    for candidate in candidates:
        row = measure(candidate)
        print_line(candidate, row["clean"], row["worst"], row["train_seconds"], row["flags"])
