"""A quick measure of robustness after each epoch. It picks checkpoints and spots catastrophic overfitting."""

import torch
from torch import Tensor, nn

from advbench.data.image_set import ImageSet
from advbench.threats.goal import ANY_WRONG_CLASS, cross_entropy, predict
from advbench.threats.threat import Threat
from advbench.training.defense import perturb
from advbench.training.ranks import mean_across_ranks, world

MANY_STEPS = (0.5, 0.5, 0.25, 0.25, 0.25, 0.25, 0.25)


def accuracies(
    model: nn.Module, sample: ImageSet, threat: Threat, batch_size: int, device: torch.device
) -> list[float]:
    """Accuracy on clean images, after one step of eps, and after seven smaller ones."""
    (rank, ranks), right = world(), torch.zeros(3, device=device)
    for start in range(rank * batch_size, len(sample), ranks * batch_size):
        images, labels = sample.batch(range(start, start + batch_size), device)
        images = images.contiguous(memory_format=torch.channels_last)

        def objective(points: Tensor, labels: Tensor = labels) -> Tensor:
            return cross_entropy(model(points)[None], labels).sum()

        tries = images, perturb(objective, images, threat, [1], images), perturb(objective, images, threat, MANY_STEPS)
        with torch.no_grad():
            right += torch.stack([ANY_WRONG_CLASS.is_safe(predict(model(points)), labels).sum() for points in tries])
    return [round(mean * ranks) / len(sample) for mean in mean_across_ranks(right).tolist()]
