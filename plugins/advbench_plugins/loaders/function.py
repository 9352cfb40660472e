"""`file.py:function`."""

from pathlib import Path

from torch import nn

from advbench import InputError, LoadedModel, Threat, import_file


def is_function(spec: str) -> bool:
    return spec.rpartition(":")[0].endswith(".py")


def load_function(spec: str, _dataset: str, _threat: Threat) -> LoadedModel:
    place, _, name = spec.rpartition(":")
    function = getattr(import_file(Path(place)), name, None)
    if not callable(function):
        raise InputError(f"{place} has no function named {name!r}.")
    module = function()
    if not isinstance(module, nn.Module):
        raise InputError(f"{spec} returned {type(module).__name__}. It must return a torch.nn.Module.")
    return LoadedModel(module, name, type(module).__name__, [function])
