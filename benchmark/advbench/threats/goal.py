"""What counts as a break, and the losses that lead there.

Logits are draws × images × classes. A loss maps them and the labels to one value per image, which attacks maximise.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Loss = Callable[..., Tensor]
NO_PREDICTION = -1


def predict(logits: Tensor) -> Tensor:
    """The class of the highest logit, or -1 where one is NaN."""
    return logits.argmax(-1).masked_fill_(logits.isnan().any(-1), NO_PREDICTION)


class Goal:
    """Any wrong class is a break. Override `safe_classes` for another goal, and the judge and the losses follow."""

    def safe_classes(self, labels: Tensor) -> Tensor:
        """Images × k: the predictions that are no break."""
        return labels[:, None]

    def is_safe(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return (predictions[..., None] == self.safe_classes(labels)).any(-1)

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


ANY_WRONG_CLASS = Goal()
margin = ANY_WRONG_CLASS.margin
cross_entropy = ANY_WRONG_CLASS.cross_entropy
