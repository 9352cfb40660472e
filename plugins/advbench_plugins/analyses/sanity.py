"""The signs of gradient masking (Athalye et al., 2018; Carlini et al., 2019), as one page."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advbench import (
    Analysis,
    AnalyzedModel,
    Attack,
    Randomness,
    Report,
    Target,
    Threat,
    ascend_on,
    cross_entropy,
    require,
    steps_of,
)
from advbench_plugins.analyses.drawing import percent, sections
from advbench_plugins.attacks.fourier import Noise
from advbench_plugins.attacks.square import Square
from advbench_plugins.attacks.transfer import Transfer

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

STEPS = (1, 5, 20, 50, 100)
DRAWS = (1, 10, 40)
RADII = (0.25, 0.5, 1, 2, 4)
USUAL_STEPS, USUAL_DRAWS = 50, 10
SURVIVORS_ALLOWED = 0.02
COLOURS = {"pass": "#1a7f37", "FAIL": "#cf222e", "skipped": "0.5"}
Row = dict[str, Any]


class _Gradients(Attack):
    """PGD from the clean image. With no random start, whatever it finds is the gradient's doing."""

    name = "pgd"
    steps: int = USUAL_STEPS
    draws: int = USUAL_DRAWS

    def __call__(
        self, target: Target, images: Tensor, labels: Tensor, threat: Threat, randomness: Randomness
    ) -> Tensor:
        # A first step of eps, which alone is FGSM, then shorter ones, down a cosine.
        sizes = [(1 + math.cos(math.pi * step / self.steps)) / (2 if step == 0 else 4) for step in range(self.steps)]
        options: Row = {"rule": steps_of(sizes), "steps": self.steps, "draws": self.draws, "start": images.clone()}
        return ascend_on(target, images, labels, threat, randomness, loss=cross_entropy, **options).points


class _Transfer(Transfer):
    name = "transfer"


def is_lower(first: Report, second: Report) -> bool:
    """Whether the first accuracy is lower by over a point, two images and two standard errors, image by image."""
    gaps = second.scores - first.scores
    return bool(gaps.sum() > max(0.01 * len(gaps), 2 * float(gaps.norm()), 2))


def _shown(report: Report) -> str:
    return f"{report.robust_accuracy:.1%}"


def _check(name: str, points: dict[str, float], failed: bool | None, finding: str, fault: str = "") -> list[Row]:
    """One row for each point measured, all with the check's verdict. `failed` is None where it does not apply."""
    verdict = "skipped" if failed is None else "FAIL" if failed else "pass"
    outcome = {"verdict": verdict, "finding": f"{finding} {fault}" if failed else finding}
    measured = [{"setting": setting, "accuracy": percent(accuracy)} for setting, accuracy in points.items()]
    return [{"check": name, **point, **outcome} for point in measured or [{"setting": "", "accuracy": math.nan}]]


