"""A targeted evaluation: only one given class of each image is a break."""

from typing import Any

import torch
from torch import Tensor

from advbench.base.errors import InputError, require
from advbench.base.randomness import Randomness
from advbench.threats.goal import ANY_WRONG_CLASS, AcceptedAndWrong, Goal

RULES = ("next", "random")
_PAIRED = 2**32
"""An image's label and its target travel through attacks as one number."""


class Targeted(Goal):
    """`targets` is a class, a class for each image, or one of RULES. An image of the target class cannot be broken."""

    own_labels = True

    def __init__(self, targets: Any) -> None:
        self.classes, self.rule = 0, targets if isinstance(targets, str) and targets in RULES else ""
        try:
            self.targets = torch.as_tensor(
                0 if self.rule else int(targets) if isinstance(targets, str) else targets
            ).cpu()
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"The target must be a class, {' or '.join(RULES)}, not {targets!r}.") from None

    def check(self, classes: int, labels: Tensor) -> None:
        self.classes, targets = classes, self.targets
        is_class = (targets == targets.long()) & (targets >= 0) & (targets < classes)
        require(bool(is_class.all()), f"A target must be one of the model's classes, from 0 to {classes - 1}.")
        require(targets.shape in ((), labels.shape), f"Give one target for each of the {len(labels):,} images.")

    @property
    def record(self) -> dict[str, Any]:
        return {"target": self.rule or self.targets.tolist()}

    def labels_for(self, images: Tensor, labels: Tensor, rows: range) -> Tensor:
        if self.rule:
            # Every model and seed meets the same random targets, so that their rows can be compared.
            lots = Randomness.for_images(images, 0).fork("target").uniform(1)[:, 0] * (self.rule == "random")
            targets = (labels + 1 + (lots.double() * (self.classes - 1)).long()) % self.classes
        else:
            targets = (self.targets[rows.start : rows.stop] if self.targets.ndim else self.targets).to(labels)
        return labels + _PAIRED * targets

    def can_break(self, labels: Tensor) -> Tensor:
        return labels % _PAIRED != labels // _PAIRED

    def is_right(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return predictions == labels % _PAIRED

    def safe_classes(self, labels: Tensor) -> Tensor:
        every, paired = torch.arange(self.classes, device=labels.device), labels[:, None]
        return torch.where(every == paired // _PAIRED, paired % _PAIRED, every)

    def nearest_classes(self, logits: Tensor, labels: Tensor, most: int) -> Tensor:
        return labels[:, None] // _PAIRED


def goal_from(reject_class: int | None, targets: Any = None) -> Goal:
    require(reject_class is None or targets is None, "Give either a reject class or a target, not both.")
    if targets is not None:
        return Targeted(targets)
    return ANY_WRONG_CLASS if reject_class is None else AcceptedAndWrong(reject_class)
