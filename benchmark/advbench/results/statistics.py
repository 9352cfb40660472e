"""The worst case over attacks, and the intervals and tests that go with it."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

_Z_95 = 1.959963984540054
_FINEST_STEPS = 4096


def interval(scores: ArrayLike, confidence: float = 0.95) -> tuple[float, float]:
    """The Clopper–Pearson interval of the mean of per-image scores.

    A random model's scores are fractions. They vary less than zeros and ones of the same mean, so the interval is then
    on the safe side.
    """
    values = np.asarray(scores, dtype=float)
    return _clopper_pearson(values.sum(), (1 - values).sum(), confidence)


def _clopper_pearson(right: float, wrong: float, confidence: float) -> tuple[float, float]:
    from scipy.special import betaincinv

    tail = (1 - confidence) / 2
    low = betaincinv(right, wrong + 1, tail) if right > 0 else 0.0
    high = betaincinv(right + 1, wrong, 1 - tail) if wrong > 0 else 1.0
    return float(low), float(high)


def by_class(scores: ArrayLike, labels: ArrayLike) -> dict[int, float]:
    """The mean score of each class that has images."""
    present, places, counts = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
    return dict(zip(present.tolist(), (np.bincount(places, np.asarray(scores)) / counts).tolist(), strict=True))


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


def interval_over_seeds(accuracies: Sequence[float], images: int) -> tuple[float, float]:
    """The 95% interval of the mean accuracy of several seeds, all scored on the same images.

    More seeds do not shrink the noise of the images. The noise between seeds is added to it in quadrature, and the
    Welch–Satterthwaite degrees of freedom allow for its being estimated from few.
    """
    from scipy.special import stdtrit

    mean, seeds = float(np.mean(accuracies)), len(accuracies)
    low, high = _clopper_pearson(mean * images, (1 - mean) * images, 0.95)
    between = float(np.var(accuracies, ddof=1)) / seeds if seeds > 1 else 0.0
    if between < 1e-18:
        return low, high

    def widened(reach: float) -> float:
        variance = (reach / _Z_95) ** 2 + between
        return math.sqrt(variance) * float(stdtrit((seeds - 1) * (variance / between) ** 2, 0.975))

    return max(0.0, mean - widened(mean - low)), min(1.0, mean + widened(high - mean))


def places(means: ArrayLike, lows: ArrayLike, highs: ArrayLike) -> list[tuple[int, int]]:
    """The best and the worst place that each mean could hold, if it keeps its order only with those beyond the noise.

    The noise of a difference comes from the two intervals, by Newcombe's square-and-add rule.
    """
    mean, low, high = (np.asarray(values, dtype=float) for values in (means, lows, highs))
    beats = mean[:, None] - mean > np.hypot((mean - low)[:, None], high - mean)
    return list(zip((1 + beats.sum(0)).tolist(), (len(mean) - beats.sum(1)).tolist(), strict=True))


def paired_interval(differences: ArrayLike) -> tuple[float, float]:
    """The 95% interval of the mean of per-image differences, each in [-1, 1].

    As in Bonett and Price's interval, each side is given one more image won, so agreement on a few proves little.
    """
    values = np.append(np.asarray(differences, dtype=float), [-1, 1])
    centre, reach = float(values.mean()), _Z_95 * float(values.std()) / math.sqrt(len(values))
    return max(-1.0, centre - reach), min(1.0, centre + reach)


def welch_over_seeds(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
    """The 95% interval and the p-value of the difference between two methods, each given as seeds × images.

    Welch's test between the seeds' accuracies, with the noise of the paired images added. A side with one seed is taken
    to vary as the other does.
    """
    from scipy.special import stdtr, stdtrit

    differences = a.mean(0) - b.mean(0)
    spreads = [(float(side.mean(1).var(ddof=1)), len(side)) for side in (a, b) if len(side) > 1]
    parts = [(spread * (1 / seeds + (len(spreads) == 1)), seeds - 1) for spread, seeds in spreads]
    padded = np.append(differences, [-1, 1])
    parts.append((float(padded.var()) / len(padded), len(padded) - 1))
    variance, mean = sum(part for part, _ in parts), float(differences.mean())
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
    reach = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
    return max(-1, mean - reach), min(1, mean + reach), 2 * float(stdtr(freedom, -abs(mean) / math.sqrt(variance)))


def sign_flip_test(differences: ArrayLike) -> float:
    """The two-sided p-value of the exact test that each image's difference is as likely to have either sign.

    On scores of 0 and 1 it is McNemar's exact test. On fractions, the null distribution of the sum is got from its
    characteristic function, which cannot resolve values under 1e-12 and gives that instead.
    """
    from scipy.special import bdtr

    steps = _whole_steps(np.asarray(differences, dtype=float))
    sizes, counts = np.unique(np.abs(steps[steps != 0]), return_counts=True)
    if steps.sum() == 0:
        return 1.0
    if len(sizes) == 1:
        return min(1.0, 2 * float(bdtr(min((steps > 0).sum(), (steps < 0).sum()), counts[0], 0.5)))
    # By Hoeffding's inequality, under 1e-21 of the mass lies past ten standard deviations.
    reach = math.ceil(10 * math.sqrt(np.square(steps, dtype=float).sum()))
    angles = np.linspace(0, np.pi, reach + 1)
    characteristic = np.ones_like(angles)
    for size, count in zip(sizes, counts, strict=True):
        characteristic *= np.cos(size * angles) ** count
    return float(np.clip(2 * np.fft.irfft(characteristic)[abs(steps.sum()) : reach].sum(), 1e-12, 1))


def _whole_steps(values: np.ndarray) -> np.ndarray:
    """The values in units of their common denominator. Scores are counts of draws, so they have a small one."""
    denominators = (Fraction(value).limit_denominator(_FINEST_STEPS).denominator for value in np.unique(values))
    return np.rint(values * min(math.lcm(*denominators), _FINEST_STEPS)).astype(np.int64)


def median_with_interval(values: np.ndarray) -> tuple[float, float, float]:
    """The median, and the two order statistics that hold it with a chance of about 95%."""
    ordered = np.sort(values)
    outside = max(0, math.floor((len(values) - 1.96 * math.sqrt(len(values))) / 2) - 1)
    return float(np.median(ordered)), float(ordered[outside]), float(ordered[-1 - outside])
