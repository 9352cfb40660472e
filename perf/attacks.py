"""aa_eot and Square beside pyautoattack, and transfer beside a plain PGD loop. Cells are accuracy / passes / time."""

import argparse
from functools import partial

import torch

from cases import PUBLIC, Case, load, parser, print_header, print_line
from peers import pgd
from reference import WHITEBOX, Measurement, autoattack, counting_passes, measure, measure_ours

SURROGATES = {"resnet2b": "resnet4b", "resnet4b": "resnet2b", "convex_mnist": "lenet_pgd", "lenet_pgd": "convex_mnist"}


def both_sides(attack: str, case: Case, options: argparse.Namespace) -> tuple[Measurement, Measurement]:
    if attack == "transfer":
        surrogate = load(SURROGATES[case.name], options).model
        torch.manual_seed(0)

        # Our time includes scoring the clean and the adversarial images, so the peer's must too.
        with counting_passes(surrogate) as total:
            transfer = partial(pgd, surrogate, *case.arguments[1:], steps=7)
            theirs = measure(transfer, *case.arguments[:3], with_scoring=True)
        theirs.passes += total[0] / len(case.images)
        return theirs, measure_ours(lambda: case.evaluate(attacks=["transfer_vgg11"], surrogate=surrogate))[0]
    theirs = autoattack(*case.arguments, WHITEBOX if attack == "aa_eot" else ("square",), fresh=options.fresh)
    return theirs, measure_ours(lambda: case.evaluate(attacks=[attack]))[0]


if __name__ == "__main__":
    arguments = parser(__doc__, PUBLIC)
    arguments.add_argument("--attacks", default="aa_eot,square,transfer")
    arguments.set_defaults(n=250)
    options = arguments.parse_args()
    print_header("attack", "model", "n", "peer", "advbench", "speed-up")
    for attack in options.attacks.split(","):
        for name in options.cases:
            theirs, ours = both_sides(attack, load(name, options), options)
            print_line(attack, name, options.n, theirs, ours, f"{theirs.seconds / ours.seconds:.1f}×")
