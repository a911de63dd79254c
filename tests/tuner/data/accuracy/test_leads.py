"""The share of answers that an engine changes is forecast from the errors of its scores."""

import numpy as np
import pytest

from tuner.data.accuracy.bound import forecast_share, risk
from tuner.data.accuracy.doubt import doubt_of
from tuner.data.accuracy.gate import Gate
from tuner.data.accuracy.leads import Lead, expected_rate
from tuner.data.accuracy.limits import binomial_limit, mean_forecast, mean_limit
from tuner.data.accuracy.result import Accuracy, Answers, Bound, Checked
from tuner.data.accuracy.task_losses import Pair


def leads(actual, reference):
    return [lead for rows in zip(actual, reference, strict=True) for lead in doubt_of(Pair(*rows)).leads]


@pytest.mark.parametrize("classes", [2, 50])
@pytest.mark.parametrize("scale", [0.01, 3])
def test_a_hundred_answers_forecast_a_rate_that_their_count_would_often_put_at_zero(classes, scale):
    rng = np.random.default_rng(0)
    reference = rng.normal(0, scale, (20_000, classes))
    actual = reference + rng.normal(0, scale / 100, reference.shape)
    true_rate = np.mean(actual.argmax(1) != reference.argmax(1))
    forecasts = []
    for start in range(0, 2000, 100):
        rows = slice(start, start + 100)
        found = leads(actual[rows].reshape(4, 25, -1), reference[rows].reshape(4, 25, -1))
        forecasts.append(expected_rate(found, seen_rate=0, answers=100))
    assert true_rate < 0.02
    assert np.median(forecasts) == pytest.approx(true_rate, rel=0.35)
    assert min(forecasts) > true_rate / 3


def test_errors_in_classes_that_are_far_behind_or_suppressed_shift_no_lead():
    reference = np.concatenate([np.linspace(5, 1, 8), np.zeros(100)])[None]
    rough_tail = reference + (reference == 0) * 0.5
    assert doubt_of(Pair(rough_tail, reference)).leads[0].shift == pytest.approx(0)
    assert doubt_of(Pair(np.array([[1, 0, -65504.0]]), np.array([[1, 0, -np.inf]]))).leads[0].shift == pytest.approx(0)


def test_changes_that_the_leads_do_not_explain_still_count():
    assert expected_rate([Lead(1.0, 0.0)] * 100, seen_rate=0.25, answers=100) == pytest.approx(0.15)


def test_a_few_leads_or_only_ties_forecast_nothing():
    assert expected_rate([Lead(1.0, 0.1)] * 4, seen_rate=0, answers=4) is None
    assert expected_rate([Lead(0.0, 0.1)] * 40, seen_rate=0, answers=40) is None


def checked(rate, shift, distance, held_out=200):
    def accuracy(top1):
        answers = {"y": Answers(held_out, shift=shift)}
        return Accuracy({"y": {"top1": top1, "relL2": distance}}, samples=9, answers=answers, kinds={"y": "tokens"})

    limit = accuracy(binomial_limit(rate, held_out, 0.95))
    return Checked(accuracy(0), accuracy(0), bound=Bound(0.95, limit, limit))


def test_a_route_that_changes_next_to_nothing_looks_safe_though_its_bound_is_most_of_epsilon():
    gate = Gate("top1", 0.02)
    assert forecast_share(gate, checked(1e-7, shift=1e-6, distance=0.05)) < 0.01
    assert forecast_share(gate, checked(0.005, shift=0.02, distance=0.05)) > 1


def test_routes_are_tested_in_the_order_of_their_shifts_and_not_of_their_distances():
    gate = Gate("top1", 0.02)
    assert risk(gate, checked(0, shift=1e-6, distance=0.05)) < risk(gate, checked(0, shift=0.02, distance=0.01))
    assert risk(gate, checked(0, shift=0.0, distance=0.01)) < risk(gate, checked(0, shift=0.0, distance=0.05))
    assert risk(gate, checked(0, shift=0.04, distance=0.004)) < risk(gate, checked(0, shift=None, distance=0.03))


def test_the_forecast_of_a_mean_allows_for_a_long_tail_as_its_limit_does():
    rng = np.random.default_rng(0)
    draws = rng.lognormal(0, 2, (200, 63)).tolist()
    forecasts = [mean_forecast(losses[:21], 42, 0.95) for losses in draws]
    limits = [mean_limit(losses[21:], 0.95) for losses in draws]
    assert np.median(forecasts) == pytest.approx(np.median(limits), rel=0.3)
