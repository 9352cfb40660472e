"""The errors that the command prints without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The request cannot be carried out. The message names the cause and the remedy."""


class PluginError(InputError):
    """A plugin broke its contract. The message names the plugin."""


class ModelError(InputError):
    """A model's forward or backward pass failed. The message is the model's own."""


class TrainingError(RuntimeError):
    """Training diverged. The last good checkpoint is kept."""


def unknown(what: str, name: str, choices: Iterable[str], note: str = "") -> InputError:
    names = sorted(choices)
    nearest = get_close_matches(name, names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(names) or '(none)'}.{note}")


def require(condition: bool, message: str) -> None:
    """Check an option in `__post_init__`, so that a bad value is refused before any work starts."""
    if not condition:
        raise InputError(message)
