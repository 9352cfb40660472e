"""The contract of a defense."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from advbench.base.options import Configurable
from advbench.data.image_set import ImageSet
from advbench.threats.ascent import LossAndGradient, ascend, steps_of
from advbench.threats.threat import Threat
from advbench.training.batch import Batch
from advbench.training.passes import attacking
from advbench.training.recipe import Recipe


class Update(Protocol):
    def __call__(self, loss: Callable[[], Tensor], optimizer: int | None = None, /) -> None:
        """Compute the loss, backpropagate it, and step every optimiser, or the one at this place among them."""


class Defense(Configurable):
    """Override what you need. Options are annotated fields; state belongs in buffers of the module that `wrap` returns,
    and goes into the checkpoint with the weights. A buffer that is not persistent lasts only until training ends.

    A defense that overrides neither `loss` nor `step` only wraps. It applies to a `--model` too, and otherwise to a
    network trained by plain cross-entropy.
    """

    name = "plain"
    recipes: ClassVar[Sequence[Recipe]] = (Recipe("default"),)
    """The first is the default. One named "NAME/DATASET" takes the place of "NAME" on that data set, and
    "NAME/unnormalised" on a network with no normalisation layer."""
    needs_teacher: ClassVar[bool] = False
    """True if it calls `batch.teacher`, which is the model that `--teacher` names."""

    def wrap(self, network: Any) -> nn.Module:
        """The model to train and evaluate. It takes images in [0, 1], and returns logits."""
        return network

    def prepare(self, model: Any, training_set: ImageSet) -> None:
        """Look at the training set before the first epoch."""

    def optimizers(self, model: Any, recipe: Recipe, steps: int) -> Sequence[Any]:
        """Optimisers, and any schedulers, which take a step after each of the training's `steps` batches."""
        return [recipe.optimizer_for(model.parameters())]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return functional.cross_entropy(model(batch.images), batch.labels)

    def step(self, model: Any, batch: Batch, update: Update) -> None:
        """One step of training. Override it to do something around the optimiser's step."""
        update(lambda: self.loss(model, batch))

    @classmethod
    def trains(cls) -> bool:
        return cls is Defense or cls.loss is not Defense.loss or cls.step is not Defense.step


def perturb(
    objective: Callable[[Tensor], Tensor],
    images: Tensor,
    threat: Threat,
    step_sizes: Sequence[float],
    start: Tensor | None = None,
) -> Tensor:
    """An inner attack: raise a scalar objective with steps of these sizes, in units of eps, and return the last point.

    It starts from a random point unless given one, and never waits for the device.
    """

    def probe(points: Tensor, _rows: Tensor, _step: int) -> LossAndGradient:
        points = points.detach().requires_grad_()
        with attacking():
            value = objective(points)
        return LossAndGradient(value.detach(), torch.autograd.grad(value, points)[0])

    start = threat.sample(images) if start is None else start
    return ascend(probe, threat, images, start, steps_of(step_sizes), len(step_sizes), keep_best=False).points
