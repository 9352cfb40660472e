"""Attacks search on a target and propose images. The judge scores them."""

from advbench.evaluation.ascent import Peak, Reading, Rule, Walk, ascend, steps_of
from advbench.evaluation.attack import Attack, Suite
from advbench.evaluation.classifier import logits_in
from advbench.evaluation.climb import climb
from advbench.evaluation.losses import Loss, cross_entropy, logit_of, margin, margins, targeted_margin
from advbench.evaluation.target import Oracle, Target
from advbench.evaluation.views import StandIn, View, replace_module
from advbench.options import require
from advbench.randomness import Randomness
from advbench.statistics import interval
from advbench.threat import Threat, per_image

__all__ = [
    "Attack",
    "Loss",
    "Oracle",
    "Peak",
    "Randomness",
    "Reading",
    "Rule",
    "StandIn",
    "Suite",
    "Target",
    "Threat",
    "View",
    "Walk",
    "ascend",
    "climb",
    "cross_entropy",
    "interval",
    "logit_of",
    "logits_in",
    "margin",
    "margins",
    "per_image",
    "replace_module",
    "require",
    "steps_of",
    "targeted_margin",
]
