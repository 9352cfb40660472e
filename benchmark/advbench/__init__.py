"""Train a defense, attack it, publish the table.

This module is the public API, and all that a plugin may import. Names load on first use, because importing torch takes
seconds and `advbench --help` must not wait for it. Each of the modules below lists its public names in `__all__`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import pluggy

from advbench.errors import InputError as InputError
from advbench.errors import PluginError as PluginError
from advbench.errors import TrainingError as TrainingError

if TYPE_CHECKING:
    from advbench.analysis import *  # noqa: F403
    from advbench.api import *  # noqa: F403
    from advbench.data import *  # noqa: F403
    from advbench.evaluation import *  # noqa: F403
    from advbench.evidence import *  # noqa: F403
    from advbench.leaderboard import *  # noqa: F403
    from advbench.runs import *  # noqa: F403
    from advbench.training import *  # noqa: F403

hookimpl = pluggy.HookimplMarker("advbench")

_PUBLIC_MODULES = ("data", "evaluation", "training", "api", "runs", "analysis", "leaderboard", "evidence")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if not name.startswith("_"):
            for module in (import_module(f"advbench.{part}") for part in _PUBLIC_MODULES):
                if name in module.__all__:
                    globals()[name] = getattr(module, name)
                    return globals()[name]
        raise AttributeError(f"module 'advbench' has no attribute {name!r}")

    def __dir__() -> list[str]:
        lazy = [name for part in _PUBLIC_MODULES for name in import_module(f"advbench.{part}").__all__]
        return sorted({*globals(), *lazy})
