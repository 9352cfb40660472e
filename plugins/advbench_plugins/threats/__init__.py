"""Threat models."""

from advbench import Threat, hookimpl
from advbench_plugins.threats.l0 import L0
from advbench_plugins.threats.l1 import L1
from advbench_plugins.threats.l2 import L2
from advbench_plugins.threats.linf import Linf
from advbench_plugins.threats.patch import Patch


@hookimpl
def advbench_threats() -> list[type[Threat]]:
    return [Linf, L2, L1, L0, Patch]
