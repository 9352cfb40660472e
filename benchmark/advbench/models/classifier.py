"""An adapted model, counted and with keyed draws: float32 images in, draws × images × classes out."""

from contextlib import nullcontext

from torch import Tensor, nn

from advbench.base.randomness import Randomness, model_draws
from advbench.models.adapter import Habits, blaming_the_model
from advbench.models.batching import join


class Meter:
    """Counts images sent forward or backward through any form of the model."""

    passes = 0

    def add(self, passes: int) -> None:
        self.passes += passes


class Classifier:
    """A model that may be random. One that is can offer `sample_logits(images, draws)` to share work between draws."""

    def __init__(self, module: nn.Module, habits: Habits, meter: Meter) -> None:
        self.module, self.habits, self.meter = module, habits, meter
        self.randomized, self.dtype = habits.randomized, habits.dtype
        self.sampler = getattr(module, "sample_logits", None) if habits.randomized else None

    def of(self, module: nn.Module) -> "Classifier":
        """Another form of the same model."""
        return Classifier(module, self.habits, self.meter)

    def passes(self, draws: int) -> int:
        """How many times one image goes through the model."""
        return draws if self.randomized and not self.sampler else 1

    def __call__(self, images: Tensor, randomness: Randomness | None = None, draws: int = 1) -> Tensor:
        keyed = model_draws(randomness) if self.randomized and randomness is not None else nullcontext()
        with keyed, blaming_the_model("forward", images):
            if self.sampler:
                logits = self.sampler(images, draws)
            else:
                logits = join([self.module(images)[None] for _ in range(self.passes(draws))])
        cost = len(images) * self.passes(draws)
        self.meter.add(cost)
        if logits.requires_grad:
            logits.register_hook(lambda _: self.meter.add(cost))
        return logits
