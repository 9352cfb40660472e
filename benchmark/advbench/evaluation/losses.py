"""What attacks maximise. A loss maps draws × rows × classes of logits, and the labels, to one value per row."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Loss = Callable[..., Tensor]


def logit_of(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(2, classes.expand(len(logits), -1)[..., None])[..., 0]


def without_label(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.scatter(2, labels.expand(len(logits), -1)[..., None], -torch.inf)


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """How far the best wrong class leads the label, in each draw."""
    return without_label(logits, labels).amax(2) - logit_of(logits, labels)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """How far the best wrong class leads the label. It is positive on a misclassified image."""
    return margins(logits, labels).mean(0)


def targeted_margin(logits: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
    return (logit_of(logits, rivals) - logit_of(logits, labels)).mean(0)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The logarithm of the mean cross-entropy.

    It orders points and points uphill exactly as cross-entropy does, but does not underflow on confident predictions.
    """
    odds = without_label(logits, labels).logsumexp(2) - logit_of(logits, labels)
    return torch.where(odds < -15, odds, functional.softplus(odds.clamp_min(-15)).log()).logsumexp(0)
