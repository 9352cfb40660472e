"""Observers see each epoch."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn


@dataclass(frozen=True)
class Epoch:
    """One line of the training log. `number` counts from 1, and `seconds` is all the training time so far.

    The accuracies are fractions, measured on the validation images, or on a few training images if there are none.
    `attacked` says whether the defense differentiated the network with respect to its images. `lr` is the first
    optimiser's mean rate, and `logged` holds the means of what the defense gave to `batch.log`.
    """

    number: int
    total: int
    loss: float
    seconds: float
    clean: float
    one_step: float
    many_steps: float
    attacked: bool
    lr: float | None = None
    logged: dict[str, float | None] = field(default_factory=dict)

    @property
    def overfits_catastrophically(self) -> bool:
        """Whether the model has learnt to resist a single step only. Plain training can show the same gap."""
        return self.attacked and self.one_step - self.many_steps > 0.2 and self.many_steps < self.one_step / 2


@dataclass(frozen=True)
class Observer:
    """`see(title, epoch, model)` gets the model as it would be evaluated, in eval mode. It must not change it."""

    name: str
    see: Callable[[str, Epoch, nn.Module], None]
    description: str = ""
