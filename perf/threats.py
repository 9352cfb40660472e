"""`fast` under L1, L0 and patches, and the radius suite, beside their peers. Times are CPU seconds on one thread."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import advbench
import sparse_peers
from cases import Case, load, parser, print_header, print_line
from reference import STORE, counting_passes

RADII = {
    "resnet2b": {"l1": 2, "l0": 1, "patch": 2},
    "mnist_cnn_a_adv": {"l1": 8, "l0": 8, "patch": 4},
    # Of these, only resnet4b under L1 played a part in choosing the search's settings.
    "resnet4b": {"l1": 3, "l0": 2, "patch": 2},
    "convex_mnist": {"l1": 10, "l0": 10, "patch": 5},
}
NORMS = ("linf", "l2", "l1", "l0")


class Found(NamedTuple):
    """`radii` is the size of each image's break: 0 if it was wrong anyway, and infinite if there is none."""

    radii: list[float]
    passes: float
    seconds: float

    def accuracy(self, eps: float) -> float:
        return 100 * sum(radius > eps * (1 + 1e-4) for radius in self.radii) / len(self.radii)


def peer(case: Case, norm: str, name: str, attack: Callable[..., Tensor], fresh: bool) -> Found:
    stored = STORE / f"{case.name}-{len(case.images)}-{norm}-{name}.json"
    if fresh or not stored.exists():
        torch.manual_seed(0)
        began = time.process_time()
        with counting_passes(case.model) as passes:
            points = attack(case.model, case.images.clone(), case.labels).detach()
        seconds, change = time.process_time() - began, points - case.images
        # Sparse-RS keeps to its patch by construction.
        sizes = (
            change.any(1).flatten(1).sum(1)
            if norm == "l0"
            else change.flatten(1).norm(float(norm[1:] if norm != "patch" else "inf"), 1)
        )
        clean, attacked = (case.model(each).argmax(1) == case.labels for each in (case.images, points))
        STORE.mkdir(parents=True, exist_ok=True)
        radii = sizes.float().masked_fill(attacked, torch.inf).masked_fill(~clean, 0).tolist()
        stored.write_text(json.dumps(Found(radii, passes[0] / len(points), seconds)))
    return Found(*json.loads(stored.read_text()))


def ours(case: Case, **options: Any) -> tuple[advbench.Report, float]:
    began = time.process_time()
    return advbench.evaluate(case.model, case.images, case.labels, device="cpu", **options), time.process_time() - began


def peers_at(case: Case, norm: str, eps: int, fresh: bool) -> dict[str, Found]:
    attack: Any = {
        "l1": sparse_peers.autoattack_l1,
        "l0": sparse_peers.sparse_rs_pixels,
        "patch": sparse_peers.sparse_rs_patch,
    }[norm]
    name = "AutoAttack" if norm == "l1" else "Sparse-RS"
    found = {name: peer(case, norm, f"{name}-{eps}", lambda *given: attack(*given, eps), fresh)}
    return found | (radius_peers(case, norm, fresh) if norm == "l0" else {})


def radius_peers(case: Case, norm: str, fresh: bool) -> dict[str, Found]:
    """σ-zero counts values, which are pixels only in grey images."""
    attacks = {} if norm == "l0" and case.images.shape[1] > 1 else sparse_peers.smallest_radius_attacks(norm)
    return {name: peer(case, norm, name, attack, fresh) for name, attack in attacks.items()}


def optimality(found: Found, everyone: list[Found]) -> float:
    """As in AttackBench: 1 for the best radius of every image, and 0 for finding nothing."""
    best = torch.tensor([each.radii for each in everyone]).amin(0)
    largest = best[best.isfinite()].max()
    area, least = (radii.clamp_max(largest).mean() for radii in (torch.tensor(found.radii), best))
    return float(1 - (area - least) / ((best > 0).double().mean() * largest - least))


def compare_fixed(case: Case, norm: str, fresh: bool) -> None:
    eps = RADII[case.name][norm]
    report, seconds = ours(case, norm=norm, eps=eps)
    for name, found in peers_at(case, norm, eps, fresh).items():
        mine = f"{100 * report.robust_accuracy:.1f}% / {report.passes:,.0f} / {seconds:.2f} s"
        theirs = f"{found.accuracy(eps):.1f}% / {found.passes:,.0f} / {found.seconds:.0f} s"
        print_line(case.name, f"{norm} {eps}", name, theirs, mine, f"{found.seconds / seconds:.0f}×", *report.flags)


def compare_radii(case: Case, norm: str, fresh: bool) -> None:
    if not (peers := radius_peers(case, norm, fresh)):
        return
    report, seconds = ours(case, norm=norm, suite="radius")
    assert report.radii is not None
    mine, eps = (
        Found(report.radii.tolist(), report.passes, seconds),
        (RADII[case.name] | {"linf": case.eps, "l2": 0.25 if case.images.shape[1] > 1 else 2})[norm],
    )
    score = partial(optimality, everyone=[mine, *peers.values()])
    name = max(peers, key=lambda each: score(peers[each]))
    cells = (f"{score(each):.3f} / {each.passes:,.0f} / {each.seconds:.1f} s" for each in (peers[name], mine))
    gap = mine.accuracy(eps) - 100 * ours(case, norm=norm, eps=eps)[0].robust_accuracy
    print_line(case.name, norm, name, *cells, f"{peers[name].seconds / seconds:.0f}×", f"{gap:+.1f}", *report.flags)


if __name__ == "__main__":
    arguments = parser(__doc__, RADII)
    arguments.add_argument("--fixed", default="l1,l0,patch")
    arguments.add_argument("--radius", default=",".join(NORMS))
    arguments.set_defaults(n=250, device="cpu")
    options = arguments.parse_args()
    torch.set_num_threads(1)
    cases = [load(name, options) for name in options.cases]
    tables = {
        compare_fixed: (options.fixed, "threat", "peer", "accuracy / passes / time", "fast", "speed-up"),
        compare_radii: (
            options.radius,
            "norm",
            "best peer",
            "optimality / passes / time",
            "radius",
            "speed-up",
            "above fast",
        ),
    }
    for compare, (norms, *header) in tables.items():
        print_header("model", *header)
        for case in cases:
            case.model.requires_grad_(False)
            for norm in filter(None, norms.split(",")):
                compare(case, norm, options.fresh)
