"""The training loop. Each epoch is seeded afresh, so a resumed run equals an uninterrupted one."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advbench.data.image_set import ImageSet
from advbench.errors import InputError, TrainingError
from advbench.evaluation.classifier import frozen
from advbench.hardware import has_fast_bfloat16
from advbench.layers import multiply_adds, trace_layers
from advbench.progress import tracking
from advbench.randomness import derive_seed, preserving_global_state, seed_everything
from advbench.storage import read_tensors, write_tensors
from advbench.threat import Threat
from advbench.training.batches import Batches
from advbench.training.defense import Batch, Defense
from advbench.training.monitor import accuracies
from advbench.training.network import Network
from advbench.training.observer import Epoch, Observer
from advbench.training.recipe import Recipe

TRAINER_VERSION = 1
MONITORED_IMAGES = 128
STATISTICS_IMAGES = 1024
BFLOAT16_PAYS_FROM_MULTIPLY_ADDS = 2_000_000


@dataclass(frozen=True)
class Training:
    """Everything that decides the trained weights."""

    title: str
    defense: Defense
    build_network: Callable[[], Network]
    images: ImageSet
    extra: ImageSet | None
    augment: bool
    recipe: Recipe
    threat: Threat
    seed: int


def kept_epoch(history: Sequence[Epoch], recipe: Recipe) -> Epoch:
    return max(history, key=lambda epoch: (epoch.many_steps, epoch.clean)) if recipe.validation else history[-1]


def train(
    training: Training, device: torch.device, checkpoint: Path, observers: Sequence[Observer] = ()
) -> tuple[dict[str, Tensor], list[Epoch]]:
    """Return the weights to evaluate and the log. `checkpoint` is written after each epoch, and resumed from."""
    with preserving_global_state(device), torch.enable_grad(), tracking(f"training {training.title}") as show:
        trainer = Trainer(training, device)
        if checkpoint.exists():
            trainer.restore(*read_tensors(checkpoint))
        while len(trainer.history) < training.recipe.epochs:
            epoch = trainer.run_epoch(show)
            if epoch is None:
                kept = f"The last good epoch is kept in {checkpoint}. " if trainer.history else ""
                raise TrainingError(
                    f"Training {training.title} stopped: the loss turned NaN or infinite in epoch "
                    f"{len(trainer.history) + 1}. {kept}Try a lower rate, with --set recipe.lr=..."
                )
            with frozen(trainer.evaluated):
                for observer in observers:
                    observer.see(training.title, epoch, trainer.evaluated)
            write_tensors(checkpoint, *trainer.state())
    return trainer.kept or trainer.evaluated.state_dict(), trainer.history


class Trainer:
    def __init__(self, training: Training, device: torch.device) -> None:
        self.training, self.recipe, self.device = training, training.recipe, device
        order = torch.randperm(len(training.images), generator=torch.Generator().manual_seed(0))
        held_out = self.recipe.validation
        if len(order) < held_out + 2:
            raise InputError(f"{len(order)} training images are too few, with {held_out} held out for validation.")
        images = training.images.subset(order[held_out:].sort().values) if held_out else training.images
        self.monitored = training.images.subset(order[: held_out or MONITORED_IMAGES])
        self.batches = Batches(images, training.extra, self.recipe, training.augment, device)

        seed_everything(derive_seed(training.seed, "weights"), device)
        network = training.build_network()
        sample, _ = training.images.batch(order[held_out:][:STATISTICS_IMAGES])
        network.mean.copy_(sample.mean((0, 2, 3))[:, None, None])
        network.std.copy_(sample.std((0, 2, 3))[:, None, None].clamp_min(1e-3))
        with frozen(network):
            work = multiply_adds(trace_layers(network, sample[:1]))
        self.bfloat16 = has_fast_bfloat16(device) and work >= BFLOAT16_PAYS_FROM_MULTIPLY_ADDS
        wrapped: Any = training.defense.wrap(network)
        self.model: nn.Module = wrapped.to(device, memory_format=torch.channels_last)
        training.defense.prepare(self.model, images)

        self.evaluated = copy.deepcopy(self.model) if self.recipe.average else self.model
        self.optimizer = torch.optim.SGD(
            self.model.parameters(),
            self.recipe.lr,
            self.recipe.momentum,
            weight_decay=self.recipe.weight_decay,
            nesterov=self.recipe.nesterov,
            foreach=True,
        )
        self.history: list[Epoch] = []
        self.kept: dict[str, Tensor] = {}
        self.total_loss = torch.zeros((), device=device)

    def _autocast(self, enabled: bool = True) -> torch.autocast:
        # Cached casts would go stale when a defense moves the weights within a step.
        return torch.autocast(self.device.type, torch.bfloat16, self.bfloat16 and enabled, cache_enabled=False)

    def _update(self, compute_loss: Callable[[], Tensor]) -> None:
        loss = compute_loss()
        with self._autocast(enabled=False):
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        self.total_loss += loss.detach()

    @torch.no_grad()
    def _average(self, step: int) -> None:
        # The warm-up keeps the random first weights out of a short run's average.
        decay = min(self.recipe.average, (step + 1) / (step + 10))
        for mean, now in zip(self.evaluated.state_dict().values(), self.model.state_dict().values(), strict=True):
            mean.lerp_(now, 1 - decay) if mean.is_floating_point() else mean.copy_(now)

    def run_epoch(self, show: Callable[[float], None]) -> Epoch | None:
        """Train for one more epoch and log it. Returns None, and logs nothing, if training diverged."""
        training, number, count = self.training, len(self.history), self.batches.count
        seed_everything(derive_seed(training.seed, "epoch", number), self.device)
        began = time.perf_counter()
        self.model.train()
        self.total_loss.zero_()
        for index, (images, labels) in enumerate(self.batches.epoch(derive_seed(training.seed, "order", number))):
            step = number * count + index
            progress = (step + 0.5) / (self.recipe.epochs * count)
            self.optimizer.param_groups[0].update(self.recipe.rates(progress))
            with self._autocast():
                training.defense.step(self.model, Batch(images, labels, training.threat, index, progress), self._update)
            if self.recipe.average:
                self._average(step)
            show(progress)
        loss = float(self.total_loss) / count
        if not math.isfinite(loss) or not all(weight.isfinite().all() for weight in self.model.parameters()):
            return None
        seconds = time.perf_counter() - began + (self.history[-1].seconds if self.history else 0)
        with frozen(self.evaluated), self._autocast():
            measured = accuracies(self.evaluated, self.monitored, training.threat, self.recipe.batch_size, self.device)
        epoch = Epoch(number + 1, self.recipe.epochs, loss, seconds, *measured)
        self.history.append(epoch)
        if self.recipe.validation and kept_epoch(self.history, self.recipe) is epoch:
            self.kept = copy.deepcopy(self.evaluated.state_dict())
        return epoch

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        velocity = self.optimizer.state_dict()["state"]
        groups = {
            "model": self.model.state_dict(),
            "average": self.evaluated.state_dict() if self.recipe.average else {},
            "kept": self.kept,
            "momentum": {str(place): state["momentum_buffer"] for place, state in velocity.items() if state},
        }
        tensors = {f"{group}/{name}": tensor for group, members in groups.items() for name, tensor in members.items()}
        return tensors, {"history": [asdict(epoch) for epoch in self.history]}

    def restore(self, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
        def group(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        self.model.load_state_dict(group("model/"))
        if self.recipe.average:
            self.evaluated.load_state_dict(group("average/"))
        weights = list(self.model.parameters())
        for place, velocity in group("momentum/").items():
            weight = weights[int(place)]
            self.optimizer.state[weight]["momentum_buffer"] = torch.empty_like(weight).copy_(velocity)
        self.kept = group("kept/")
        self.history = [Epoch(**epoch) for epoch in record["history"]]
