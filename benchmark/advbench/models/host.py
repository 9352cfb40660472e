"""Holds a user's model, and its views and surrogates, in the state in which they are called."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from advbench.base.errors import require
from advbench.base.hardware import full_precision, recurrence_without_cudnn
from advbench.base.randomness import Randomness, preserving_global_state
from advbench.models.acceleration import Copies, accelerate
from advbench.models.adapter import as_module
from advbench.models.batching import Batcher, default_batch_size
from advbench.models.classifier import Meter
from advbench.models.guard import Guard, evaluating, without_weight_gradients
from advbench.models.inspection import Inspection
from advbench.models.readout import is_saturated, unsaturate

PROBE_IMAGES = 8


class Host:
    """`labels` is how many classes the labels have, and `images` are the first few of the test set."""

    def __init__(self, images: Tensor, labels: int, batch_size: int | None) -> None:
        require(batch_size is None or batch_size >= 1, f"The batch size must be at least 1, not {batch_size}.")
        self.device, self.labels = images.device, labels
        shifted = [images.roll(shift, 3) for shift in range(PROBE_IMAGES)]
        self.images = torch.cat(shifted)[:PROBE_IMAGES]
        self.meter, self.guard = Meter(), Guard()
        self.batcher = Batcher(batch_size or default_batch_size(images.shape[1:], self.device))
        self._modules: list[nn.Module] = []
        self._frozen: list[Tensor] = []

    def admit(self, model: Any) -> nn.Module:
        module = as_module(model, self.device)
        self.guard.watch(module)
        self._modules.append(module)
        return module

    @contextmanager
    def running(self) -> Iterator[None]:
        """The state in which models are called, whatever the caller's was. Afterwards theirs is back."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(full_precision(self.device))
            stack.enter_context(preserving_global_state(self.device))
            if any(isinstance(module, nn.RNNBase) for module in self.guard.attributes):
                stack.enter_context(recurrence_without_cudnn())
            if "torch._dynamo" in sys.modules:
                # A compiled model would compile again for every batch size, and cannot be looked into.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if not gc.get_freeze_count():
                # A full collection walks all of torch's objects, which takes a tenth of a short search.
                # Young garbage goes first, or what each chunk leaves would be frozen with them and pile up.
                gc.collect(1)
                gc.freeze()
                stack.callback(gc.unfreeze)
            stack.enter_context(self.guard.protecting())
            for module in self._modules:
                stack.enter_context(evaluating(module))
            stack.enter_context(without_weight_gradients(self._frozen))
            yield

    def inspect(self, module: nn.Module, classes: int | None = None) -> Inspection:
        return Inspection(module, self.images, self.guard, self.meter, self.labels, classes)

    def freeze_if_harmless(self, inspection: Inspection) -> None:
        """From the next `running` on."""
        if inspection.survives_freezing():
            self._frozen += inspection.model.parameters()

    def copies(self, inspection: Inspection, speedups: Sequence[str]) -> Copies:
        """The forms of a model to search on."""
        model = inspection.classifier
        if is_saturated(inspection.logits):
            model = model.of(unsaturate(model.module, self.images))
        return accelerate(model, self.images, Randomness.for_images(self.images, 0), speedups)
