"""The PhaseAT paper's Figures 1 and 2 and Table 3."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from advbench import Analysis, AnalyzedModel, ImageSet, Randomness, require, tracking
from advbench_plugins.analyses.drawing import by_model, legend
from advbench_plugins.analyses.gaussian_filter import PAPER_DELTA, Neighbourhood, block_size, split_errors

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


def _probabilities(analyzed: AnalyzedModel, images: ImageSet) -> Tensor:
    """The model's softmax outputs. A random model's are averaged over draws."""
    parts, step = [], block_size(images)
    with analyzed.running() as target:
        for start in range(0, len(images), step):
            batch = images.batch(range(start, start + step), analyzed.device)[0]
            parts.append(target.logits(batch, Randomness.for_images(batch, analyzed.seed)).softmax(2).mean(0).float())
    return torch.cat(parts)


class FrequencyErrors(Analysis):
    """How well each epoch fits the low- and the high-frequency part of the training labels."""

    name = "frequency-errors"
    compares = True
    images: int = 10_000
    delta: float = PAPER_DELTA
    scale: float = 0.0

    def __post_init__(self) -> None:
        require(self.images >= 2, f"frequency-errors.images must be at least 2, not {self.images}.")
        require(self.delta > 0, f"frequency-errors.delta must be positive, not {self.delta}.")
        require(self.scale >= 0, f"frequency-errors.scale must be positive, or 0 to have it chosen, not {self.scale}.")

    def measure_all(self, models: Sequence[AnalyzedModel]) -> list[Any]:
        images, device = models[0].held_out() or models[0].images, models[0].device
        if len(images) > self.images:
            order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
            images = images.subset(order[: self.images].sort().values)
        # The kernel is judged first, so that a degenerate split is refused before anything trains.
        near = Neighbourhood.of(images, device)
        scale = self.scale or near.calibrated_scale()
        near.check(scale, self.delta)
        kernel = {"n": len(images), "delta": self.delta, "scale": scale}
        kernel["self_weight"] = near.self_weight(scale, self.delta)

        stages = [[(log["number"], load) for log, load in analyzed.history()] for analyzed in models]
        outputs: list[Tensor] = []
        for analyzed, epochs in zip(models, stages, strict=True):
            epochs += [] if epochs else [(None, lambda analyzed=analyzed: replace(analyzed))]
            with tracking(f"{analyzed.title}: outputs") as show:
                for place, (_, load) in enumerate(epochs):
                    outputs.append(_probabilities(load(), images))
                    show((place + 1) / len(epochs))
        classes = outputs[0].shape[1]
        require(int(images.labels.max()) < classes, f"The training labels go beyond the model's {classes} classes.")
        targets = functional.one_hot(images.labels.to(device), classes).float()
        with tracking("filtering") as show:
            errors = iter(split_errors(images, targets, outputs, scale, self.delta, show))
        return [
            [
                {"epoch": epoch, **dict(zip(("e_low", "e_high"), next(errors), strict=True)), **kernel}
                for epoch, _ in each
            ]
            for each in stages
        ]

    def summarize(self, table: "DataFrame") -> "DataFrame":
        return table.groupby("model", sort=False).tail(1).drop(columns=["dataset", "norm", "eps", "seed"])

    def draw(self, table: "DataFrame", figure: "Figure") -> None:
        first = table.iloc[0]
        figure.set_size_inches(8, 3.6)
        figure.suptitle(f"Relative error on {first['n']:,} images of {first['dataset']}, split by a Gaussian filter")
        for axes, part in zip(figure.subplots(1, 2), ("low", "high"), strict=True):
            for name, rows, look in by_model(table):
                axes.plot(rows["epoch"].astype(float).fillna(0), rows[f"e_{part}"], label=name, **look)
            axes.set(title=f"{part.capitalize()} frequencies", xlabel="epoch", ylabel=f"e_{part}", ylim=(0, None))
            axes.locator_params("x", integer=True)
            if table["epoch"].isna().all():
                axes.set(xticks=[0], xticklabels=["as trained"], xlabel="", ylim=(0, 1.2 * axes.get_ylim()[1]))
            axes.grid(alpha=0.3)
        legend(figure, axes)
