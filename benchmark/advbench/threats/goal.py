"""What counts as a break, and the losses that lead there.

Logits are draws × images × classes. A loss maps them and the labels to one value per image, which attacks maximise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from advbench.base.errors import require

Loss = Callable[..., Tensor]
NO_PREDICTION = -1


def predict(logits: Tensor) -> Tensor:
    """The class of the highest logit, or -1 where one is NaN."""
    return logits.argmax(-1).masked_fill_(logits.isnan().any(-1), NO_PREDICTION)


class Goal:
    """Any wrong class is a break. Override `safe_classes` for another goal, and the judge and the losses follow."""

    own_labels: ClassVar[bool] = False
    """True if attacks are given the labels that `labels_for` makes, which only the goal can read."""

    def labels_for(self, images: Tensor, labels: Tensor, rows: range) -> Tensor:
        return labels

    def can_break(self, labels: Tensor) -> Tensor:
        return torch.ones_like(labels, dtype=torch.bool)

    def safe_classes(self, labels: Tensor) -> Tensor:
        """Images × k: the predictions that are no break."""
        return labels[:, None]

    def is_safe(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return (predictions[..., None] == self.safe_classes(labels)).any(-1)

    def is_right(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """On a clean image. Only one that is right there can count as robust."""
        return self.is_safe(predictions, labels)

    def check(self, classes: int, labels: Tensor) -> None:
        """Raise InputError if it makes no sense for a model with this many outputs."""

    @property
    def record(self) -> dict[str, Any]:
        """How stored files name it."""
        return {}

    def safe_logit(self, logits: Tensor, labels: Tensor) -> Tensor:
        safe = logits.gather(2, self.safe_classes(labels).expand(len(logits), -1, -1))
        return safe[..., 0] if safe.shape[2] == 1 else safe.amax(2)

    def breaking_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.scatter(2, self.safe_classes(labels).expand(len(logits), -1, -1), -torch.inf)

    def nearest_classes(self, logits: Tensor, labels: Tensor, most: int) -> Tensor:
        """Each image's target classes, highest mean logit first."""
        count = min(most, logits.shape[2] - self.safe_classes(labels).shape[1])
        return self.breaking_logits(logits.mean(0, keepdim=True), labels)[0].topk(count).indices

    def margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        """How far the best target class leads, in each draw. It is positive on a break."""
        return self.breaking_logits(logits, labels).amax(2) - self.safe_logit(logits, labels)

    def margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.margins(logits, labels).mean(0)

    def targeted_margin(self, logits: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
        return self.targeted_margins(logits, labels, classes).mean(0)

    def targeted_margins(self, logits: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
        """How far one given class of each image leads, in each draw."""
        return logits.gather(2, classes.expand(len(logits), -1)[..., None])[..., 0] - self.safe_logit(logits, labels)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The logarithm of the mean cross-entropy.

        It orders points and points uphill exactly as cross-entropy does, but does not underflow on a confident model.
        """
        odds = self.breaking_logits(logits, labels).logsumexp(2) - self.safe_logit(logits, labels)
        return torch.where(odds < -15, odds, functional.softplus(odds.clamp_min(-15)).log()).logsumexp(0)


@dataclass(frozen=True)
class AcceptedAndWrong(Goal):
    """The output `reject_class` means "refused", which is wrong for a clean image and no break for an attacked one."""

    reject_class: int

    def safe_classes(self, labels: Tensor) -> Tensor:
        return torch.stack([labels, torch.full_like(labels, self.reject_class)], 1)

    def is_right(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return predictions == labels

    def check(self, classes: int, labels: Tensor) -> None:
        refusal = self.reject_class
        require(
            0 <= refusal < classes > 2, f"The reject class is {refusal}, but the outputs go from 0 to {classes - 1}."
        )
        require(
            refusal not in labels,
            f"The reject class {refusal} is the label of some test images. It needs an output of its own.",
        )

    @property
    def record(self) -> dict[str, Any]:
        return {"reject_class": self.reject_class}


ANY_WRONG_CLASS = Goal()
margin = ANY_WRONG_CLASS.margin
cross_entropy = ANY_WRONG_CLASS.cross_entropy
