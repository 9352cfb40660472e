"""One training loop for every defense."""

from advbench.training.defense import Batch, Defense, Update, perturb
from advbench.training.network import Architecture, Network
from advbench.training.observer import Epoch, Observer
from advbench.training.ranks import mean_across_ranks, whole_batch
from advbench.training.recipe import Recipe, step_schedule

__all__ = [
    "Architecture",
    "Batch",
    "Defense",
    "Epoch",
    "Network",
    "Observer",
    "Recipe",
    "Update",
    "mean_across_ranks",
    "perturb",
    "step_schedule",
    "whole_batch",
]
