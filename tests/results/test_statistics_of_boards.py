from itertools import product

import numpy as np
import pytest
from scipy import stats

from advbench.results.statistics import (
    interval,
    interval_over_seeds,
    paired_interval,
    places,
    sign_flip_test,
    worst_choice,
)


@pytest.mark.parametrize(("right", "n"), [(0, 10), (10, 10), (1, 1), (37, 100), (5500, 10_000)])
def test_interval_is_scipys_exact_one(right, n):
    exact = stats.binomtest(right, n).proportion_ci()
    assert interval([1] * right + [0] * (n - right)) == pytest.approx(exact)
    assert interval_over_seeds([right / n] * 3, n) == pytest.approx(exact)


def test_interval_covers_the_mean_of_fractional_scores():
    generator = np.random.default_rng(0)
    samples = generator.binomial(64, generator.beta(0.1, 0.3, (1000, 40))) / 64
    assert np.mean([low <= 0.25 <= high for low, high in map(interval, samples)]) >= 0.95


def test_interval_over_seeds_is_students_when_seeds_are_all_the_noise():
    accuracies = [0.50, 0.53, 0.55]
    expected = stats.ttest_1samp(accuracies, 0).confidence_interval()
    assert interval_over_seeds(accuracies, 10**10) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (5, 0), (3, 9), (40, 40), (900, 100)])
def test_on_zeros_and_ones_the_test_is_mcnemars(wins, losses):
    expected = stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1
    assert sign_flip_test([1] * wins + [-1] * losses + [0] * 20) == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize("seed", range(12))
def test_on_fractions_the_test_counts_every_flip_of_signs(seed):
    generator = np.random.default_rng(seed)
    differences = generator.integers(-30, 65, 11) / [64, 192, 128][seed % 3]
    sums = np.array(list(product([-1, 1], repeat=11))) @ differences
    assert sign_flip_test(differences) == pytest.approx(np.mean(abs(sums) >= abs(differences.sum()) - 1e-9))


@pytest.mark.parametrize(("win", "loss", "n"), [(0.02, 0.0, 50), (0.1, 0.05, 100), (0.3, 0.3, 30), (0.6, 0.1, 500)])
def test_paired_interval_covers_and_is_not_vacuous(win, loss, n):
    samples = np.random.default_rng(0).choice([1, -1, 0], (2000, n), p=[win, loss, 1 - win - loss])
    assert np.mean([low <= win - loss <= high for low, high in map(paired_interval, samples)]) > 0.935
    assert np.mean([high - low for low, high in map(paired_interval, samples)]) < 4.5 * np.sqrt(
        (win + loss + 2 / n) / n
    )


def test_places_overlap_exactly_where_a_difference_is_within_the_noise():
    means = np.array([60, 57, 54, 20])
    assert places(means, means - 3, means + 3) == [(1, 2), (1, 3), (2, 3), (4, 4)]


def test_the_worst_case_does_not_pick_lucky_draws():
    generator = np.random.default_rng(0)
    scores, selections = generator.binomial(64, 0.5, (2, 8, 4000)) / 64
    assert scores.min(0).mean() < 0.43
    assert scores[worst_choice(scores, selections), range(4000)].mean() == pytest.approx(0.5, abs=0.005)
