"""Threat models."""

from advbench import Threat, hookimpl
from advbench_plugins.threats.l2 import L2
from advbench_plugins.threats.linf import Linf


@hookimpl
def advbench_threats() -> list[type[Threat]]:
    return [Linf, L2]
