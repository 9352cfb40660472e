"""Tsuzuku and Sato's metric for their universal attacks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from advbench import Analysis, AnalyzedModel, interval
from advbench_plugins.analyses.drawing import by_model, centred, percent, setting
from advbench_plugins.attacks.fourier import SFA, SSFA, patterns, random_signs, samples_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

COLOURS = {"noise": "0.7", "sfa": "C0", "ssfa": "C1"}


class FoolRatio(Analysis):
    """The share of all predictions that SFA and SSFA change, beside random noise of the same size."""

    name = "fool-ratio"

    def measure(self, analyzed: AnalyzedModel) -> Iterator[dict[str, Any]]:
        images, threat = analyzed.images, analyzed.threat
        ratios, chosen = dict.fromkeys(COLOURS, 0.0), {name: set[str]() for name in COLOURS}
        with analyzed.running() as target:
            for sample in samples_of(model := target.oracle(), images, analyzed.seed, analyzed.device):
                share = len(sample.images) / len(images)
                ratios["noise"] += share * sample.fool_ratio(random_signs(sample.images, threat))
                for attack in (SFA(), SSFA()):
                    frequencies = attack.choose(model, sample.images, threat)
                    waves = patterns(frequencies, images.shape, threat, signed=attack.signed)
                    ratios[attack.name] += share * sample.fool_ratio(waves)
                    chosen[attack.name] |= {
                        str(tuple(map(centred, row, images.shape[1:]))) for row in frequencies.tolist()
                    }
        for name, ratio in ratios.items():
            low, high = map(percent, interval([min(ratio, 1)] * len(images)))
            row = {"n": len(images), "attack": name, "frequency": " ".join(sorted(chosen[name]))}
            yield row | {"fool_ratio": percent(ratio), "low": low, "high": high}

    def draw(self, table: "DataFrame", figure: "Figure") -> None:
        names = [name for name, *_ in by_model(table)]
        figure.set_size_inches(7.5, 1.5 + 0.65 * len(names))
        figure.suptitle(setting(table))
        axes = figure.subplots()
        for offset, (attack, colour) in enumerate(COLOURS.items(), -1):
            rows = table[table["attack"] == attack]
            places = [names.index(name) + 0.27 * offset for name in rows["model"]]
            axes.barh(places, rows["fool_ratio"], 0.25, color=colour, label=attack)
            axes.hlines(places, rows["low"], rows["high"], color="black", linewidth=1)
            for place, (ratio, high, frequency) in zip(
                places, rows[["fool_ratio", "high", "frequency"]].values, strict=True
            ):
                axes.text(high, place, f" {ratio:.1f} {frequency}", va="center", fontsize=8, clip_on=True)
        axes.set_yticks(range(len(names)), names)
        axes.set(xlim=(0, 1.3 * table["high"].max()), ylim=(len(names) - 0.5, -0.5))
        axes.set_xlabel("fool ratio (%), 95% interval, and (vertical, horizontal) frequency")
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
