"""`fast` beside pyautoattack, PGD-50 and Constraint Relaxation. Each cell is accuracy / passes per image / time."""

import argparse
import statistics

import torch

from cases import PUBLIC, TRAINED, Case, load, parser, print_header, print_line
from peers import ConstraintRelaxation, pgd
from reference import autoattack, measure, measure_ours


def compare(case: Case, options: argparse.Namespace) -> tuple[float, float | None]:
    model, images, labels, norm, eps = case.arguments
    ours, flags = measure_ours(lambda: case.evaluate(options={"fast.budget": options.budget}, seed=options.seed))
    reference = autoattack(*case.arguments, fresh=options.fresh)
    others: list[object] = ["", ""]
    if not options.no_peers:
        torch.manual_seed(0)
        others[0] = measure(lambda: pgd(*case.arguments), model, images, labels)
        if norm == "linf":
            others[1] = measure(lambda: ConstraintRelaxation(model, images, labels, eps)(), model, images, labels)
    missed = sum(mine and not theirs for mine, theirs in zip(ours.robust, reference.robust, strict=True))
    ratio = reference.seconds / ours.seconds
    print_line(case.name, len(images), reference, ours, f"{ratio:.0f}×", missed, " ".join(flags), *others)
    return ours.accuracy - reference.accuracy, None if {"rugged", "escalated"} & set(flags) else ratio


if __name__ == "__main__":
    arguments = parser(__doc__, [*PUBLIC, *TRAINED])
    arguments.add_argument("--budget", type=float, default=1.0)
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--no-peers", action="store_true", help="leave out PGD-50 and Constraint Relaxation")
    options = arguments.parse_args()
    print_header("model", "n", "AutoAttack", "fast", "speed-up", "missed", "flags", "PGD-50", "Constraint Relaxation")
    excesses, ratios = zip(*(compare(load(name, options), options) for name in options.cases), strict=True)
    print(f"\nfast minus AutoAttack: {statistics.mean(excesses):+.2f} points on average, {max(excesses):+.2f} at most")
    if any(ratios):
        print(f"Geometric mean speed-up without escalation: {statistics.geometric_mean(filter(None, ratios)):.0f}×")
