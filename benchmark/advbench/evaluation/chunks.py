"""Chunks of the test set, which are the unit of work, and what an attack did to one."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from advbench.data.image_set import ImageSet
from advbench.evaluation.judge import Verdicts
from advbench.models.batching import join
from advbench.threats.goal import NO_PREDICTION

CLEAN_CHUNK = 1000
PIXELS_PER_CHUNK = 2**24


@dataclass(frozen=True)
class Outcome:
    """What one attack, or none, did to one chunk."""

    verdicts: Verdicts
    flags: frozenset[str]
    passes: int
    seconds: float
    found_by: Counter[str] = field(default_factory=Counter)

    @property
    def reported_flags(self) -> frozenset[str]:
        return self.flags | {"nan-logits"} if (self.verdicts.predictions == NO_PREDICTION).any() else self.flags

    def without_images(self) -> "Outcome":
        return replace(self, verdicts=self.verdicts._replace(images=self.verdicts.scores[:0]))


def chunks_of(images: ImageSet, size: int = CLEAN_CHUNK) -> list[range]:
    """Chunks depend on the images and the attack alone, never on the batch size or the number of workers."""
    size = min(size, max(16, PIXELS_PER_CHUNK // math.prod(images.shape)))
    return [range(start, min(start + size, len(images))) for start in range(0, len(images), size)]


def merged(outcomes: Sequence[Outcome]) -> Outcome:
    """Consecutive chunks as one."""
    columns = zip(*(outcome.verdicts for outcome in outcomes), strict=True)
    return Outcome(
        Verdicts(*(join(list(column)) for column in columns)),
        frozenset().union(*(outcome.flags for outcome in outcomes)),
        sum(outcome.passes for outcome in outcomes),
        sum(outcome.seconds for outcome in outcomes),
        sum((outcome.found_by for outcome in outcomes), Counter[str]()),
    )


def worst_of(outcomes: Sequence[Outcome]) -> Outcome:
    """Several attacks on one chunk as one."""
    chosen = torch.stack([outcome.verdicts.selection for outcome in outcomes]).argmin(0)
    whole, everyone = merged(outcomes), torch.arange(len(chosen), device=chosen.device)
    return replace(whole, verdicts=Verdicts(*(column[chosen * len(chosen) + everyone] for column in whole.verdicts)))
