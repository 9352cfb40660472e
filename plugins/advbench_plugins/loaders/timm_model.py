"""`timm:NAME`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from advbench import InputError, LoadedModel, Preprocessing, Threat, load_weights, read_weights
from advbench_plugins.architectures.libraries import unknown_to_timm
from advbench_plugins.loaders.fitted import Fitted

PREFIX = "timm:"
NEEDED = ("input_size", "crop_pct", "interpolation", "mean", "std")
OWN_FUNCTION = "Build the model in a file.py:function, with its normalisation inside."


def is_timm(spec: str) -> bool:
    return spec.startswith(PREFIX)


def preprocessing_in(record: Mapping[str, Any]) -> Preprocessing:
    _, height, width = record["input_size"]
    return Preprocessing(
        (height, width), record["crop_pct"], record["interpolation"], record.get("crop_mode") or "center"
    )


def _record(name: str) -> Mapping[str, Any]:
    """The record as its publisher wrote it. Once a model is built, timm has filled any gaps with ImageNet's values."""
    import timm

    source, bare = timm.models.parse_model_name(name)
    if source == "hf-hub":
        return timm.models.load_model_config_from_hf(bare)[0]
    if not timm.is_model(name):
        raise unknown_to_timm(name)
    record = timm.get_pretrained_cfg(name, allow_unregistered=True)
    return record.to_dict() if record and record.has_weights else {}


def load_timm(spec: str, _dataset: str, _threat: Threat, weights: Path | None = None) -> LoadedModel:
    import timm

    name = spec.removeprefix(PREFIX)
    try:
        record = _record(name)
        if missing := [field for field in NEEDED if not record.get(field)]:
            raise InputError(f"{spec} has no published record of its {', '.join(missing)}. {OWN_FUNCTION}")
        preprocessing = preprocessing_in(record)
        head = _head_in(weights, record) if weights else {}
        model = timm.create_model(name, pretrained=weights is None, **head)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"timm could not load {name} ({type(error).__name__}: {error}). "
            "Check the name and the connection, or give a downloaded file as --weights."
        ) from error
    if weights:
        load_weights(model, weights)
    fitted = Fitted(model, preprocessing, record["mean"], record["std"])
    arch = record.get("architecture") or name.partition(".")[0]
    return LoadedModel(fitted, name, arch, (), preprocessing, model, normalises=True)


def _head_in(weights: Path, record: Mapping[str, Any]) -> dict[str, Any]:
    """A fine-tuned checkpoint has its own number of classes."""
    layers = record.get("classifier") or "head"
    suffix = f".{layers if isinstance(layers, str) else layers[0]}.weight"
    heads = sorted((key, len(value)) for key, value in read_weights(weights).items() if f".{key}".endswith(suffix))
    return {"num_classes": min(heads, key=lambda head: len(head[0]))[1]} if heads else {}
