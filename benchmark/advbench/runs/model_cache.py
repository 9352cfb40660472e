"""Train a model once: `$ADVBENCH_CACHE` keeps it under a key of its data, code, options, recipe and seed."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from advbench.base.digests import digest
from advbench.base.hardware import describe_machine
from advbench.base.options import option_values
from advbench.base.progress import say
from advbench.base.storage import cache_folder, locked, slug, write_tensors
from advbench.models.fingerprint import code_digest
from advbench.plugins.versions import edits_of
from advbench.results.run_folder import RunFolder
from advbench.training.checkpoint import UNFINISHED, copy_trained, is_trained, save_trained
from advbench.training.observer import Epoch, Observer
from advbench.training.ranks import failing_together, from_first_rank, is_first_rank, world
from advbench.training.trainer import TRAINER_VERSION, Training, kept_epoch, train


@dataclass(frozen=True)
class CachedTraining:
    """`labels` is how boards describe the training: `dataset`, `arch`, `options` and `recipe`."""

    training: Training
    labels: dict[str, Any]

    @cached_property
    def key(self) -> str:
        training = self.training
        recipe = {
            name: value for name, value in asdict(training.recipe).items() if name not in ("extra", "description")
        }
        return digest(
            TRAINER_VERSION,
            [training.images.digest, training.extra and training.extra.digest, training.augment],
            code_digest(training.defense, training.build_network),
            [training.defense.name, option_values(training.defense), self.labels["arch"]],
            [recipe, training.threat.record, training.seed, *edits_of(training.threat)],
        )

    @property
    def folder(self) -> Path:
        return cache_folder() / f"{slug(self.training.defense.name)}-{self.key}"

    def recover(self, out: Path) -> None:
        """A run keeps a copy of its model, so a deleted cache need not mean training again."""
        if not is_trained(self.folder):
            for run in RunFolder.all_in(out):
                # A run that was merged in is a stranger's, whose word is no ground to skip a training.
                is_own = run.record.get("training_key") == self.key and not (run.path / "merged.json").exists()
                if is_own and is_trained(run.model_path):
                    copy_trained(run.model_path, self.folder)
                    return

    def check(self) -> None:
        """Raise now what training would refuse later."""
        self.training.check()

    def obtain(self, device: torch.device, observers: Sequence[Observer]) -> Path:
        """The checkpoint's folder. Whoever takes the lock first trains, and the others wait for that model."""
        self._once(lambda: is_trained(self.folder), lambda: self._train(device, observers, self.folder / UNFINISHED))
        return self.folder

    def epoch_weights(self, device: torch.device, observers: Sequence[Observer]) -> list[Path]:
        """A safetensors file for each epoch, with the state dict of the model as it would be evaluated then.

        Call this before `obtain`, and one training serves both. A model that is already cached is trained again, and
        stays as it is.
        """
        folder = self.folder / "epochs"
        paths = [folder / f"{number + 1:03}.safetensors" for number in range(self.training.recipe.epochs)]

        def save(_title: str, epoch: Epoch, model: nn.Module) -> None:
            write_tensors(paths[epoch.number - 1], model.state_dict(), asdict(epoch))

        def work() -> None:
            # A checkpoint of its own, because a plain run that was stopped has kept none of its epochs.
            self._train(device, [*observers, Observer("snapshots", save)], folder / UNFINISHED)

        self._once(lambda: is_trained(self.folder) and all(path.is_file() for path in paths), work)
        return paths

    def _once(self, is_done: Callable[[], bool], work: Callable[[], None]) -> None:
        with failing_together():
            # A finished model needs no lock, so the cache may be read-only.
            if not from_first_rank(is_done):
                with locked(self.folder) if is_first_rank() else nullcontext():
                    if not from_first_rank(is_done):
                        work()
                        return
        say(f"{self.training.title}: already trained")

    def _train(self, device: torch.device, observers: Sequence[Observer], checkpoint: Path) -> None:
        training = self.training
        weights, history, speedups = train(training, device, checkpoint, observers)
        if not is_first_rank():
            return
        kept = kept_epoch(history, training.recipe)
        flags = {"catastrophic-overfitting": kept.overfits_catastrophically, "extra-data": training.extra is not None}
        description = {
            **self.labels,
            "key": self.key,
            "defense": training.defense.name,
            "defense_options": option_values(training.defense),
            "shape": training.images.shape,
            "classes": training.images.classes,
            "recipe_values": asdict(training.recipe),
            "threat": training.threat.record,
            "seed": training.seed,
            "seconds": history[-1].seconds,
            "kept_epoch": kept.number,
            "flags": [flag for flag, applies in flags.items() if applies],
            "history": [asdict(epoch) for epoch in history],
            "speedups": speedups,
            "processes": world()[1],
            "machine": describe_machine(device),
        }
        if not is_trained(self.folder):
            save_trained(self.folder, weights, description)
        checkpoint.unlink(missing_ok=True)
