"""aa_eot and Square beside pyautoattack, and transfer beside a plain PGD loop. Cells are accuracy / passes / time."""

import torch

from cases import PUBLIC, load, parser, print_header, print_line
from peers import pgd
from reference import WHITEBOX, autoattack, measure, measure_ours

SURROGATES = {"resnet2b": "resnet4b", "resnet4b": "resnet2b", "convex_mnist": "lenet_pgd", "lenet_pgd": "convex_mnist"}


def both_sides(attack, case, options):
    if attack == "transfer":
        surrogate = load(SURROGATES[case.name], options).model
        torch.manual_seed(0)

        def attack_and_score():
            adversarial = pgd(surrogate, *case.arguments[1:], steps=7)
            # Our time includes scoring the clean and the adversarial images, so the peer's must too.
            with torch.no_grad():
                for batch in torch.cat([case.images, adversarial]).split(250):
                    case.model(batch)
            return adversarial

        theirs = measure(attack_and_score, *case.arguments[:3])
        theirs.passes += 14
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
