"""`hf:OWNER/NAME`: an image classifier of the transformers library."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from advbench import InputError, LoadedModel, Preprocessing, Threat, require
from advbench_plugins.loaders.fitted import Fitted
from advbench_plugins.loaders.timm_model import OWN_FUNCTION

PREFIX = "hf:"
INTERPOLATIONS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
SQUASHED_FROM = 384
"""ConvNeXt's processor, which ResNets use too, does not crop at this size and above."""


def is_transformers(spec: str) -> bool:
    return spec.startswith(PREFIX)


def _sides(size: Any) -> tuple[int, int]:
    return (size["height"], size["width"]) if size.get("height") else (size["shortest_edge"],) * 2


def _preprocessing(settings: dict[str, Any]) -> Preprocessing:
    resized, interpolation = _sides(settings["size"]), INTERPOLATIONS[int(settings["resample"])]
    if settings.get("crop_pct") and resized[0] < SQUASHED_FROM:
        return Preprocessing(resized, settings["crop_pct"], interpolation)
    size = _sides(settings["crop_size"]) if settings.get("do_center_crop") else resized
    squashes = settings["size"].get("height") or settings.get("crop_pct")
    # Half a pixel more, since the resized side is rounded down.
    fraction = 1.0 if size == resized else size[0] / (resized[0] + 0.5)
    return Preprocessing(size, fraction, interpolation, "squash" if squashes else "center")


def _check_against(processor: Any, preprocessing: Preprocessing, mean: Any, std: Any, spec: str) -> None:
    """Processors have many options, so our reading of this one must give what it gives."""
    coarse = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize((500, 375), Image.Resampling.BICUBIC)
    theirs = np.asarray(processor(image, return_tensors="pt")["pixel_values"][0]).transpose(1, 2, 0) * std + mean
    ours = np.asarray(preprocessing(image)) / 255
    is_same = ours.shape == theirs.shape and np.abs(ours - theirs).mean() < 0.02
    require(is_same, f"{spec} preprocesses images in a way that advbench cannot follow. {OWN_FUNCTION}")


def load_transformers(spec: str, _dataset: str, _threat: Threat) -> LoadedModel:
    require(find_spec("transformers") is not None, f'{spec} needs transformers: pip install ".[hf]" in the checkout.')
    import transformers

    name = spec.removeprefix(PREFIX)
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        model, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
        preprocessing = _preprocessing(settings := processor.to_dict())
    except Exception as error:
        raise InputError(
            f"transformers could not load {name} as an image classifier ({type(error).__name__}: {error}). "
            "Check the name and the connection."
        ) from error
    missing = sorted(loading["missing_keys"])
    require(not missing, f"{spec} is no trained classifier: it lacks {', '.join(missing[:4])}. {OWN_FUNCTION}")
    mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0.0, 1.0)
    _check_against(processor, preprocessing, mean, std, spec)
    title = Path(name).name if Path(name).is_dir() else name
    fitted = Fitted(model, preprocessing, mean, std)
    return LoadedModel(fitted, title, model.config.model_type, (), preprocessing, model, normalises=True)
