"""Read a user's checkpoint into a model, without running anything that is in it."""

import pickle
import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors.torch import load
from torch import Tensor, nn

from advbench.base.errors import InputError, unknown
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


BESIDE_THE_NETWORK = re.compile(r"(?i)loss|criterion|metric|acc(uracy)?(\b|_)|ema|avg|average|swa|teacher")
"""How training scripts name what a state dict holds besides the network."""
_KEY = ContextVar("weights_key", default="")


@contextmanager
def choosing_weights(key: str) -> Iterator[None]:
    """Whichever loader reads a checkpoint in here gets the state dict under this key."""
    token = _KEY.set(key)
    try:
        yield
    finally:
        _KEY.reset(token)


class _Skipped:
    def __init__(self, *_arguments: Any) -> None:
        pass

    def __setstate__(self, _state: Any) -> None:
        pass


class _SkippedMapping(_Skipped):
    def __new__(cls, *_arguments: Any) -> Any:
        # The restricted unpickler fills only the built-in mappings.
        return OrderedDict()


def _load_skipping(file: BinaryIO, names: Iterable[str]) -> Any:
    """An inert object takes the place of each of these classes and functions, so none of them is imported or run."""
    # One class for each name, because torch keeps its allowed names in a set and removes them by identity.
    stand_ins: list[Any] = [
        (type("Skipped", (_SkippedMapping if "dict" in name.lower() else _Skipped,), {}), name) for name in names
    ]
    file.seek(0)
    with torch.serialization.safe_globals(stand_ins):
        return torch.serialization.load(file, map_location="cpu", weights_only=True)


def _from_lightning(file: BinaryIO) -> Any:
    """Lightning keeps whatever the hyperparameters were. None for any other file."""
    with suppress(Exception):
        file.seek(0)
        found = _load_skipping(file, torch.serialization.get_unsafe_globals_in_checkpoint(file))
        if "state_dict" in found and {"pytorch-lightning_version", "hyper_parameters"} & found.keys():
            return found
    return None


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
            try:
                return _load_skipping(file, BOOKKEEPING)
            except pickle.UnpicklingError:
                if checkpoint := _from_lightning(file):
                    return checkpoint
                raise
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
    if key := _KEY.get():
        return _chosen(checkpoint, key, path)
    if _is_weights(checkpoint):
        return dict(checkpoint)
    found = [key for key, value in checkpoint.items() if _is_weights(value)] if isinstance(checkpoint, Mapping) else []
    chosen = [key for key in USUAL_KEYS if key in found][:1] or found
    if len(chosen) != 1:
        several = f"several sets of weights ({_some(chosen)}). Choose one with --weights-key."
        raise InputError(f"{path} holds {several if chosen else f'no state dict. {SAVE_ADVICE}'}")
    if len(found) > 1:
        say(f"{path} holds {_some(found)}. Using {chosen[0]}; --weights-key chooses another.")
    return dict(checkpoint[chosen[0]])


def _flattened(value: Any, prefix: str = "", depth: int = 6) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield prefix[:-1], value
    elif isinstance(value, Mapping) and depth:
        for name, item in value.items():
            yield from _flattened(item, f"{prefix}{name}.", depth - 1)


def _chosen(checkpoint: Any, key: str, path: Path) -> dict[str, Tensor]:
    """The key leads through the file's entries, or is a prefix within its state dict."""
    tensors = dict(_flattened(checkpoint))
    for prefix in (f"{start}{key.rstrip('.')}." for start in ("", *(f"{usual}." for usual in USUAL_KEYS))):
        if found := {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}:
            return found
    keys = {".".join(name.split(".")[:-1][: 1 + (name.partition(".")[0] in USUAL_KEYS)]) for name in tensors}
    raise unknown(f"--weights-key of {path}", key, sorted(filter(None, keys))[:30])


def _unwrapped(key: str) -> str:
    *owners, name = key.split(".")
    return ".".join([*(owner for owner in owners if owner not in WRAPPERS), name])


def _renamed(weights: Mapping[str, Tensor], wanted: Collection[str], path: Path) -> dict[str, Tensor]:
    """The weights under the model's names. Either side may have been wrapped or compiled, at any depth."""
    bare = {_unwrapped(key): value for key, value in weights.items()}
    names = {_unwrapped(key): key for key in wanted}
    if len(bare) < len(weights) or len(names) < len(wanted) or not names:
        return dict(weights)
    # Lightning and the like hold the network in an attribute, beside a loss, metrics and averaged copies.
    prefixes = Counter(
        key[:place]
        for key in bare
        for place in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[place:] in names
    )
    fullest = [prefix for prefix, count in prefixes.items() if count == max(prefixes.values())] or [""]
    prefix = min(fullest, key=lambda each: (bool(BESIDE_THE_NETWORK.search(each)), len(each)))
    own = {key: names.get(key.removeprefix(prefix)) if key.startswith(prefix) else None for key in bare}
    copies = tuple(each for each in fullest if each != prefix and BESIDE_THE_NETWORK.search(each))
    beside = [
        key
        for key, name in own.items()
        if not name
        and not (prefix and key.startswith(prefix))
        and (key.startswith(copies) or BESIDE_THE_NETWORK.search(key.partition(".")[0]))
    ]
    if left_out := set(beside):
        parts = list(dict.fromkeys(key.partition(".")[0] for key in beside))
        say(f"{path} also holds {_some(parts)}, which the model does not use. --weights-key chooses what to load.")
    return {name or key: bare[key] for key, name in own.items() if key not in left_out}


def load_weights(model: nn.Module, path: Path) -> None:
    """Fill every weight of the model from the file, or raise InputError."""
    own = model.state_dict(keep_vars=True)
    weights = _renamed(read_weights(path), own, path)
    try:
        missing, extra = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the model. {' '.join(str(error).split())[:1000]}") from None
    # A tied weight need be stored only once.
    filled = {id(own[key]) for key in weights if key in own}
    missing = [key for key in missing if id(own.get(key)) not in filled]
    if missing or extra:
        lists = [f"{title} keys: {_some(keys)}." for title, keys in (("Missing", missing), ("Extra", extra)) if keys]
        raise InputError(
            f"{path} does not fit the model. {' '.join(lists)} "
            "Check that they belong together, or choose a part of the file with --weights-key."
        )


def _some(keys: list[Any], most: int = 12) -> str:
    return ", ".join(map(str, keys[:most])) + (f" and {len(keys) - most} more" if len(keys) > most else "")
