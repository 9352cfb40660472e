"""`file.py:function` and `package.module:function`."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType

from torch import nn

from advbench import InputError, LoadedModel, Preprocessing, Threat, import_file


def is_in_file(spec: str) -> bool:
    return spec.rpartition(":")[0].endswith(".py")


def is_in_module(spec: str) -> bool:
    place, _, name = spec.partition(":")
    return all(part.isidentifier() for part in (*place.split("."), *name.split(".")))


@contextmanager
def _explained(spec: str) -> Iterator[None]:
    """Turn whatever a user's code raises into a message that says where."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__)[2:] if Path(frame.filename).is_file()]
        own = [frame for frame in frames if not re.search("(site|dist)-packages|importlib", frame.filename)] or frames
        where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise InputError(
            f"{spec} raised {type(error).__name__}{where}: {error}. "
            "It is called with no arguments, and must return the model."
        ) from error


def _import(place: str) -> ModuleType:
    if place.endswith(".py"):
        return import_file(Path(place))
    # `python -m` can import from the current folder, and an installed command should do the same.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return import_module(place)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {place}: {error}. Install it, or give a path as file.py:function.") from None


def load_function(spec: str, _dataset: str, _threat: Threat) -> LoadedModel:
    place, _, name = spec.rpartition(":")
    # Standard output is kept for --json.
    with redirect_stdout(sys.stderr), _explained(spec):
        source = _import(place)
        try:
            function = attrgetter(name)(source)
        except AttributeError:
            raise InputError(f"{place} has no function named {name!r}. Check the spelling.") from None
        module = function if isinstance(function, nn.Module) else function()
    if not isinstance(module, nn.Module):
        raise InputError(f"{spec} returned {type(module).__name__}. It must return a torch.nn.Module.")
    stated = getattr(module, "preprocessing", None)
    preprocessing = stated if isinstance(stated, Preprocessing) else None
    return LoadedModel(module, name, type(module).__name__, [source, function], preprocessing)
