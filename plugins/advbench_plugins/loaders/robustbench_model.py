"""`robustbench:NAME`. The library builds the model; its files are fetched and read here, where they can be checked."""

import os
import re
import shutil
import sys
import warnings
from collections.abc import Mapping
from contextlib import redirect_stdout
from difflib import get_close_matches
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from torch import nn

from advbench import InputError, LoadedModel, Preprocessing, Threat, read_checkpoint
from advbench_plugins.loaders.fitted import Fitted
from advbench_plugins.loaders.timm_model import preprocessing_in

PREFIX = "robustbench:"
FOLDER_VARIABLE = "ROBUSTBENCH_MODELS"
THREAT_MODELS = {"linf": "Linf", "l2": "L2"}
PREPROCESSING = {
    "Res256Crop224": Preprocessing((224, 224), 0.875),
    "BicubicRes256Crop224": Preprocessing((224, 224), 0.875, "bicubic"),
    "Res224": Preprocessing((224, 224), mode="squash"),
    "Crop288": Preprocessing((288, 288), mode="crop"),
}
NORMALISATION = ("mu", "sigma", "mean", "std")


def is_robustbench(spec: str) -> bool:
    return spec.startswith(PREFIX)


def _library() -> ModuleType:
    """robustbench.utils. The package's evaluation code imports modules that it does not install, and is not needed."""
    from unittest.mock import MagicMock

    absent = [name for name in ("autoattack", "autoattack.state", "pkg_resources") if name not in sys.modules]
    sys.modules.update({name: MagicMock() for name in absent})
    try:
        with warnings.catch_warnings(action="ignore"):
            library = import_module("robustbench.utils")
        # torchattacks installs an older copy under the same name.
        library.download_gdrive_new  # noqa: B018
        return library
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"This model needs the robustbench extra ({error}). In advbench's folder, run pip install '.[robustbench]'"
        ) from None
    finally:
        for name in absent:
            del sys.modules[name]


def _find(library: ModuleType, name: str, dataset: str, threat: Threat) -> tuple[str, str, Mapping[str, Any]]:
    """The zoo's data set, threat model and entry. One name can stand for several models."""
    zoo = {
        (images.value, norm.value, model): entry
        for images, norms in library.all_models.items()
        for norm, models in norms.items()
        for model, entry in models.items()
    }
    named = re.search(r"cifar-?100|cifar-?10|imagenet(?!-?100)", dataset.lower())
    found = [key for key in zoo if key[2] == name and (not named or key[0] == named[0].replace("-", ""))]
    found = [key for key in found if key[1] == THREAT_MODELS.get(threat.norm)] or found
    if len(found) == 1:
        return *found[0][:2], zoo[found[0]]
    if places := [f"{images}/{norm}" for images, norm, model in zoo if model == name]:
        raise InputError(f"RobustBench has {name} for {', '.join(places)}. Pick one with --dataset and --norm.")
    nearest = get_close_matches(name, {model for _, _, model in zoo}, n=3)
    raise InputError(
        f"RobustBench has no model {name!r}." + (f" Did you mean {' or '.join(nearest)}?" if nearest else "")
    )


def _download(fetch: Any, drive_id: str, destination: str | Path) -> None:
    """Only a file that reads as a checkpoint is kept."""
    path = Path(destination)
    with TemporaryDirectory(dir=path.parent, prefix=".download-") as folder:
        try:
            fetch(drive_id, scratch := Path(folder, path.name))
            read_checkpoint(scratch)
        except Exception as error:
            raise InputError(
                f"{path} is missing, and its download failed ({error}). "
                f"Fetch the Google Drive file {drive_id} by hand, and save it there."
            ) from None
        scratch.replace(path)


def _load_completely(load: Any, model: nn.Module, name: str, weights: Mapping[str, Any], dataset: Any) -> nn.Module:
    """The library forgives every missing key of some models once it has forgiven one, which leaves random weights."""
    optional = (*NORMALISATION, "num_batches_tracked")
    missing = [key for key in model.state_dict() if key not in weights and key.rpartition(".")[2] not in optional]
    if missing:
        raise RuntimeError(f"it lacks {len(missing)} keys, such as {', '.join(missing[:5])}")
    return load(model, name, weights, dataset)


def _read(file: str | Path, *_arguments: Any, **_options: Any) -> Any:
    return read_checkpoint(Path(file))


def _load(library: ModuleType, name: str, folder: Path, dataset: str, norm: str) -> nn.Module:
    from unittest.mock import patch

    replacements: dict[str, Any] = {
        "download_gdrive_new": partial(_download, library.download_gdrive_new),
        "_safe_load_state_dict": partial(_load_completely, library._safe_load_state_dict),
    }
    try:
        with patch.multiple(library, **replacements), patch("torch.load", _read), redirect_stdout(sys.stderr):
            return library.load_model(name, folder, dataset, norm)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"RobustBench could not load {name} from {folder / dataset / norm}: {str(error)[:1000]}. "
            "If the file there is another model's, delete it and run again."
        ) from error


def load_robustbench(spec: str, dataset: str, threat: Threat, weights: Path | None = None) -> LoadedModel:
    name, library = spec.removeprefix(PREFIX), _library()
    dataset, norm, entry = _find(library, name, dataset, threat)
    if weights is None:
        model = _load(library, name, Path(os.environ.get(FOLDER_VARIABLE) or "models").expanduser(), dataset, norm)
    else:
        model = _load_file(library, name, weights, dataset, norm, entry)
    network: Any = getattr(model, "model", model)
    arch = type(network).__name__
    if dataset != "imagenet":
        return LoadedModel(model, name, arch, normalises=True)
    stated = entry.get("preprocessing")
    preprocessing = PREPROCESSING[stated] if stated else preprocessing_in(network.default_cfg)
    return LoadedModel(Fitted(model, preprocessing, [0] * 3, [1] * 3), name, arch, (), preprocessing, normalises=True)


def _load_file(
    library: ModuleType, name: str, weights: Path, dataset: str, norm: str, entry: Mapping[str, Any]
) -> nn.Module:
    """Show the library a model folder that holds the user's file, so that it adapts the keys as it does for its own."""
    if not isinstance(entry["gdrive_id"], str) or not entry["gdrive_id"]:
        raise InputError(f"RobustBench does not keep {name} in one file of its own. Leave out --weights.")
    read_checkpoint(weights)
    with TemporaryDirectory() as folder:
        (place := Path(folder, dataset, norm)).mkdir(parents=True)
        shutil.copyfile(weights, place / f"{name}.pt")
        try:
            return _load(library, name, Path(folder), dataset, norm)
        except InputError as error:
            raise InputError(f"{weights} does not fit {name}: {str(error.__cause__ or error)[:1000]}") from None
