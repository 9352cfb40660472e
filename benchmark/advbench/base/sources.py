"""Which Python files lie behind a class or a function, and the text of each that this process runs.

A file's text is kept from when it was imported. Were it read later, an edit during a run would file the old code's
results under the new code's key.
"""

import ast
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_HARNESS = Path(__file__).resolve().parents[__name__.count(".") - 1]
_STANDARD_LIBRARY = str(Path(sysconfig.get_path("stdlib")))

_texts: dict[Path, bytes] = {}
_modules: dict[Path, ModuleType] = {}
_library_names: set[str] = set()


def text_of(path: Path) -> bytes:
    if path not in _texts:
        _texts[path] = path.read_bytes()
    return _texts[path]


def is_edited(path: Path) -> bool:
    return path in _texts and not (path.is_file() and path.read_bytes() == _texts[path])


def forget(path: Path) -> None:
    _texts.pop(path, None)
    _modules.pop(path, None)


def imported_modules() -> dict[Path, ModuleType]:
    """The modules imported so far, less libraries. The text of any that is new is kept from now on."""
    for name in sorted(sys.modules.keys() - _library_names):
        file = getattr(module := sys.modules.get(name), "__dict__", {}).get("__file__")
        if module and isinstance(file, str):
            if not (path := _editable_file(file)):
                _library_names.add(name)
            elif path not in _modules and path.is_file():
                _modules[path] = module
                text_of(path)
    return _modules


@cache
def _editable_file(file: str) -> Path | None:
    return Path(file).resolve() if file.endswith(".py") and not _is_installed(file) else None


def _is_installed(file: str | Path) -> bool:
    text = str(file)
    return "site-packages" in text or "dist-packages" in text or text.startswith(_STANDARD_LIBRARY)


def files_behind(*things: Any, installed: bool = True) -> set[Path]:
    """The files that define these classes, functions or modules, and the files that those import.

    Imports are followed through the author's own package and anything not installed, but not into libraries or the
    harness. Without `installed`, no installed file counts.
    """
    modules = imported_modules()
    pending = [(path, _package_root(path)) for thing in things for path in _defining_files(thing)]
    pending = [step for step in pending if installed or not _is_installed(step[0])]
    seen: set[tuple[Path, Path]] = set()
    while pending:
        path, root = step = pending.pop()
        if step not in seen and path.suffix == ".py" and not path.is_relative_to(_HARNESS):
            seen.add(step)
            reached = [*_imported_files(_parsed(text_of(path))[1], path), *_held_files(modules.get(path))]
            pending += [(found, root) for found in reached if found.is_relative_to(root) or not _is_installed(found)]
    return {path for path, _ in seen}


def code_of(path: Path) -> str:
    return _parsed(text_of(path))[0]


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
        names = namespace_of(owner)
        file, package = names.get("__file__"), names.get("__name__", "").partition(".")[0]
        if file and package != "torch" and not (package in sys.stdlib_module_names and _is_installed(file)):
            yield Path(file).resolve()


def namespace_of(owner: Any) -> dict[str, Any]:
    """The globals of the module that defines `owner`. Two users' folders may each have a module of the same name."""
    if inspect.isfunction(owner):
        return getattr(inspect.unwrap(owner), "__globals__", owner.__globals__)
    if inspect.isclass(owner):
        for module in _modules.values():
            if module.__name__ == owner.__module__ and vars(module).get(owner.__name__) is owner:
                return vars(module)
    return getattr(inspect.getmodule(owner), "__dict__", {})


def _held_files(module: ModuleType | None) -> Iterator[Path]:
    """What a module imported by other means than an import statement shows among its globals."""
    for value in list(vars(module).values()) if module else ():
        # Which of its submodules a package holds depends on what else has been imported.
        if inspect.ismodule(value) and module and value.__name__.startswith(f"{module.__name__}."):
            continue
        if inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value):
            file = namespace_of(value).get("__file__")
            if isinstance(file, str) and (path := _editable_file(file)) in _modules and path:
                yield path


def _package_root(path: Path) -> Path:
    """The outermost package that holds a file, or the file itself."""
    while (path.parent / "__init__.py").exists() and path != path.parent:
        path = path.parent
    return path


@cache
def _parsed(text: bytes) -> tuple[str, list[tuple[int, str]]]:
    """The code less comments, docstrings and layout, and each name that it may import, with its leading dots' count."""
    try:
        tree = ast.parse(text)
    except SyntaxError:
        # A file that is imported only on a branch not taken need not be valid.
        return repr(text), []
    imports: list[tuple[int, str]] = []
    for node in _statements(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{alias.name}".strip(".")) for alias in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [line for line in node.body if not _is_prose(line)]
    return ast.unparse(tree), imports


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but it skips expressions, which are most of a large library's nodes."""
    yield node
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
            yield from _statements(child)


def _is_prose(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


def _imported_files(imports: Iterable[tuple[int, str]], importer: Path) -> Iterator[Path]:
    """The innermost module that each name reaches, found without running any of it."""
    for level, name in imports:
        folders = [str(importer.parents[level - 1])] if level else [str(importer.parent), *sys.path]
        origin = str(importer.parents[level - 1] / "__init__.py") if level else None
        for depth, part in enumerate(name.split(".")):
            spec = PathFinder.find_spec(part, folders) if level or depth else _top_level(part, importer)
            if spec is None:
                break
            origin = spec.origin or origin
            folders = [str(Path(spec.origin).parent)] if spec.origin else [str(Path(f, part)) for f in folders]
            if spec.submodule_search_locations is None:
                break
        if origin and Path(origin).is_file():
            yield Path(origin).resolve()


def _top_level(name: str, importer: Path) -> ModuleSpec | None:
    neighbour = PathFinder.find_spec(name, [str(importer.parent)])
    if neighbour and neighbour.origin and str(importer.parent) in sys.path:
        return neighbour
    return getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name) or neighbour
