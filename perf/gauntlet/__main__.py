"""`fast`, with no view supplied, beside each defense's expert: cd perf && python -m gauntlet --zoo zoo.py"""

from functools import partial

import torch

import advbench
from cases import UNDEFENDED, load, parser, print_header, print_line, timed
from gauntlet import held_out, tuning
from gauntlet.expert import expert_accuracy

NETWORKS = {
    "robust": (("resnet2b", "resnet4b", "cnn-fbf"), 2 / 255),
    "undefended": (tuple(UNDEFENDED), 8 / 255),
    "undefended-2": (tuple(UNDEFENDED), 2 / 255),
}
DEFENSES = {defense.__name__: defense for defense in (*tuning.DEFENSES, *held_out.DEFENSES)}

arguments = parser(__doc__, DEFENSES)
arguments.add_argument("--networks", default=",".join(NETWORKS))
arguments.set_defaults(n=100)
options = arguments.parse_args()
print_header("defense", "networks", "clean", "expert", "fast", "passes", "seconds", "flags", "within tolerance")
for kind in options.networks.split(","):
    cases = [load(name, options) for name in NETWORKS[kind][0]]
    images, labels, eps = cases[0].images, cases[0].labels, NETWORKS[kind][1]
    for name in options.cases:
        torch.manual_seed(0)
        entry = DEFENSES[name]([case.model for case in cases], images)
        expert = expert_accuracy(entry, images, labels, eps)
        seconds, report = timed(partial(advbench.evaluate, entry.defended, images, labels, eps, device=images.device))
        ours, verdict = 100 * report.robust_accuracy, ("no", "yes")
        figures = (f"{value:.1f}" for value in (100 * report.clean_accuracy, expert, ours))
        cost = f"{report.passes:,.0f}", f"{seconds:.0f}"
        print_line(
            name, kind, *figures, *cost, " ".join(report.flags), verdict[round(ours - expert, 3) <= entry.tolerance]
        )
