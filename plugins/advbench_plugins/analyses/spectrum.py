"""The singular values of each layer of a model."""

import math
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, Any

from advbench import Analysis, AnalyzedModel, require, tracking
from advbench_plugins.analyses.drawing import centred, heat_map, panels, sections
from advbench_plugins.analyses.linear_layers import find_layers

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

MAPS_PER_LINE = 5
MOST_MAPS = 40


class LayerSpectra(Analysis):
    """Each layer's exact singular values, frequency by frequency, as if its padding wrapped around."""

    name = "spectrum"

    def measure(self, analyzed: AnalyzedModel) -> Iterator[dict[str, Any]]:
        with analyzed.running() as target:
            layers = find_layers(target.model, analyzed.images.batch(range(2), analyzed.device)[0])
        require(
            bool(layers),
            f"{analyzed.title} runs no 2-D convolution or linear layer that can be seen from Python, so it has no "
            "spectrum. If it is TorchScript, give the module that it was made from.",
        )
        with tracking(f"{analyzed.title}: {self.name}") as show:
            for place, layer in enumerate(layers):
                require(bool(layer.weight.isfinite().all()), f"The weights of {layer.name} are not all finite.")
                values, (outputs, inputs, *kernel) = layer.singular_values(), layer.weight.shape
                about = {
                    "layer": layer.name,
                    "channels": f"{inputs * layer.groups}→{outputs}",
                    "kernel": "×".join(map(str, kernel)),
                    "stride": "×".join(map(str, layer.stride)),
                    "normalised": layer.normalised,
                }
                height, width, _ = values.shape
                extremes = values[..., [0, -1]].flatten(0, 1).tolist()
                for (row, column), (high, low) in zip(product(range(height), range(width)), extremes, strict=True):
                    frequency = {"vertical": centred(row, height), "horizontal": centred(column, width)}
                    yield about | frequency | {"largest": high, "smallest": low}
                show((place + 1) / len(layers))

    def summarize(self, table: "DataFrame") -> "DataFrame":
        layers = table.groupby(["model", "layer"], sort=False)
        peaks = table.assign(smallest=layers["smallest"].transform("min")).loc[layers["largest"].idxmax()]
        return super().summarize(peaks)

    def draw(self, table: "DataFrame", figure: "Figure") -> None:
        counts = table.groupby(["model", "layer"], sort=False).size()
        lines = math.ceil(min(MOST_MAPS, (counts > 1).groupby("model").sum().max()) / MAPS_PER_LINE)
        for part, rows in sections(figure, table, 10, 3.2 + 1.8 * lines):
            layers = dict(list(rows.groupby("layer", sort=False)))
            maps = [name for name, cells in layers.items() if len(cells) > 1]
            top, bottom = part.subfigures(2, height_ratios=[2.8, 0.01 + 1.8 * lines + 0.3 * bool(maps)])
            axes, peaks = top.subplots(), rows.groupby("layer", sort=False)["largest"]
            axes.bar(range(len(layers)), peaks.max(), label="at the frequency amplified most: the operator norm")
            axes.bar(range(len(layers)), peaks.min(), 0.4, label="at the frequency amplified least")
            names = [_short(name) for name in layers]
            every = math.ceil(len(names) / 60)
            slant = 30 if len(names) <= 20 else 90
            axes.set_xticks(
                range(0, len(names), every),
                names[::every],
                rotation=slant,
                rotation_mode="anchor",
                ha="right",
                fontsize=7,
            )
            axes.set(ylabel="largest singular value", ylim=(0, 1.25 * peaks.max().max() or 1))
            axes.legend(ncols=2, frameon=False, loc="upper left")
            if maps:
                shown = f" (the first {MOST_MAPS} of {len(maps)})" if len(maps) > MOST_MAPS else ""
                bottom.suptitle(f"Largest singular value by output frequency, zero in the centre{shown}", fontsize=10)
            for axes, name in zip(panels(bottom, len(maps[:MOST_MAPS]), MAPS_PER_LINE), maps, strict=False):
                bottom.colorbar(heat_map(axes, layers[name], "largest"), ax=axes, shrink=0.7).ax.tick_params(
                    labelsize=7
                )
                axes.set_title(_short(name), fontsize=8)
                axes.tick_params(labelsize=7)


def _short(name: Any) -> str:
    """The end of a long path, cut at a dot."""
    return str(name) if len(name) <= 24 else "…" + name[-24:].partition(".")[2]
