"""Read a user's checkpoint into a model, without running anything that is in it."""

import pickle
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor, nn

from advbench.base.errors import InputError
from advbench.base.limits import opened_archive
from advbench.base.progress import say

USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
WRAPPERS = ("module", "_orig_mod")
# Training scripts save their arguments and best accuracy beside the weights. These are skipped, not rebuilt.
BOOKKEEPING = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
)
SAVE_ADVICE = "Save the weights alone, with torch.save(model.state_dict(), file) or as safetensors."


class _Skipped:
    def __init__(self, *_arguments: Any) -> None:
        pass

    def __setstate__(self, _state: Any) -> None:
        pass


# One class for each name, because torch keeps its allowed names in a set and removes them by identity.
_STAND_INS: list[Any] = [(type("Skipped", (_Skipped,), {}), name) for name in BOOKKEEPING]


def read_checkpoint(path: Path) -> Any:
    """The tensors and plain values in a safetensors or `torch.save` file, on the CPU."""
    if not path.is_file():
        raise InputError(f"The checkpoint {path} is not a file. Check the path.")
    try:
        with path.open("rb") as file:
            start = file.read(64)
            file.seek(0)
            _refuse_text(start, path)
            if start[8:9] == b"{":
                return load(file.read())
            if start.startswith(b"PK"):
                with opened_archive(path) as archive:
                    if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                        raise InputError(f"{path} is a TorchScript program, which advbench does not run. {SAVE_ADVICE}")
            with torch.serialization.safe_globals(_STAND_INS):
                return torch.serialization.load(file, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except Exception as error:
        # torch's own message advises turning the protection off, so only the facts in it are passed on.
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{path} is a pickle of Python objects ({found[1]}), and loading those can run code. {SAVE_ADVICE}"
            ) from None
        raise InputError(
            f"{path} is cut short, damaged or not a checkpoint ({type(error).__name__}). Fetch it again. {SAVE_ADVICE}"
        ) from None


def _refuse_text(start: bytes, path: Path) -> None:
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)", start, re.IGNORECASE):
        raise InputError(f"{path} is a web page, not a checkpoint. Its download failed: delete it and fetch it again.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not a checkpoint. Run `git lfs pull`.")


def _is_weights(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    entries = [item for key, item in value.items() if not str(key).endswith("_extra_state")]
    return bool(entries) and all(isinstance(key, str) for key in value) and all(map(torch.is_tensor, entries))


def read_weights(path: Path) -> dict[str, Tensor]:
    """The state dict in a checkpoint, whether it is the whole file or one entry."""
    checkpoint = read_checkpoint(path)
    if _is_weights(checkpoint):
        return dict(checkpoint)
    found = [key for key, value in checkpoint.items() if _is_weights(value)] if isinstance(checkpoint, Mapping) else []
    chosen = [key for key in USUAL_KEYS if key in found][:1] or found
    if len(chosen) != 1:
        held = f"several sets of weights ({_some(chosen)})" if chosen else "no state dict"
        raise InputError(f"{path} holds {held}. {SAVE_ADVICE}")
    if len(found) > 1:
        say(f"{path} holds {_some(found)}. Using {chosen[0]}.")
    return dict(checkpoint[chosen[0]])


def _unwrapped(key: str) -> str:
    *owners, name = key.split(".")
    return ".".join([*(owner for owner in owners if owner not in WRAPPERS), name])


def _renamed(weights: Mapping[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
    """The weights under the model's names. Either side may have been wrapped or compiled, at any depth."""
    bare = {_unwrapped(key): value for key, value in weights.items()}
    names = {_unwrapped(key): key for key in wanted}
    if len(bare) < len(weights) or len(names) < len(wanted):
        return dict(weights)
    # Lightning and the like hold the whole network in one attribute.
    if names.keys().isdisjoint(bare) and len({key.partition(".")[0] for key in bare}) == 1:
        inner = {key.partition(".")[2]: value for key, value in bare.items()}
        bare = bare if names.keys().isdisjoint(inner) else inner
    return {names.get(key, key): value for key, value in bare.items()}


def load_weights(model: nn.Module, path: Path) -> None:
    """Fill every weight of the model from the file, or raise InputError."""
    own = model.state_dict(keep_vars=True)
    weights = _renamed(read_weights(path), own)
    try:
        missing, extra = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the model. {' '.join(str(error).split())[:1000]}") from None
    # A tied weight need be stored only once.
    filled = {id(own[key]) for key in weights if key in own}
    missing = [key for key in missing if id(own.get(key)) not in filled]
    if missing or extra:
        lists = [f"{title} keys: {_some(keys)}." for title, keys in (("Missing", missing), ("Extra", extra)) if keys]
        raise InputError(f"{path} does not fit the model. {' '.join(lists)} Check that they belong together.")


def _some(keys: list[Any], most: int = 12) -> str:
    return ", ".join(map(str, keys[:most])) + (f" and {len(keys) - most} more" if len(keys) > most else "")
