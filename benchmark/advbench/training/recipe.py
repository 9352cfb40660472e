"""How to optimise. Schedules are fractions of training, so a short run keeps their shape."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from advbench.base.errors import require

Schedule = tuple[tuple[float, float], ...]
CYCLIC: Schedule = ((0, 0), (0.5, 1), (1, 0))


def step_schedule(drops: Sequence[float], factor: float = 0.1) -> Schedule:
    """A constant rate that is multiplied by `factor` at each of these fractions of training."""
    corners = [((at, factor**count), (at, factor ** (count + 1))) for count, at in enumerate(drops)]
    return ((0, 1), *(point for corner in corners for point in corner))


@dataclass(frozen=True)
class Recipe:
    """SGD with weight decay on every parameter, or AdamW with weight decay on those of two or more dimensions.

    - `schedule` lists (fraction of training, multiple of `lr`), joined by straight lines.
    - `cycle_momentum` lowers the momentum by 0.1 at the peak rate, as PyTorch's CyclicLR does.
    - `padding` is "constant" or "reflect", for random crops. `augment` can turn those and mirroring off.
    - `average` is the decay of a moving average of the weights, which is then what gets evaluated. 0 turns it off.
    - `validation` training images are held out, and the epoch most robust on them is kept. 0 keeps the last epoch.
    - `extra` names an .npz of further images, which make up `extra_share` of every batch.
    - `options` are the defense's own options under this recipe.
    """

    name: str
    epochs: int = 30
    batch_size: int = 128
    lr: float = 0.2
    schedule: Schedule = CYCLIC
    momentum: float = 0.9
    cycle_momentum: bool = False
    nesterov: bool = False
    weight_decay: float = 5e-4
    augment: bool = True
    padding: str = "constant"
    average: float = 0.0
    validation: int = 0
    extra: str = ""
    extra_share: float = 0.5
    options: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    description: str = field(default="", compare=False)
    optimizer: str = "sgd"

    def __post_init__(self) -> None:
        require(self.epochs >= 1, f"Training needs at least 1 epoch, not {self.epochs}.")
        require(self.batch_size >= 2, f"recipe.batch_size must be at least 2, not {self.batch_size}.")
        require(self.optimizer in ("sgd", "adamw"), f"recipe.optimizer must be sgd or adamw, not {self.optimizer!r}.")
        require(self.lr > 0, f"recipe.lr must be positive, not {self.lr}.")
        require(self.padding in ("constant", "reflect"), "recipe.padding must be constant or reflect.")
        require(min(self.validation, self.weight_decay) >= 0, "recipe.validation and weight_decay cannot be negative.")
        require(self.momentum > 0 or not self.nesterov, "recipe.nesterov needs a recipe.momentum above 0.")
        for name in ("momentum", "average", "extra_share"):
            require(0 <= getattr(self, name) < 1, f"recipe.{name} must be in [0, 1), not {getattr(self, name)}.")

    def optimizer_for(self, parameters: Iterable[Tensor]) -> Optimizer:
        weights = list(parameters)
        fused = weights[0].device.type in ("cpu", "cuda")
        if self.optimizer == "adamw":
            decayed, free = ([each for each in weights if (each.ndim > 1) == wanted] for wanted in (True, False))
            groups: list[dict[str, Any]] = [{"params": decayed}, {"params": free, "weight_decay": 0.0}]
            return torch.optim.AdamW(groups, self.lr, (self.momentum, 0.999), 1e-8, self.weight_decay, fused=fused)
        sgd = torch.optim.SGD(weights, self.lr, self.momentum, 0, self.weight_decay, self.nesterov, fused=fused)
        # The fused step needs every weight to have its momentum or none, even if one gets its first gradient late.
        for weight in weights:
            sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return sgd

    def multiple(self, progress: float) -> float:
        """Of the peak rate, at this fraction of training."""
        fractions, multiples = zip(*self.schedule, strict=True)
        return float(np.interp(progress, fractions, multiples))

    def rates(self, progress: float) -> dict[str, float]:
        """The optimiser's settings at this fraction of training."""
        multiple = self.multiple(progress)
        return {"lr": self.lr * multiple, "momentum": max(0, self.momentum - 0.1 * multiple * self.cycle_momentum)}
