import random

import pytest

from tuner.data import early_stop
from tuner.data.accuracy.gate import Gate
from tuner.data.accuracy.layout import Layout
from tuner.data.accuracy.sample_losses import SampleLosses, combine
from tuner.data.accuracy.table import OVER
from tuner.data.early_stop import EarlyStop, least_accuracy
from tuner.data.samples.plan import HeldOut, Sample, SamplePlan


def samples_of(losses, algorithm="kl"):
    return [SampleLosses(index, {"y": {algorithm: loss}}, custom=loss) for index, loss in enumerate(losses)]


def stops_after(losses, gate, held_out_from=None):
    kinds = [Sample("", held_out=index >= (held_out_from or len(losses))) for index in range(len(losses))]
    held_out = HeldOut(0.95, len(losses) - held_out_from) if held_out_from else None
    stop = EarlyStop(gate, SamplePlan(tuple(kinds), 0, (), False, "", held_out=held_out))
    samples = samples_of(losses, gate.algorithm)
    return next((done for done in range(1, len(losses) + 1) if stop.ruled_out(samples[:done], Layout())), None)


@pytest.fixture
def any_saving_counts(monkeypatch):
    monkeypatch.setattr(early_stop, "MIN_SAVED_SECONDS", 0)


@pytest.mark.parametrize("over", OVER)
@pytest.mark.parametrize("algorithm", ["kl", "drop", "custom"])
def test_no_route_that_would_pass_is_ruled_out(algorithm, over):
    chance, ruled_out = random.Random(0), 0
    for _ in range(60):
        least_loss = 0 if algorithm == "kl" else -1
        losses = sorted((chance.choice([least_loss, 0, 0, chance.random()]) for _ in range(40)), reverse=True)
        samples, gate = samples_of(losses, algorithm), Gate(algorithm, chance.random() ** 3, over=over)
        if not gate.passes(least_accuracy(samples[: chance.randint(1, 39)], len(samples), Layout())):
            ruled_out += 1
            assert not gate.passes(combine(samples, Layout()))
    assert bool(ruled_out) == (algorithm == "kl" or over != "mean")


def test_it_stops_soon_after_the_allowance_is_spent(any_saving_counts):
    one_in_ten = [0] * 9 + [1]
    assert 70 <= stops_after(one_in_ten * 30, Gate("top1", 0.02)) <= 77
    assert stops_after(one_in_ten * 6 + [0] * 240, Gate("top1", 0.02)) is None


def test_held_out_samples_never_decide(any_saving_counts):
    assert stops_after([0] * 20 + [1] * 40, Gate("kl", 0.01), held_out_from=20) is None
    assert stops_after([0] * 19 + [1] + [0] * 40, Gate("kl", 0.04), held_out_from=20) == 20


def test_a_quick_check_runs_on():
    assert stops_after([1] * 20, Gate("kl", 0.01)) is None
