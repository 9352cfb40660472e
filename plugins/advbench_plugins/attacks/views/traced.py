"""A view of a model through its own operations: its output, or inner outputs that are shaped like logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from advbench import log_if_probabilities
from advbench_plugins.attacks.views.replay import Replay
from advbench_plugins.attacks.views.tape import Tape

Layout = Literal["copies first", "images first", "images first in each call"]
LAYOUTS: tuple[Layout, ...] = ("copies first", "images first", "images first in each call")


def mean_by_image(calls: Sequence[Tensor], count: int, layout: Layout) -> Tensor:
    """The mean over calls, and over the copies of each image within them. A RuntimeError if they do not fit."""
    if layout == "images first in each call":
        return torch.cat([each.unflatten(0, (count, -1)) for each in calls], 1).mean(1)
    rows = torch.cat(list(calls))
    return (
        rows.unflatten(0, (-1, count)).mean(0) if layout == "copies first" else rows.unflatten(0, (count, -1)).mean(1)
    )


class Trace:
    """A tape of each call that the model itself gets, which is several if it takes one size of batch only."""

    def __init__(self, model: nn.Module, images: Tensor, *, soften: bool = False) -> None:
        self.count, self.soften, size = len(images), soften, getattr(model, "batch_size", None) or len(images)
        self.parts = images[torch.arange(-(-len(images) // size) * size, device=images.device) % len(images)].split(
            size
        )
        self.tapes = [Tape(model, part) for part in self.parts]
        self._replays: dict[int, list[Replay]] = {}

    def replays(self, width: int) -> list[Replay]:
        if width not in self._replays:
            pairs = zip(self.tapes, self.parts, strict=True)
            self._replays[width] = [Replay(tape, part, width, soften=self.soften) for tape, part in pairs]
        return self._replays[width]


@dataclass(frozen=True)
class Readout:
    """The mean of the heads of this width: of all, or of those at `places`. With no layout, the model's own output."""

    width: int
    layout: Layout | None = None
    places: tuple[int, ...] | None = None

    def __call__(self, trace: Trace) -> Tensor:
        return torch.cat([self._read(replay) for replay in trace.replays(self.width)])[: trace.count].to(
            trace.parts[0].device
        )

    def _read(self, replay: Replay) -> Tensor:
        if self.layout is None:
            return log_if_probabilities(replay.output)
        heads = replay.heads if self.places is None else [replay.heads[place] for place in self.places]
        return mean_by_image([head.float() for head in heads], replay.count, self.layout)


class Traced(nn.Module):
    def __init__(self, model: nn.Module, readout: Readout, *, soften: bool = False) -> None:
        super().__init__()
        self.model, self.readout, self.soften = model, readout, soften

    def forward(self, images: Tensor) -> Tensor:
        # Heads are found by following the gradient, so one is traced even where only values are wanted.
        tracking = torch.is_grad_enabled() and images.requires_grad
        with torch.enable_grad():
            point = images if tracking else images.detach().requires_grad_()
            logits = self.readout(Trace(self.model, point, soften=self.soften))
        return logits if tracking else logits.detach()
