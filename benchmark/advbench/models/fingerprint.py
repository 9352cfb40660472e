"""Digests of code and of models. They decide what can be reused."""

import inspect
from argparse import Namespace
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advbench.base.digests import digest, tensor_digest
from advbench.base.sources import code_of, files_behind, namespace_of

_BOOKKEEPING = frozenset(vars(nn.Module()))


def code_digest(*things: Any, installed: bool = True) -> str:
    """A digest of the code behind these classes, functions or modules. Comments, docstrings and layout do not count."""
    texts = sorted(map(code_of, files_behind(*things, installed=installed)))
    return digest(texts, sorted(digest(values) for thing in things if (values := _bound_values(thing))))


def _bound_values(thing: Any) -> list[Any]:
    """What a partial or a closure holds. It may have been written in a file that the code itself never imports."""
    if isinstance(thing, partial) or (inspect.isfunction(thing) and thing.__closure__):
        return [_described(thing, set())]
    # Only a class that a function made can hold that function's arguments.
    made = [
        base for base in (thing if inspect.isclass(thing) else type(thing)).__mro__ if "<locals>" in base.__qualname__
    ]
    members = [each for base in made for name, each in vars(base).items() if name[:2] != "__" or name == "__call__"]
    return [_described(each, set()) for each in members]


def model_digest(model: nn.Module) -> str:
    """A digest of a model's weights, code and plain attributes, such as a noise level."""
    return digest(_described(model, set()))


def _described_model(model: nn.Module, seen: set[int]) -> list[Any]:
    modules = dict(model.named_modules())
    seen.update(map(id, modules.values()))
    kinds = list(
        dict.fromkeys(type(each) for each in modules.values() if not type(each).__module__.startswith("torch."))
    )
    # A forward method may call a network that it finds among its file's globals.
    held = [value for kind in kinds for value in namespace_of(kind).values() if isinstance(value, nn.Module | Tensor)]
    return [
        tensor_digest(model.state_dict() | dict(model.named_buffers())),
        code_digest(*kinds, installed=False),
        [(path, type(module).__name__, _described(_attributes(module), seen)) for path, module in modules.items()],
        _described([value for value in held if id(value) not in seen], seen),
    ]


def _attributes(module: nn.Module) -> Any:
    if isinstance(module, torch.jit.ScriptModule):
        # TorchScript keeps its code in the file that holds the weights.
        return getattr(module, "code", None)
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def _described(value: Any, seen: set[int]) -> Any:
    """A JSON-like account of a value. `seen` holds the objects accounted for already, since they may form a cycle."""
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return tensor_digest({"": value})
    if isinstance(value, np.ndarray | np.generic):
        return _described(value.tolist(), seen)
    if isinstance(value, tuple | list):
        return [_described(item, seen) for item in value]
    if isinstance(value, dict):
        return [_described([name, item], seen) for name, item in value.items()]
    if isinstance(value, Enum):
        return value.name
    if inspect.isclass(value) or inspect.isbuiltin(value):
        return value.__name__
    if id(value) in seen:
        return type(value).__name__
    if isinstance(value, nn.Module):
        return _described_model(value, seen)
    seen.add(id(value))
    return _described(_parts(value), seen)


def _parts(value: Any) -> Any:
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        parts = [value.__name__, value.__defaults__]
        for cell in value.__closure__ or ():
            with suppress(ValueError):
                parts.append(cell.cell_contents)
        return parts
    if is_dataclass(value) or isinstance(value, SimpleNamespace | Namespace):
        return getattr(value, "__dict__", None)
    return type(value).__name__
