"""Which version of an attack or a threat made a result.

A built-in one declares it, and pinned verdicts in the tests hold it to that. Anybody else's code is watched for edits.
"""

from functools import cache
from importlib.metadata import distribution

from advbench.base.digests import digest
from advbench.evaluation.attack import Attack
from advbench.models.fingerprint import code_digest
from advbench.threats.threat import Threat
from advbench.threats.union import Union


@cache
def _built_in_packages() -> set[str]:
    return {entry.module.partition(".")[0] for entry in distribution("advbench").entry_points}


def edits_of(plugin: Attack | Threat) -> list[str]:
    """A digest of the plugin's code, to add to a key. There is none for a built-in plugin."""
    if isinstance(plugin, Union):
        return [digest(edits)] if (edits := [each for member in plugin.members for each in edits_of(member)]) else []
    return [] if type(plugin).__module__.partition(".")[0] in _built_in_packages() else [code_digest(plugin)]


def version_of(attack: Attack) -> str:
    return "-".join([str(attack.version), *(edits[:8] for edits in edits_of(attack))])
