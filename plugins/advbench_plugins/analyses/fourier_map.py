"""Tsuzuku and Sato's heat map of the fool ratio."""

import timeit
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advbench import Analysis, AnalyzedModel, Target, require, tracking
from advbench_plugins.analyses.drawing import centred, heat_map, percent, sections
from advbench_plugins.attacks.fourier import lattice, random_signs, samples_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


def _quickest(target: Target, images: Tensor) -> Target:
    """The model with or without its float32 speed-ups. The map is all forward passes, which they do not always help."""

    def seconds(form: Target) -> float:
        return min(timeit.repeat(lambda: form.logits(images, None, 1).cpu(), number=1, repeat=4))

    return min(target.at("plain"), target.at("float32"), key=seconds)


class FourierMap(Analysis):
    """The share of predictions that one wave of size eps changes, for every frequency."""

    name = "fourier-map"
    default_n = 256
    signed: bool = False
    frequencies: int = 4096

    def __post_init__(self) -> None:
        require(self.frequencies >= 1, f"fourier-map.frequencies must be at least 1, not {self.frequencies}.")

    def measure(self, analyzed: AnalyzedModel) -> Iterator[dict[str, Any]]:
        images, threat = analyzed.images, analyzed.threat
        _, height, width = images.shape
        frequencies, _ = lattice((height, width), self.frequencies, analyzed.device)
        ratios, noise, done = torch.zeros(len(frequencies), dtype=torch.float64), 0.0, 0.0
        with analyzed.running() as target, tracking(f"{analyzed.title}: {self.name}") as show:
            model = _quickest(target, images.batch(range(64), analyzed.device)[0])
            for sample in samples_of(model, images, analyzed.seed, analyzed.device):
                share = len(sample.images) / len(images)

                def progress(fraction: float, done: float = done, share: float = share) -> None:
                    show(done + share * fraction)

                ratios += share * sample.effects(frequencies, threat, signed=self.signed, progress=progress)[0].cpu()
                noise += share * sample.fool_ratio(random_signs(sample.images, threat))
                done += share
        for (vertical, horizontal), ratio in zip(frequencies.tolist(), ratios.tolist(), strict=True):
            yield {
                "n": len(images),
                "vertical": centred(vertical, height),
                "horizontal": centred(horizontal, width),
                "fool_ratio": percent(ratio),
                "noise_fool_ratio": percent(noise),
            }

    def summarize(self, table: "DataFrame") -> "DataFrame":
        by_model = table.groupby("model", sort=False)["fool_ratio"]
        peaks = table.assign(mean_fool_ratio=by_model.transform("mean")).loc[by_model.idxmax()]
        return peaks[["model", "vertical", "horizontal", "fool_ratio", "mean_fool_ratio", "noise_fool_ratio"]].rename(
            columns={"fool_ratio": "highest_fool_ratio"}
        )

    def draw(self, table: "DataFrame", figure: "Figure") -> None:
        for part, rows in sections(figure, table, 6.4, 4.6):
            axes, peak, noise = part.subplots(), rows["fool_ratio"].max(), rows["noise_fool_ratio"].iloc[0]
            picture = heat_map(axes, rows, "fool_ratio", vmin=0, vmax=max(peak, noise, 1))
            axes.set_title(f"Highest {peak:.1f}%; random noise of the same size {noise:.1f}%")
            axes.set(xlabel="horizontal frequency (cycles per image)", ylabel="vertical frequency")
            part.colorbar(picture, label="fool ratio (%); the red line is noise").ax.axhline(noise, color="red")
