"""Train a model once: `$ADVBENCH_CACHE` keeps it under a key of its data, code, options, recipe and seed."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from advbench.hardware import describe_machine
from advbench.identity import code_digest, digest
from advbench.options import option_values
from advbench.progress import say
from advbench.storage import cache_folder, locked, slug
from advbench.training.checkpoint import UNFINISHED, is_trained, save_trained
from advbench.training.observer import Observer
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
            [recipe, asdict(training.threat), training.seed],
        )

    @property
    def folder(self) -> Path:
        return cache_folder() / f"{slug(self.training.defense.name)}-{self.key}"

    def obtain(self, device: torch.device, observers: Sequence[Observer]) -> Path:
        """The checkpoint's folder. Whoever takes the lock first trains, and the others wait for that model."""
        if not is_trained(self.folder):
            with locked(self.folder):
                if not is_trained(self.folder):
                    self._train(device, observers)
                    return self.folder
        say(f"{self.training.title}: already trained")
        return self.folder

    def _train(self, device: torch.device, observers: Sequence[Observer]) -> None:
        training = self.training
        weights, history = train(training, device, self.folder / UNFINISHED, observers)
        kept = kept_epoch(history, training.recipe)
        description = {
            **self.labels,
            "key": self.key,
            "defense": training.defense.name,
            "defense_options": option_values(training.defense),
            "shape": training.images.shape,
            "classes": training.images.classes,
            "recipe_values": asdict(training.recipe),
            "threat": asdict(training.threat),
            "seed": training.seed,
            "seconds": history[-1].seconds,
            "kept_epoch": kept.number,
            "flags": ["catastrophic-overfitting"] if kept.overfits_catastrophically else [],
            "history": [asdict(epoch) for epoch in history],
            "machine": describe_machine(device),
        }
        save_trained(self.folder, weights, description)
