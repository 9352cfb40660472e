"""`fast` on masked models, with no view, beside what the bare model's adversarial images achieve on them."""

import time
from pathlib import Path

import advbench
from cases import load, parser, print_header, print_line

_masks = advbench.import_file(Path(__file__).parents[1] / "tests" / "helpers" / "masks.py")
MASKS, accuracy = _masks.MASKS, _masks.accuracy

if __name__ == "__main__":
    arguments = parser(__doc__, ["resnet2b"])
    arguments.add_argument("--masks", default=",".join(MASKS))
    arguments.set_defaults(n=200)
    options = arguments.parse_args()
    print_header("mask", "bare model's images", "fast", "passes", "seconds", "flags")
    for name in options.cases:
        case = load(name, options)
        transferred = case.evaluate().adversarial
        for mask in options.masks.split(","):
            model, start = MASKS[mask](case.model), time.perf_counter()
            report = case.evaluate(model)
            seconds, bound = time.perf_counter() - start, accuracy(model, transferred, case.labels)
            found = f"{report.robust_accuracy:.1%}", f"{report.passes:,.0f}", f"{seconds:.1f}", " ".join(report.flags)
            print_line(mask, f"{bound:.1%}", *found)
