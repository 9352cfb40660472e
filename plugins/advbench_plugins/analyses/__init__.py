"""Analyses, and the training recipes of the paper that the Fourier ones come from."""

from advbench import Analysis, Recipe, hookimpl
from advbench_plugins.analyses.adaptive_attacks import AdaptiveAttacks
from advbench_plugins.analyses.convergence import Convergence
from advbench_plugins.analyses.fool_ratio import FoolRatio
from advbench_plugins.analyses.fourier_map import FourierMap
from advbench_plugins.analyses.frequency_errors import FrequencyErrors
from advbench_plugins.analyses.recipes import RECIPES
from advbench_plugins.analyses.sanity import Sanity
from advbench_plugins.analyses.spectrum import LayerSpectra
from advbench_plugins.analyses.sweep import Sweep


@hookimpl
def advbench_analyses() -> list[type[Analysis]]:
    return [FrequencyErrors, Convergence, Sweep, AdaptiveAttacks, LayerSpectra, FourierMap, FoolRatio, Sanity]


@hookimpl
def advbench_recipes() -> list[Recipe]:
    return RECIPES
