"""The worst case over attacks, and its interval."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def interval(scores: ArrayLike, confidence: float = 0.95) -> tuple[float, float]:
    """The Clopper–Pearson interval of the mean of per-image scores.

    A random model's scores are fractions. They vary less than zeros and ones of the same mean, so the interval is then
    on the safe side.
    """
    from scipy.special import betaincinv

    values = np.asarray(scores, dtype=float)
    right, wrong, tail = values.sum(), (1 - values).sum(), (1 - confidence) / 2
    low = betaincinv(right, wrong + 1, tail) if right > 0 else 0.0
    high = betaincinv(right + 1, wrong, 1 - tail) if wrong > 0 else 1.0
    return float(low), float(high)


def worst_choice(scores: Sequence[ArrayLike], selections: Sequence[ArrayLike]) -> np.ndarray:
    """For each image, which of several attacks did best.

    The choice goes by the selection draws, so no lucky scoring draw counts as a break. If it then comes out above a
    single attack by chance, that attack is taken whole: the worst case is never above a column.
    """
    table = np.asarray(scores, dtype=float)
    choice = np.argmin(np.asarray(selections, dtype=float), axis=0)
    strongest = table.mean(1).argmin()
    if table[strongest].mean() < table[choice, np.arange(len(choice))].mean():
        choice[:] = strongest
    return choice
