"""Find out what a model takes and gives, by running it on a few images."""

import random
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advbench.base.errors import InputError, ModelError
from advbench.base.randomness import seed_everything
from advbench.models.adapter import Adapted, Habits, blaming_the_model, input_type
from advbench.models.classifier import Classifier, Meter
from advbench.models.gradients import input_gradient
from advbench.models.guard import Guard, without_weight_gradients
from advbench.models.outputs import kind_of

USUAL_BATCHES = (4, 2, 1, 16, 32, 64, 128, 256, 10, 20, 25, 50, 100, 200, 250, 500, 512, 1000, 1024)
MOST_PIXELS_TRIED = 2**23
KERNEL_ERROR = 0.02
"""The share of the logits' range by which another batch size's kernels may differ, under a model's own autocast."""
WEAK_DEPENDENCE = 0.05
"""The share of the logits' range by which the rest of the batch may move them before the model is refused."""


class Inspection:
    """`labels` is how many classes the labels have. `classes` is given for a view of a model that returns labels."""

    def __init__(
        self, model: nn.Module, images: Tensor, guard: Guard, meter: Meter, labels: int, classes: int | None = None
    ) -> None:
        self.model, self.images, self.guard, self.meter = model, images, guard, meter
        self.habits = Habits(input_type(model), images.device, classes=classes)
        self.others = 1 - images.flip(0, 2) / 2
        with guard.watching_calls():
            self._find_a_call_that_works()
        self._find_the_kind_of_output(labels)
        self._find_batch_sizes()
        self._find_randomness_and_state()
        self._find_dependence_on_the_batch()
        self._find_a_backward_pass()

    @property
    def classifier(self) -> Classifier:
        return Classifier(Adapted(self.model, self.habits), self.habits, self.meter)

    @torch.no_grad()
    def _logits(self, images: Tensor, seed: int = 0, **changes: Any) -> Tensor:
        seed_everything(seed, images.device)
        habits = replace(self.habits, randomized=False, **changes)
        return Classifier(Adapted(self.model, habits), habits, self.meter)(images)[0]

    def _works(self, images: Tensor, **changes: Any) -> bool:
        with suppress(ModelError):
            self._logits(images, **changes)
            return True
        return False

    def _find_a_call_that_works(self) -> None:
        try:
            self.logits = self._logits(self.images)
        except ModelError as error:
            working = (changes for changes in self._other_calls(error) if self._works(self.images, **changes))
            if (changes := next(working, None)) is None:
                raise
            self.habits = replace(self.habits, **changes)
            self.logits = self._logits(self.images)

    def _other_calls(self, error: ModelError) -> Iterator[dict[str, Any]]:
        yield {"needs_grad": True}
        yield from ({"output": place} for place in (1, 2, 3))
        weights = (weight for weight in self.guard.values if weight.is_floating_point())
        kinds = [(each.dtype, each.device) for each in weights]
        kinds += [(torch.float32, self.images.device), (torch.float32, torch.device("cpu"))]
        yield from ({"dtype": dtype, "device": device} for dtype, device in dict.fromkeys(kinds))
        # A model that takes one batch size often names it in its complaint.
        named = [int(number) for number in re.findall(r"\b\d{1,4}\b", str(error.__cause__))[:8]]
        affordable = [size for size in USUAL_BATCHES if size * self.images[0].numel() <= MOST_PIXELS_TRIED]
        for size in dict.fromkeys([*affordable[:3], *named, *affordable[3:]]):
            if 0 < size <= USUAL_BATCHES[-1]:
                yield {"least": size, "most": size}
        yield {"most": 1, "needs_grad": True}

    @torch.no_grad()
    def _find_the_kind_of_output(self, labels: int) -> None:
        if self.logits.shape[1] > 2 and self.habits.classes is None:
            return
        # Far from the data, a lone logit is likely to leave [0, 1].
        probes = torch.cat([self.images, self.others, self.images.round(), torch.rand_like(self.images)])
        adapted, size = Adapted(self.model, self.habits), self.habits.most or len(self.images)
        with blaming_the_model("forward", self.images):
            parts: list[Any] = [adapted.outputs(part)[self.habits.output] for part in probes.split(size)]
        self.meter.add(len(probes))
        kind = kind_of(values := torch.cat(parts))
        if kind == "probability" and labels > 2 and bool((values % 1 == 0).all()):
            kind = "labels"
        classes = max(labels, int(values.max()) + 1) + 1 if kind == "labels" else None
        self.habits = replace(self.habits, kind=kind, classes=self.habits.classes or classes)
        self.logits = self._logits(self.images)

    def read_output(self, place: int) -> None:
        self.habits = replace(self.habits, output=place, kind="logits", classes=None)
        self.logits = self._logits(self.images)

    def _find_batch_sizes(self) -> None:
        if self.habits.most is None and not self._works(self.images[:1]):
            any_other = self._works(self.images[:2]) and self._works(self.images[:3])
            count = len(self.images)
            self.habits = replace(self.habits, least=2 if any_other else count, most=None if any_other else count)

    def _gaps(self, first: Tensor, second: Tensor) -> Tensor:
        """For each image, the largest change in a logit, as a share of the logits' range."""
        first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
        return (first - second).abs().amax(1) / (first.amax(1) - first.amin(1)).mean().clamp_min(1e-30)

    @property
    def _rounding(self) -> float:
        return max(1e-4, 16 * torch.finfo(self.habits.dtype).eps)

    def _differs(self, logits: Tensor) -> bool:
        return bool(self._gaps(self.logits, logits).max() > self._rounding)

    def _find_randomness_and_state(self) -> None:
        seed_everything(0, self.images.device)
        untouched = _generator_states(self.images.device)
        # The first call may have filled a cache, which is no state to speak of if the outputs stay the same.
        self._logits(self.others)
        again = self._logits(self.images)
        self.habits = replace(self.habits, randomized=untouched != _generator_states(self.images.device))
        if self._differs(again):
            changed = self.guard.changed()
            if changed or self._is_the_same_afresh() or self._remembers_its_inputs():
                self._refuse("keeps state between calls, so an image's class depends on what came before it", changed)
            self.habits = replace(self.habits, randomized=True)

    def _is_the_same_afresh(self) -> bool:
        """Whether the outputs repeat once the modules' attributes are put back."""

        def afresh() -> Tensor:
            self.guard.restore()
            return self._logits(self.images)

        return all(not self._differs(afresh()) for _ in range(3)) and self._differs(self._after(self.others))

    def _after(self, earlier: Tensor) -> Tensor:
        self._logits(earlier)
        return self._logits(self.images)

    def _remembers_its_inputs(self) -> bool:
        """Whether the call before moves the outputs further than chance does. Such state may lie outside any module."""
        own, other = (torch.stack([self._after(earlier) for _ in range(4)]) for earlier in (self.images, self.others))
        chance = (own.std(0) + other.std(0)).norm()
        return bool((own.mean(0) - other.mean(0)).norm() > 3 * chance) and not self._are_labels(own)

    @staticmethod
    def _are_labels(logits: Tensor) -> bool:
        return bool((logits % 1 == 0).all())

    def _find_dependence_on_the_batch(self) -> None:
        half = len(self.images) // 2
        if self.habits.most == 1:
            return
        among_others = self._logits(torch.cat([self.images[:half], self.others[half:]]))[:half]
        gap, chance = float(self._gaps(self.logits[:half], among_others).mean()), self._rounding
        if self.habits.randomized:
            chance += 4 * float(self._gaps(self.logits, self._logits(self.images, seed=1)).mean())
            chance += self._are_labels(self.logits)
        elif self.habits.least == 1:
            # A step in the model can magnify the rounding on an image or two, so all three must move.
            alone = self._logits(self.images[:3], most=1)
            gap = max(gap, float(self._gaps(self.logits[:3], alone).min()) - KERNEL_ERROR)
        if gap <= chance:
            return
        if gap > WEAK_DEPENDENCE or self.habits.least > 1 or self.guard.changed():
            self._refuse("gives an image other outputs when the rest of its batch changes", self.guard.changed())
        self.habits = replace(self.habits, most=1, batch_dependent=True)
        self.logits = self._logits(self.images)

    def _refuse(self, fault: str, changed: Sequence[nn.Module]) -> None:
        norms = [each for each in self.guard.attributes if isinstance(each, nn.modules.batchnorm._BatchNorm)]
        if any(norm.training for norm in norms):
            remedy = "It calls a BatchNorm that is in training mode: call .eval() on the module that holds it."
        elif any(norm.running_mean is None for norm in norms):
            remedy = "It has a BatchNorm without running statistics: give that the training set's."
        else:
            where = f"It changes its {type(changed[0]).__name__} as it runs. " if changed else ""
            remedy = f"{where}Wrap it so that every image meets the same state, and the same company if any."
        self.guard.restore()
        raise InputError(f"The model {fault}. No accuracy can be given for it image by image. {remedy}")

    def gradient(self, **changes: Any) -> Tensor:
        """Of a fixed mixture of the logits, on two images."""
        seed_everything(0, self.images.device)
        habits, point = replace(self.habits, randomized=False, **changes), self.images[:2].clone().requires_grad_()
        logits = Classifier(Adapted(self.model, habits), habits, self.meter)(point)[0]
        return input_gradient(logits * torch.linspace(-1, 2, logits.shape[1], device=point.device), point)

    def _find_a_backward_pass(self) -> None:
        try:
            self.gradient()
        except ModelError as error:
            with suppress(ModelError):
                self.gradient(backward="enclosed")
                self.habits = replace(self.habits, backward="enclosed")
                return
            # It calls .numpy() on its input, or an operation has no derivative. Any other failure stays one.
            if re.search(r"(?is)forward pass failed.*grad|not ?implement|must implement|could not run", str(error)):
                self.habits = replace(self.habits, backward="none")

    def survives_freezing(self) -> bool:
        """Whether the outputs and gradients stay the same with no gradients for the weights, which saves work."""
        with suppress(ModelError):
            before = self.gradient()
            with without_weight_gradients(self.guard.gradients):
                same = self.habits.randomized or not self._differs(self._logits(self.images))
                after = self.gradient()
                return same and (self.habits.randomized or torch.allclose(before, after, 0.01, 1e-6, equal_nan=True))
        return False

    def check_unchanged(self) -> None:
        """A model may behave until it has seen many queries."""
        if not self.habits.randomized and self._gaps(self.logits, self._logits(self.images)).median() > 0.01:
            self._refuse("keeps state between calls: its outputs changed during the attack", self.guard.changed())


def _generator_states(device: torch.device) -> list[object]:
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    torch_states = [state.numpy().tobytes() for state in (torch.get_rng_state(), on_device)]
    return [*torch_states, random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]]
