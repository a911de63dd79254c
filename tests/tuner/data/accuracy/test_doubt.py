"""A confident classifier's mean kl is bounded from the errors of its scores."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from tuner.data.accuracy.doubt import doubt_of
from tuner.data.accuracy.limits import mean_limit
from tuner.data.accuracy.task_losses import Pair, divergence

FORMS = {"logits": np.asarray, "probabilities": lambda x: softmax(x, -1), "sigmoids": lambda x: expit(x[:, :1])}


@pytest.mark.parametrize("form", FORMS)
def test_a_sure_sample_shows_what_its_error_would_cost_in_a_tie(form):
    def pair(margin):
        return Pair(FORMS[form](np.array([[margin + 0.1, 0]])), FORMS[form](np.array([[margin, 0.0]])), form)

    sure, tied = pair(-10), pair(0)
    assert doubt_of(sure).divergence == pytest.approx(divergence(tied), rel=0.01)
    assert divergence(sure) < divergence(tied) / 1000
    assert doubt_of(tied).is_doubtful and not doubt_of(sure).is_doubtful


def test_suppressed_classes_and_probabilities_that_round_to_zero_are_no_errors():
    assert doubt_of(Pair(np.array([[1, 0, -65504.0]]), np.array([[1, 0, -np.inf]]))).divergence == pytest.approx(0)
    assert doubt_of(Pair(np.array([[1, 0.0]]), np.array([[1, 3e-8]]), "probabilities")).divergence == 0


@pytest.mark.parametrize("count", [5, 11])
def test_the_limit_covers_doubtful_inputs_that_the_samples_lack(count):
    rng = np.random.default_rng(0)
    margins, errors = rng.normal(0, 100, 20_000), rng.normal(0, 0.1, 20_000)
    losses = expit(margins) * expit(-margins) * errors**2 / 2
    draws = rng.integers(0, len(losses), (200, count))
    plain = [mean_limit(losses[drawn].tolist(), 0.95) for drawn in draws]
    found = [mean_limit(losses[drawn].tolist(), 0.95, (errors[drawn] ** 2 / 8).tolist()) for drawn in draws]
    assert np.mean(np.less(found, losses.mean())) <= 0.05 < np.mean(np.less(plain, losses.mean()))
