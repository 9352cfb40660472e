"""Defenses, and their views."""

from advbench import Defense, View, hookimpl
from advbench_plugins.defenses import bit_depth, input_noise
from advbench_plugins.defenses.awp import AWP, TradesAWP
from advbench_plugins.defenses.fbf import FBF
from advbench_plugins.defenses.gat import GAT
from advbench_plugins.defenses.mart import MART
from advbench_plugins.defenses.nfgsm import NFGSM
from advbench_plugins.defenses.normal import Normal
from advbench_plugins.defenses.nuat import NuAT
from advbench_plugins.defenses.pgd_at import PGDAT
from advbench_plugins.defenses.phaseat.defense import PhaseAT
from advbench_plugins.defenses.phaseat.views import VIEWS as PHASEAT_VIEWS
from advbench_plugins.defenses.trades import TRADES


@hookimpl
def advbench_defenses() -> list[type[Defense]]:
    trainings = [Normal, FBF, NFGSM, GAT, NuAT, PhaseAT, PGDAT, TRADES, MART, AWP, TradesAWP]
    return [*trainings, bit_depth.BitDepth, input_noise.InputNoise]


@hookimpl
def advbench_views() -> list[View]:
    return [*PHASEAT_VIEWS, bit_depth.VIEW, input_noise.VIEW]
