"""The figures of a test on corrupted images."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np


class CorruptionScores(NamedTuple):
    """Each array has a score for every test image: clean, over a corruption's severities, and over everything."""

    clean: np.ndarray
    by_corruption: dict[str, np.ndarray]
    mean: np.ndarray
    mce: float | None

    @classmethod
    def of(cls, scores: np.ndarray, layout: Mapping[str, Any]) -> "CorruptionScores":
        severities, baselines = layout["severities"], layout["baselines"]
        clean, *blocks = np.split(
            scores.reshape(1 + sum(severities.values()), -1), np.cumsum([1, *severities.values()])[:-1]
        )
        means = {name: block.mean(0) for name, block in zip(severities, blocks, strict=True)}
        mce = fmean((1 - means[name].mean()) / baselines[name] for name in means) if baselines else None
        return cls(clean[0], means, np.mean(list(means.values()), 0), mce)