class _Checklist:
    def __init__(self, analyzed: AnalyzedModel, queries: int) -> None:
        self.analyzed, self.queries = analyzed, queries
        self._reports = cache(lambda attack, threat, view: analyzed.report({"pgd": (attack, view)}, threat))
        with analyzed.running() as target:
            self.views, self.randomized = list(target.views), target.randomized

    def pgd(self, threat: Threat | None = None, view: str = "", **options: int) -> Report:
        return self._reports(_Gradients(**options), threat or self.analyzed.threat, view)

    def gradients(self) -> list[Row]:
        faults = {"masked-gradients": "zero on most images", "nan-gradients": "NaN or infinite"}
        found = " and ".join(text for flag, text in faults.items() if flag in self.pgd().flags)
        advice = "A gradient attack has nothing to follow. Give a view with a smooth twin of the step at fault."
        return _check("gradients exist", {}, bool(found), f"The gradient is {found or 'finite and not zero'}.", advice)

    def one_step(self) -> list[Row]:
        one, many = self.pgd(steps=1), self.pgd()
        finding = f"One step leaves {_shown(one)}, and {USUAL_STEPS} steps {_shown(many)}."
        # The longer search starts with the same step and keeps its best point, so it can tie but never lose.
        stalled = not is_lower(many, one) and is_lower(self.black_box_report, many)
        fault = "Iterating gains nothing although there is more to find: the gradient does not point the way."
        return _check("one step against many", {}, stalled or is_lower(one, many), finding, fault)

    def steps(self) -> list[Row]:
        points = {str(steps): self.pgd(steps=steps).robust_accuracy for steps in STEPS}
        usual, most = self.pgd(), self.pgd(steps=STEPS[-1])
        finding = f"From {USUAL_STEPS} to {STEPS[-1]} steps, accuracy goes from {_shown(usual)} to {_shown(most)}."
        return _check("steps", points, is_lower(most, usual), finding, "PGD has not converged: use more steps.")

    def draws(self) -> list[Row]:
        if not self.randomized:
            return _check("EOT draws", {}, None, "The model is not random.")
        points = {str(draws): self.pgd(draws=draws).robust_accuracy for draws in DRAWS}
        usual, most = self.pgd(), self.pgd(draws=DRAWS[-1])
        finding = f"From {USUAL_DRAWS} to {DRAWS[-1]} draws, accuracy goes from {_shown(usual)} to {_shown(most)}."
        return _check("EOT draws", points, is_lower(most, usual), finding, "Noise hides the gradient: use more draws.")

    def radii(self) -> list[Row]:
        threat = self.analyzed.threat
        whole = float(threat.size(threat.direction(torch.ones(1, *self.analyzed.images.shape)).sign()))
        reports = {f"{factor:g}×": self.pgd(threat.scaled(factor)) for factor in RADII if factor * threat.eps < whole}
        reports["∞"] = unbounded = self.pgd(replace(threat, eps=whole))
        points = {"0": unbounded.clean_accuracy} | {name: each.robust_accuracy for name, each in reports.items()}
        survivors = unbounded.robust_accuracy > SURVIVORS_ALLOWED * unbounded.clean_accuracy
        ordered = list(reports.values())
        rises = any(is_lower(smaller, larger) for smaller, larger in pairwise(ordered))
        finding = f"With no bound on the change, PGD leaves {_shown(unbounded)}."
        faults = [
            "Any image can be turned into another class, so the search is failing." if survivors else "",
            "A larger radius leaves a higher accuracy, which no working attack does." if rises else "",
        ]
        return _check("radius", points, survivors or rises, finding, " ".join(filter(None, faults)))

    @cached_property
    def black_box_report(self) -> Report:
        attacks = {"noise": Noise(), "Square": Square(queries=self.queries), "transfer": _Transfer()}
        return self.analyzed.report(attacks)

    def black_box(self) -> list[Row]:
        black, white = self.black_box_report, self.pgd()
        points = {name: accuracy for name, accuracy in black.accuracies.items() if accuracy is not None}
        finding = f"Attacks without gradients leave {_shown(black)}, and PGD {_shown(white)}."
        fault = "Gradients should only help, so they mislead, and PGD's figure is too high."
        return _check("black box", points | {"PGD": white.robust_accuracy}, is_lower(black, white), finding, fault)

    def on_views(self) -> list[Row]:
        if not self.views:
            return _check("views", {}, None, "The model has no views.")
        reports, own = {view: self.pgd(view=view) for view in self.views}, self.pgd()
        best = min(reports, key=lambda view: reports[view].robust_accuracy)
        points = {"the model": own.robust_accuracy} | {view: each.robust_accuracy for view, each in reports.items()}
        finding = f"PGD on the view {best} leaves {_shown(reports[best])}, and on the model itself {_shown(own)}."
        fault = "The model's own gradient is masked: trust only attacks that use the views."
        return _check("views", points, is_lower(reports[best], own), finding, fault)


class Sanity(Analysis):
    """Can plain gradient attacks on this model be believed? Checks steps, EOT draws, radius, black box and views."""

    name = "sanity"
    default_n = 256
    queries: int = 1000

    def __post_init__(self) -> None:
        require(self.queries >= 1, f"sanity.queries must be at least 1, not {self.queries}.")

    def check(self, models: Sequence[AnalyzedModel]) -> None:
        require(all(each.threat.eps for each in models), "At eps 0 no attack can do anything. Give a larger --eps.")

    def measure(self, analyzed: AnalyzedModel) -> Iterator[Row]:
        each = _Checklist(analyzed, self.queries)
        require(
            each.pgd(steps=1).clean_accuracy > 0,
            f"{analyzed.title} gets every clean image wrong, so there is nothing to attack. Check the data and labels.",
        )
        for check in (each.gradients, each.one_step, each.steps, each.draws, each.radii, each.black_box, each.on_views):
            yield from ({"n": len(analyzed.images), **row} for row in check())

    def summarize(self, table: "DataFrame") -> "DataFrame":
        return table[["model", "check", "verdict", "finding"]].drop_duplicates()

    def draw(self, table: "DataFrame", figure: "Figure") -> None:
        labels = {"steps": "PGD steps", "EOT draws": "draws per step", "radius": "multiple of ε"}
        for part, rows in sections(figure, table, 10, 5.6):
            top, bottom = part.subfigures(2, height_ratios=[1, 1])
            measured = rows.dropna(subset="accuracy").groupby("check", sort=False)
            for axes, (check, points) in zip(top.subplots(1, len(measured), sharey=True), measured, strict=True):
                places, colour = range(len(points)), COLOURS[points["verdict"].iloc[0]]
                if check in labels:
                    axes.plot(places, points["accuracy"], marker="o", markersize=4, color=colour, clip_on=False)
                    axes.set_xticks(places, points["setting"], fontsize=7)
                else:
                    axes.bar(places, points["accuracy"], color=colour)
                    axes.set_xticks(places, points["setting"], rotation=30, ha="right", fontsize=7)
                axes.set(title=check, xlabel=labels.get(str(check), ""), ylim=(0, 100))
                axes.set_axisbelow(True)
                axes.grid(axis="y", alpha=0.3)
            top.supylabel("accuracy (%)", fontsize=9)
            verdicts = self.summarize(rows)
            for place, (_, check, verdict, finding) in enumerate(verdicts.values):
                height = 1 - (place + 0.5) / len(verdicts)
                bottom.text(0.02, height, verdict, color=COLOURS[verdict], weight="bold", va="center")
                bottom.text(0.1, height, check, va="center")
                bottom.text(0.27, height, textwrap.fill(finding, 100), va="center")
