"""The contract of a whole plugin."""

from pathlib import Path
from types import ModuleType
from typing import Any

from advbench.base.errors import InputError
from advbench.plugins.registry import KINDS
from advbench.plugins.user_files import import_file
from advbench.plugins.validation import check_hooks, check_offer
from advbench.testing.attacks import check_attack
from advbench.testing.defenses import check_defense
from advbench.testing.views import check_view


def check_plugin(plugin: ModuleType | str | Path) -> None:
    """Check a module's hooks, each of its defenses with the views that fit it, and each of its attacks."""
    try:
        module = plugin if isinstance(plugin, ModuleType) else import_file(Path(plugin))
        check_hooks(module)
        offers: dict[str, list[Any]] = {
            kind: check_offer(kind, getattr(module, f"advbench_{kind}", list)()) for kind in KINDS
        }
    except InputError as error:
        raise AssertionError(str(error)) from error
    for defense in offers["defenses"]:
        model = check_defense(defense)
        for view in offers["views"]:
            if any(isinstance(part, view.of) for part in model.modules()):
                check_view(view, model)
    for attack in offers["attacks"]:
        check_attack(attack)
