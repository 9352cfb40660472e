"""Import a user's Python file by its path."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from advbench.errors import InputError
from advbench.identity import digest


def import_file(path: Path) -> ModuleType:
    """Run the file as it is now. It can import its neighbours, as it could if it were run as a script."""
    path = path.expanduser().resolve()
    spec = spec_from_file_location(f"_advbench_file_{digest(str(path))}", path)
    if spec is None or not path.is_file():
        raise InputError(f"{path} is not a Python file. Check the path.")
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    module = sys.modules[spec.name] = module_from_spec(spec)
    # Python trusts cached bytecode if the size and the second match, which would hide a quick edit.
    cached_before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise InputError(f"{path} failed to import: {type(error).__name__}: {error}") from error
    finally:
        sys.dont_write_bytecode = cached_before
    return module
