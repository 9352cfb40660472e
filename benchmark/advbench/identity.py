"""Digests of code, tensors and models. They decide what can be reused."""

import ast
import hashlib
import inspect
import json
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_HARNESS = Path(__file__).parent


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
    """A digest of the files that define these classes, functions or modules, and of the files that those import.

    Imports are followed through the author's own package and anything not installed, but not into libraries or the
    harness. Comments and layout do not count.
    """
    pending = [(path, _package_root(path)) for thing in things for path in _defining_files(thing)]
    sources: dict[Path, str] = {}
    while pending:
        path, root = pending.pop()
        if path not in sources and path.suffix == ".py" and not path.is_relative_to(_HARNESS):
            sources[path], imports = _parse(path.read_bytes())
            for found in _imported_files(imports, path):
                if found.is_relative_to(root) or not _is_installed(found):
                    pending.append((found, root))
    return digest(sorted(sources.values()))


def model_digest(model: nn.Module) -> str:
    """A digest of a model's weights, code and plain attributes, such as a noise level."""
    classes = {type(module) for module in model.modules() if not type(module).__module__.startswith("torch.")}
    settings = [
        (path, type(module).__name__, {name: _setting(value) for name, value in _public(module)})
        for path, module in model.named_modules()
    ]
    return digest(tensor_digest(model.state_dict() | dict(model.named_buffers())), code_digest(*classes), settings)


def _public(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in vars(module).items() if name not in vars(nn.Module()))


def _setting(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tensor_digest({"": value})
    if isinstance(value, tuple | list):
        return [_setting(item) for item in value]
    if isinstance(value, dict):
        return {str(name): _setting(item) for name, item in value.items()}
    return value if isinstance(value, bool | int | float | str) else type(value).__name__


def _defining_files(thing: Any) -> Iterator[Path]:
    if isinstance(thing, partial):
        for part in (thing.func, *filter(callable, (*thing.args, *thing.keywords.values()))):
            yield from _defining_files(part)
        return
    if inspect.ismodule(thing) or inspect.isroutine(thing):
        owners: list[Any] = [thing]
    else:
        owners = list(inspect.getmro(thing if inspect.isclass(thing) else type(thing)))
    for owner in owners:
        module = inspect.getmodule(owner)
        file = getattr(module, "__file__", None)
        if module and file and module.__name__.partition(".")[0] not in ("torch", *sys.stdlib_module_names):
            yield Path(file).resolve()


def _is_installed(path: Path) -> bool:
    return any(part in _LIBRARY_FOLDERS for part in path.parts) or path.is_relative_to(sysconfig.get_path("stdlib"))


def _package_root(path: Path) -> Path:
    """The outermost package that holds a file, or the file itself."""
    while (path.parent / "__init__.py").exists():
        path = path.parent
    return path


@cache
def _parse(source: bytes) -> tuple[str, list[tuple[int, str]]]:
    """A digest of the syntax tree, and each dotted name that it may import, with its number of leading dots."""
    tree = ast.parse(source)
    imports: list[tuple[int, str]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{alias.name}".strip(".")) for alias in node.names]
    return digest(ast.unparse(tree)), imports


def _imported_files(imports: Iterable[tuple[int, str]], importer: Path) -> Iterator[Path]:
    """The innermost module that each name reaches, found without running any of it."""
    for level, name in imports:
        folders = [str(importer.parents[level - 1])] if level else [str(importer.parent), *sys.path]
        origin = str(importer.parents[level - 1] / "__init__.py") if level else None
        parts = name.split(".")
        loaded = None if level else sys.modules.get(parts[0])
        for depth, part in enumerate(parts):
            spec = getattr(loaded, "__spec__", None) if loaded and depth == 0 else PathFinder.find_spec(part, folders)
            if spec is None:
                break
            origin = spec.origin or origin
            folders = [str(Path(spec.origin).parent)] if spec.origin else [str(Path(f, part)) for f in folders]
            if spec.submodule_search_locations is None:
                break
        if origin and Path(origin).is_file():
            yield Path(origin).resolve()
