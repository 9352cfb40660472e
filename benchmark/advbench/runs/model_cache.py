"""Train a model once: `$ADVBENCH_CACHE` keeps it under a key of its data, code, options, seed and start."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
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
from advbench.base.storage import cache_folder, locked, read_record, slug, write_record, write_tensors
from advbench.data.preprocessing import Preprocessing
from advbench.models.fingerprint import code_digest
from advbench.plugins.versions import edits_of
from advbench.results.run_folder import RunFolder
from advbench.training.checkpoint import START, UNFINISHED, copy_trained, is_trained, save_trained
from advbench.training.observer import Epoch, Observer
from advbench.training.ranks import failing_together, from_first_rank, is_first_rank, world
from advbench.training.start import is_same_start, start_of
from advbench.training.trainer import TRAINER_VERSION, Training, kept_epoch, train


@dataclass(frozen=True)
class CachedTraining:
    """`labels` describe the training for boards and for rebuilding it. `inputs` are digests of the models it reads."""

    training: Training
    labels: dict[str, Any]
    out: Path
    inputs: Sequence[str] = ()
    preprocessing: Preprocessing | None = None

    def _key_with(self, seed: int | None) -> str:
        training = self.training
        unkeyed = ("extra", "description", *(["optimizer"] if training.recipe.optimizer == "sgd" else []))
        recipe = {name: value for name, value in asdict(training.recipe).items() if name not in unkeyed}
        return digest(
            TRAINER_VERSION,
            [training.images.digest, training.extra and training.extra.digest, training.augment],
            self._code,
            [training.defense.name, option_values(training.defense), self.labels["arch"]],
            [recipe, training.threat.record, seed, *edits_of(training.threat), *self.inputs],
        )

    @cached_property
    def _code(self) -> str:
        return code_digest(self.training.defense, self.training.build_network)

    @cached_property
    def _start(self) -> dict[str, Any]:
        """Trainings with the same code that start otherwise are told apart by their `variant`."""
        code, start = self._key_with(None), start_of(self.training)
        paths = [
            *cache_folder().glob(f"{slug(self.training.defense.name)}-*/{START}"),
            *self.out.glob(f"runs/*/model/{START}"),
        ]
        known = [each for each in map(read_record, sorted(paths)) if each["code"] == code]
        if same := [each for each in known if is_same_start(each["start"], start)]:
            return same[0]
        # A defense that draws from generators of its own never starts alike, and must not train again for that.
        start = start if not known or is_same_start(start, start_of(self.training)) else None
        if known and start is None:
            return known[0]
        return {
            "code": code,
            "start": start,
            "variant": digest(sorted({each["variant"] for each in known})) if known else "",
        }

    @cached_property
    def _variant(self) -> str:
        with failing_together():
            return from_first_rank(lambda: self._start["variant"])

    @cached_property
    def key(self) -> str:
        key = self._key_with(self.training.seed)
        return digest(key, self._variant) if self._variant else key

    @property
    def method(self) -> str:
        """What its seeds have in common."""
        return digest(self._key_with(None), self._variant)

    @property
    def folder(self) -> Path:
        return cache_folder() / f"{slug(self.training.defense.name)}-{self.key}"

    def recover(self) -> None:
        """A run keeps a copy of its model, so a deleted cache need not mean training again."""
        if not is_trained(self.folder):
            for run in RunFolder.all_in(self.out):
                # A run that was merged in is a stranger's, whose word is no ground to skip a training.
                is_own = run.record.get("training_key") == self.key and not run.merge_path.exists()
                if is_own and is_trained(run.model_path):
                    copy_trained(run.model_path, self.folder)
                    return

    def check(self) -> None:
        """Raise now what training would refuse later."""
        self.training.check()

    def obtain(self, device: torch.device, observers: Sequence[Observer]) -> Path:
        """The checkpoint's folder. Whoever takes the lock first trains, and the others wait for that model."""
        self._once(lambda: is_trained(self.folder), lambda: self._train(device, observers, self.folder / UNFINISHED))
        # A training of format 1 gets its start now, unless the cache is read-only.
        with suppress(OSError):
            self._record_start()
        return self.folder

    def _record_start(self) -> None:
        if is_first_rank() and not (self.folder / START).exists():
            write_record(self.folder / START, self._start)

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
        self._record_start()
        weights, history, speedups, optimizers = train(training, device, checkpoint, observers)
        if not is_first_rank():
            return
        kept = kept_epoch(history, training.recipe)
        flags = {"catastrophic-overfitting": kept.overfits_catastrophically, "extra-data": training.extra is not None}
        description = {
            **self.labels,
            "key": self.key,
            "method": self.method,
            "optimizers": optimizers,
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
