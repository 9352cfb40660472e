"""What the experiments of one request share, so that plugins and data are loaded once."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from advbench.base.errors import InputError
from advbench.base.hardware import pick_device
from advbench.base.storage import read_record
from advbench.data.dataset import Dataset
from advbench.data.image_set import ImageSet
from advbench.data.preprocessing import Preprocessing
from advbench.plugins.preset import Preset
from advbench.plugins.registry import Registry
from advbench.runs.model_under_test import trained_folder
from advbench.runs.request import Request
from advbench.training.checkpoint import DESCRIPTION


class Workspace:
    """`remote_gpus` says that the work will be done on other machines' GPUs, whatever this one has."""

    def __init__(self, request: Request, *, remote_gpus: bool = False) -> None:
        self.registry, self.out = Registry(request.plugin), Path(request.out).expanduser()
        self.device = pick_device("cpu" if remote_gpus else request.device)
        self.preset = self._preset(request, "gpu" if remote_gpus or self.device.type != "cpu" else "cpu")
        folder = trained_folder(request.model)
        training = read_record(folder / DESCRIPTION) if folder else {}
        trained_on = "" if request.preset else training.get("dataset_path") or training.get("dataset")
        self.dataset_spec: str = request.dataset or trained_on or self.preset.dataset
        try:
            dataset = self.registry.dataset(self.dataset_spec)
        except InputError as error:
            if request.dataset or not trained_on:
                raise
            raise InputError(f"Give the --dataset or --plugin that {request.model} was trained with. {error}") from None
        # A set with no training split is divided, so that no model is scored on images that it learnt from.
        self.dataset: Dataset = (
            dataset.for_model_trained_on(training.get("dataset", "")) if request.model else dataset.for_training()
        )
        self.default_n = self.preset.n if request.preset or self.dataset_spec == self.preset.dataset else None
        self.split = cache(self._split)

    def _preset(self, request: Request, kind: str) -> Preset:
        if request.preset:
            return self.registry.get("presets", request.preset)
        role = "lends_on" if request.dataset else "default_on"
        preset = next((each for each in self.registry.all("presets") if getattr(each, role) == kind), None)
        if preset is None:
            raise InputError("No default preset is installed. Name one with --preset.")
        return replace(preset, n=None) if request.dataset else preset

    def _split(self, split: str, preprocessing: Preprocessing | None) -> ImageSet:
        return self.dataset.load(split, preprocessing)
