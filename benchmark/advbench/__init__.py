"""Train a defense, attack it, publish the table.

This module is the public API, and all that a plugin may import. The names in public.py load on first use, because
importing torch takes seconds and `advbench --help` must not wait for it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pluggy import HookimplMarker

from advbench.base.errors import InputError as InputError
from advbench.base.errors import ModelError as ModelError
from advbench.base.errors import PluginError as PluginError
from advbench.base.errors import TrainingError as TrainingError

hookimpl = HookimplMarker("advbench")

if TYPE_CHECKING:
    from advbench.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name.startswith("_") or not hasattr(public := import_module("advbench.public"), name):
            raise AttributeError(f"module 'advbench' has no attribute {name!r}")
        return getattr(public, name)

    def __dir__() -> list[str]:
        lazy = [name for name in vars(import_module("advbench.public")) if not name.startswith("_")]
        return ["InputError", "ModelError", "PluginError", "TrainingError", "hookimpl", *lazy]
