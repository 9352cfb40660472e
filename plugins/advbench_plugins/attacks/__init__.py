"""Attacks."""

from advbench import Attack, hookimpl
from advbench_plugins.attacks.pgd import PGD


@hookimpl
def advbench_attacks() -> list[type[Attack]]:
    return [PGD]
