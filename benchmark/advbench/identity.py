"""Digests of code, tensors and models. They decide what can be reused."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advbench.sources import files_behind, parsed, text_of

_BOOKKEEPING = frozenset(vars(nn.Module()))


def digest(*parts: Any) -> str:
    """A key for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def tensor_digest(tensors: Mapping[str, Any]) -> str:
    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        if isinstance(tensor, Tensor):
            total.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
            total.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()[:20]


def code_digest(*things: Any) -> str:
    """A digest of the code behind these classes, functions or modules. Comments, docstrings and layout do not count."""
    texts = sorted(parsed(text_of(path))[0] for path in files_behind(*things))
    return digest(texts, sorted(digest(values) for thing in things if (values := _bound_values(thing))))


def _bound_values(thing: Any) -> list[Any]:
    """What a partial or a closure holds. It may have been written in a file that the code itself never imports."""
    if isinstance(thing, partial):
        return [_setting(thing), _bound_values(thing.func)]
    if inspect.isfunction(thing):
        values = []
        for cell in thing.__closure__ or ():
            with suppress(ValueError):
                values.append(_setting(cell.cell_contents))
        return values
    kind = thing if inspect.isclass(thing) else type(thing)
    # Only a class that a function made can hold that function's arguments.
    made = [base for base in inspect.getmro(kind) if "<locals>" in base.__qualname__]
    members = [each for base in made for name, each in vars(base).items() if name[:2] != "__" or name == "__call__"]
    return [_bound_values(each) if inspect.isfunction(each) else _setting(each) for each in members]


def model_digest(model: nn.Module) -> str:
    """A digest of a model's weights, code and plain attributes, such as a noise level."""
    classes = {type(module) for module in model.modules() if not type(module).__module__.startswith("torch.")}
    settings = [(path, type(module).__name__, _settings(module)) for path, module in model.named_modules()]
    return digest(tensor_digest(model.state_dict() | dict(model.named_buffers())), code_digest(*classes), settings)


def _settings(module: nn.Module) -> Any:
    attributes = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    # TorchScript keeps its code in the file that holds the weights.
    script = getattr(module, "code", None) if isinstance(module, torch.jit.ScriptModule) else None
    return _setting(attributes if script is None else script)


def _setting(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tensor_digest({"": value})
    if isinstance(value, np.ndarray | np.generic):
        return _setting(value.tolist())
    if isinstance(value, tuple | list):
        return [_setting(item) for item in value]
    if isinstance(value, dict):
        return {str(name): _setting(item) for name, item in value.items()}
    if isinstance(value, partial):
        return _setting([value.func, value.args, value.keywords])
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    if is_dataclass(value) or isinstance(value, SimpleNamespace):
        return _setting(getattr(value, "__dict__", None))
    if isinstance(value, Enum):
        return value.name
    return value if isinstance(value, bool | int | float | str) else type(value).__name__
