"""Attacks."""

from advbench import Attack, hookimpl
from advbench_plugins.attacks.aa_eot import AutoAttackEOT
from advbench_plugins.attacks.fast.attack import Fast
from advbench_plugins.attacks.fourier import SFA, SSFA, Noise
from advbench_plugins.attacks.frequency import Frequency
from advbench_plugins.attacks.labels_only import LabelsOnly
from advbench_plugins.attacks.pgd import PGD
from advbench_plugins.attacks.radius import Radius
from advbench_plugins.attacks.square import Square
from advbench_plugins.attacks.standard import Standard
from advbench_plugins.attacks.transfer import TransferResNet18, TransferVGG11


@hookimpl
def advbench_attacks() -> list[type[Attack]]:
    black_box = [Square, LabelsOnly, TransferVGG11, TransferResNet18, SFA, SSFA, Noise]
    return [Fast, Radius, PGD, AutoAttackEOT, Frequency, Standard, *black_box]
