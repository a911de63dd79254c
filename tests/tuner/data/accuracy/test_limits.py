"""Each limit is too low no more often than its confidence allows, and is not needlessly high."""

import math

import numpy as np
import pytest

from tuner.data.accuracy import limits
from tuner.data.accuracy.limits import Count

DRAWS = 600
MOST_MISSES = 0.075
"""5%, and three standard errors of so many draws."""


def drawn(population, count):
    return np.random.default_rng(count).choice(population, (DRAWS, count)).tolist()


@pytest.mark.parametrize("count", [3, 5, 11, 43, 59, 150])
def test_the_tolerance_limit_covers_losses_whose_logarithms_are_skewed(count):
    population = np.exp(0.063 * np.random.default_rng(0).gamma(5, size=50_000))  # a spread of 0.14, a skew of 0.9
    found = [limits.tolerance_limit(losses, 0.95, is_smooth=True) for losses in drawn(population, count)]
    true = np.quantile(population, 0.95)
    assert np.mean(np.less(found, true)) <= MOST_MISSES
    assert np.median(found) < (3 if count < 5 else 1.7) * true


def test_a_loss_that_counts_has_no_limit_until_the_largest_is_one():
    assert limits.samples_with_no_assumption(0.95) == 59
    assert limits.tolerance_limit([0.0] * 58, 0.95, is_smooth=False) == math.inf
    assert limits.tolerance_limit([0.0] * 58 + [0.3], 0.95, is_smooth=False) == 0.3
    assert limits.tolerance_limit([0.0] * 92 + [0.3], 0.95, is_smooth=False) == 0


@pytest.mark.parametrize(
    ("losses", "least", "most"),
    [
        ([0.0] * 5, 0, 0),
        ([0.1] * 5, 0.1, 0.1001),
        ([0, 0, 0, 1e-9, 2e-9], 2e-9, 1e-3),
        ([1, 1, 1, 1, math.inf], math.inf, math.inf),
    ],
)
def test_odd_losses_have_sound_limits(losses, least, most):
    assert least <= limits.tolerance_limit(losses, 0.95, is_smooth=True) <= most
    assert np.mean(losses) * 0.999 <= limits.mean_limit(losses, 0.95) <= most


@pytest.mark.parametrize("count", [5, 11, 43])
@pytest.mark.parametrize("law", ["chisquare", "lognormal"])
def test_the_mean_limit_covers_long_tails(law, count):
    rng = np.random.default_rng(0)
    population = rng.chisquare(1, 50_000) if law == "chisquare" else rng.lognormal(0, 1, 50_000)
    found = [limits.mean_limit(losses, 0.95) for losses in drawn(population, count)]
    assert np.mean(np.less(found, population.mean())) <= MOST_MISSES


def test_a_mean_of_steady_losses_needs_little_margin():
    assert 1 < limits.mean_limit([0.9, 1.1, 1.0, 0.95, 1.05, 0.85, 1.15, 1.0], 0.95) < 1.2
    assert -1 < limits.mean_limit([-1.1, -1.0, -0.9, -1.0, -1.0], 0.95) < 0


def test_the_rate_limit_covers_answers_that_change_together():
    rng = np.random.default_rng(0)
    changed = rng.binomial(32, rng.beta(0.5, 4.5, (DRAWS, 20)))  # a true rate of 0.1
    found = [limits.rate_limit([Count(32, lost) for lost in row], 640, 0.95) for row in changed.tolist()]
    as_if_independent = [limits.binomial_limit(row.sum() / 640, 640, 0.95) for row in changed]
    assert np.mean(np.less(found, 0.1)) <= MOST_MISSES < 0.15 < np.mean(np.less(as_if_independent, 0.1))


def test_the_answers_that_are_asked_for_just_suffice():
    needed = limits.answers_needed(0.02, 0.95)
    assert limits.rate_limit([Count(1, 0)] * needed, needed, 0.95) <= 0.02
    assert limits.rate_limit([Count(1, 0)] * (needed - 1), needed - 1, 0.95) > 0.02
