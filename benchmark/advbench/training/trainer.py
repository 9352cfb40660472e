"""The training loop. Each epoch is seeded afresh, so a resumed run equals an uninterrupted one."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advbench.base.errors import PluginError, TrainingError, require
from advbench.base.progress import say, tracking
from advbench.base.randomness import derive_seed, preserving_global_state, seed_everything
from advbench.base.storage import read_tensors, write_tensors
from advbench.data.image_set import ImageSet
from advbench.models.adapter import as_module
from advbench.models.guard import frozen, in_eval_mode
from advbench.models.outputs import logits_in
from advbench.threats.threat import Threat
from advbench.training.batch import BatchNumber, Log
from advbench.training.batches import Batches
from advbench.training.defense import Batch, Defense
from advbench.training.monitor import accuracies
from advbench.training.network import Network
from advbench.training.observer import Epoch, Observer
from advbench.training.optimizers import Optimizers
from advbench.training.passes import FastPasses, choose_speedups
from advbench.training.ranks import averaging_gradients, from_first_rank, is_first_rank, mean_across_ranks, world
from advbench.training.recipe import Recipe

TRAINER_VERSION = 2
MONITORED_IMAGES = 128
STATISTICS_IMAGES = 1024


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
    teacher: nn.Module | None = None

    def network(self, seed: int, images: ImageSet, device: torch.device) -> Network:
        """Untrained, and normalising by the statistics of these images."""
        seed_everything(derive_seed(seed, "weights"), device)
        network = self.build_network()
        if network.learns_statistics:
            sample, _ = images.batch(range(len(images)))
            network.mean.copy_(sample.mean((0, 2, 3))[:, None, None])
            network.std.copy_(sample.std((0, 2, 3))[:, None, None].clamp_min(1e-3))
        return network

    def model(self, network: Network, images: ImageSet, device: torch.device) -> nn.Module:
        wrapped: Any = self.defense.wrap(network)
        self.defense.prepare(model := wrapped.to(device, memory_format=torch.channels_last), images)
        # What `prepare` added must reach the device too.
        return model.to(device)

    def teaching(self, device: torch.device) -> dict[str, Any]:
        """The fields of a batch that give it the teacher."""
        if self.teacher is None:
            return {}
        teacher = in_eval_mode(as_module(self.teacher, device)).requires_grad_(False)
        return {"teacher": lambda images: logits_in(teacher(images))}

    def check(self) -> None:
        count, held_out, ranks = len(self.images), self.recipe.validation, world()[1]
        require(
            count >= held_out + 2,
            f"{count} training images are too few, with {held_out} held out for validation. "
            "Give more images, or --set recipe.validation to fewer.",
        )
        size = min(self.recipe.batch_size, count - held_out)
        require(
            size % ranks == 0 and size >= 2 * ranks,
            f"A batch of {size} cannot be shared evenly among {ranks} processes, with at least 2 images for each. "
            "Change the number of processes, or --set recipe.batch_size.",
        )


class Trained(NamedTuple):
    weights: dict[str, Tensor]
    history: list[Epoch]
    speedups: tuple[str, ...]
    optimizers: list[dict[str, Any]]


def kept_epoch(history: Sequence[Epoch], recipe: Recipe) -> Epoch:
    return max(history, key=lambda epoch: (epoch.many_steps, epoch.clean)) if recipe.validation else history[-1]


def train(training: Training, device: torch.device, checkpoint: Path, observers: Sequence[Observer] = ()) -> Trained:
    """`checkpoint` is written after each epoch, and resumed from."""
    with preserving_global_state(device), torch.enable_grad(), tracking(f"training {training.title}") as show:
        trainer = Trainer(training, device)
        if saved := from_first_rank(lambda: read_tensors(checkpoint) if checkpoint.exists() else None):
            trainer.restore(*saved)
            say(f"{training.title}: resuming after epoch {len(trainer.history)}")
        while len(trainer.history) < training.recipe.epochs:
            epoch = trainer.run_epoch(show)
            if epoch is None:
                kept = f"The last good epoch is kept in {checkpoint}. " if trainer.history else ""
                raise TrainingError(
                    f"Training {training.title} stopped: the loss turned NaN or infinite in epoch "
                    f"{len(trainer.history) + 1}. {kept}Try a lower rate, with --set recipe.lr=..."
                )
            if is_first_rank():
                with frozen(trainer.evaluated):
                    for observer in observers:
                        observer.see(training.title, epoch, trainer.evaluated)
                write_tensors(checkpoint, *trainer.state())
    return Trained(
        trainer.kept or trainer.evaluated.state_dict(), trainer.history, trainer.speedups, trainer.optimizers.describe()
    )


class Trainer:
    """`evaluated` is the model itself, or the moving average of its weights."""

    def __init__(self, training: Training, device: torch.device) -> None:
        training.check()
        self.training, self.recipe, self.device = training, training.recipe, device
        order = torch.randperm(len(training.images), generator=torch.Generator().manual_seed(0))
        held_out = self.recipe.validation
        images = training.images.subset(order[held_out:].sort().values) if held_out else training.images
        self.monitored = training.images.subset(order[: held_out or MONITORED_IMAGES])
        self.batches = Batches(images, training.extra, self.recipe, training.augment, device)

        sample = training.images.subset(order[held_out:][:STATISTICS_IMAGES])
        network = training.network(training.seed, sample, device)
        self.passes = FastPasses(choose_speedups(network, len(images) * self.recipe.epochs, device))
        self.speedups = self.passes.speedups
        # The monitor's few passes, at other batch sizes, would not repay their compilation.
        self.monitor_passes = FastPasses(tuple(name for name in self.speedups if name != "compile"))
        self.model = training.model(network, self.batches.sources[0][0], device)
        self.teaching = training.teaching(device)

        self.evaluated = copy.deepcopy(self.model) if self.recipe.average else self.model
        self.shared_loss = averaging_gradients(self.model)
        self.optimizers = Optimizers(training.defense, self.model, self.recipe, self.recipe.epochs * self.batches.count)
        self.history: list[Epoch] = []
        self.kept: dict[str, Tensor] = {}
        self.total_loss, self.total_rate, self.updates, self.log = torch.zeros((), device=device), 0.0, 0, Log()

    def _update(self, compute_loss: Callable[[], Tensor], optimizer: int | None = None) -> None:
        self.optimizers.descend(loss := self.shared_loss(compute_loss), optimizer)
        self.total_loss += loss.detach()
        self.updates += 1

    def _average(self, step: int) -> None:
        # The warm-up keeps the random first weights out of a short run's average.
        decay = min(self.recipe.average, (step + 1) / (step + 10))
        pairs = zip(self.evaluated.state_dict().values(), self.model.state_dict().values(), strict=True)
        means, weights = [], []
        for mean, weight in pairs:
            if mean.is_floating_point():
                means.append(mean)
                weights.append(weight)
            else:
                mean.copy_(weight)
        torch._foreach_lerp_(means, weights, 1 - decay)

    def take_steps(self, show: Callable[[float], None]) -> None:
        """The next epoch's steps. Nothing here waits for the device."""
        training, number, count = self.training, len(self.history), self.batches.count
        seed_everything(derive_seed(training.seed, "epoch", number, world()[0]), self.device)
        batches = self.batches.epoch(derive_seed(training.seed, "order", number), *world())
        self.model.train()
        self.total_loss.zero_()
        self.total_rate, self.log = 0.0, Log()
        with self.passes.within(self.model), self.optimizers.refusing_others():
            for index, (images, labels, ids) in enumerate(batches):
                step = number * count + index
                progress = (step + 0.5) / (self.recipe.epochs * count)
                self.total_rate += self.optimizers.begin_step(progress)
                threat = training.threat.members[step % len(training.threat.members)]
                batch = Batch(images, labels, threat, BatchNumber(index), progress, ids, self.log, **self.teaching)
                training.defense.step(self.model, batch, self._update)
                self.optimizers.end_step()
                if self.recipe.average:
                    self._average(step)
                show(progress)

    def run_epoch(self, show: Callable[[float], None]) -> Epoch | None:
        """Train for one more epoch and log it. Returns None, and logs nothing, if training diverged."""
        began = time.perf_counter()
        self.take_steps(show)
        if not self.updates:
            raise PluginError(
                f"{self.training.defense.name}.step never called `update`, so there is no loss to log. Take each step "
                "with update(lambda: loss). For an optimiser of your own, write the defense's `optimizers` method."
            )
        # Each rank has normalised its own images, and only the first one's statistics are saved.
        for buffer in dict.fromkeys([*self.model.buffers(), *self.evaluated.buffers()]):
            if buffer.is_floating_point():
                buffer.copy_(mean_across_ranks(buffer))
        loss = float(mean_across_ranks(self.total_loss)) / self.batches.count
        if not math.isfinite(loss) or any(tensor.isnan().any() for tensor in self.model.state_dict().values()):
            return None
        seconds = time.perf_counter() - began + (self.history[-1].seconds if self.history else 0)
        with frozen(self.evaluated), self.monitor_passes.within(self.evaluated):
            size = self.batches.size // world()[1]
            clean, one_step, many = accuracies(self.evaluated, self.monitored, self.training.threat, size, self.device)
        number, attacked = len(self.history) + 1, self.passes.saw_attack
        logged = {name: mean if math.isfinite(mean) else None for name, mean in self.log.means().items()}
        rate = self.total_rate / self.batches.count
        epoch = Epoch(number, self.recipe.epochs, loss, seconds, clean, one_step, many, attacked, rate, logged)
        self.history.append(epoch)
        if self.recipe.validation and kept_epoch(self.history, self.recipe) is epoch:
            self.kept = copy.deepcopy(self.evaluated.state_dict())
        return epoch

    def _live_tensors(self) -> dict[str, Tensor]:
        """All that the next step depends on, with the buffers that a state dict leaves out."""
        groups = {
            "model": self.model.state_dict() | dict(self.model.named_buffers()),
            "average": self.evaluated.state_dict() if self.recipe.average else {},
        }
        return {f"{group}/{name}": tensor for group, members in groups.items() for name, tensor in members.items()}

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        kept = {f"kept/{name}": tensor for name, tensor in self.kept.items()}
        tensors, optimizers = self.optimizers.state()
        record = {"history": [asdict(epoch) for epoch in self.history], "optimizers": optimizers}
        return self._live_tensors() | kept | tensors, record

    def restore(self, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
        for name, tensor in self._live_tensors().items():
            tensor.copy_(tensors[name])
        self.kept = {name.removeprefix("kept/"): tensors[name] for name in tensors if name.startswith("kept/")}
        self.history = [Epoch(**epoch) for epoch in record["history"]]
        self.optimizers.restore(tensors, record.get("optimizers"), len(self.history) * self.batches.count)
        self.passes.saw_attack = self.history[-1].attacked
