"""Import a user's Python file by its path."""

import sys
from collections import defaultdict
from importlib import invalidate_caches
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from advbench.base.digests import digest
from advbench.base.errors import InputError
from advbench.base.sources import forget, imported_modules, is_edited, text_of

_by_folder: dict[Path, dict[Path, ModuleType]] = defaultdict(dict)
"""The files imported here, and the neighbours that they imported."""


def import_file(path: Path) -> ModuleType:
    """Run the file as it is now. It can import its neighbours, as it could if it were run as a script.

    Until one of them is edited it runs only once, so that a view and a model from one file mean the same classes.
    """
    path = path.expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"{path} is not a Python file. Check the path.")
    _enter(path.parent)
    before = dict(imported_modules())
    if path in before:
        return before[path]
    try:
        return _run(path)
    finally:
        for file, module in imported_modules().items():
            if file not in before and (file == path or _is_neighbour(file, module.__name__, path.parent)):
                _by_folder[path.parent][file] = module


def neighbours_imported(folder: Path) -> set[Path]:
    return set(_by_folder[folder])


def _run(path: Path) -> ModuleType:
    # Under its own name where that is free, so that a neighbour which imports it gets this module and not a second.
    found = find_spec(path.stem) if path.stem.isidentifier() and path.stem not in sys.modules else None
    name = path.stem if found and found.origin == str(path) else f"_advbench_file_{digest(str(path))}"
    spec = spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    # Python trusts cached bytecode if the size and the second match, which would hide a quick edit.
    cached_before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        forget(path)
        exec(compile(text_of(path), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        forget(path)
        raise InputError(f"{path} failed to import: {type(error).__name__}: {error}") from error
    finally:
        sys.dont_write_bytecode = cached_before
    return module


def _enter(folder: Path) -> None:
    """Make `import NAME` mean this folder's NAME as it is now, even if another user's folder has one too."""
    own = _by_folder[folder]
    if any(map(is_edited, own)):
        for file, module in own.items():
            _unload(module)
            forget(file)
        own.clear()
    for other, modules in _by_folder.items():
        for module in modules.values() if other != folder else ():
            top = folder / module.__name__.partition(".")[0]
            if top.is_dir() or top.with_suffix(".py").exists():
                _unload(module)
    sys.modules.update({module.__name__: module for module in own.values()})
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    invalidate_caches()


def _unload(module: ModuleType) -> None:
    if sys.modules.get(module.__name__) is module:
        del sys.modules[module.__name__]


def _is_neighbour(file: Path, name: str, folder: Path) -> bool:
    top = folder / name.partition(".")[0]
    return file.is_relative_to(top) or file == top.with_suffix(".py")
