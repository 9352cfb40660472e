"""Forms of `--model`."""

from advbench import Loader, hookimpl
from advbench_plugins.loaders.function import is_function, load_function


@hookimpl
def advbench_loaders() -> list[Loader]:
    return [Loader("file.py:function", is_function, load_function, "A function or class that returns the module")]
