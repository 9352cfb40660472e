"""Defenses, and their views."""

from advbench import Defense, View, hookimpl
from advbench_plugins.defenses.fbf import FBF
from advbench_plugins.defenses.mart import MART
from advbench_plugins.defenses.normal import Normal
from advbench_plugins.defenses.pgd_at import PGDAT
from advbench_plugins.defenses.phaseat.defense import PhaseAT
from advbench_plugins.defenses.phaseat.views import VIEWS as PHASEAT_VIEWS
from advbench_plugins.defenses.trades import TRADES


@hookimpl
def advbench_defenses() -> list[type[Defense]]:
    return [Normal, FBF, PhaseAT, PGDAT, TRADES, MART]


@hookimpl
def advbench_views() -> list[View]:
    return [*PHASEAT_VIEWS]
