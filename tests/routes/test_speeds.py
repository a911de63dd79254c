"""The model of speed that `adaptive` adds where few knobs interact."""

import itertools

import numpy as np

from routes import make_search
from routes.surrogate.encoding import Encoding
from routes.surrogate.speeds import LimitModel, SpeedModel
from tests.routes.sweeps import sweep, switched, switches, winner

SPACE = switches(6)
ENCODING = Encoding(SPACE.baseline, SPACE.choices)
ROWS = np.random.default_rng(0).permutation(np.array(list(itertools.product((0, 1), repeat=6))))
# No knob has an effect of its own: only their parity counts.
SPEEDS = 1 - 0.5 * (ROWS[:, :3].sum(axis=1) % 2)


def test_it_predicts_unseen_routes_where_no_effect_adds_up():
    mean, _ = SpeedModel(ENCODING, ROWS[:40], SPEEDS[:40], ROWS[:0]).predict(ROWS[40:])
    assert np.abs(mean - SPEEDS[40:]).max() < 0.1


def test_a_route_still_out_narrows_the_doubt_and_leaves_the_mean():
    models = [SpeedModel(ENCODING, ROWS[:8], SPEEDS[:8], ROWS[8:end]) for end in (8, 9)]
    (mean, deviation), (mean_with, deviation_with) = (model.predict(ROWS[8:9]) for model in models)
    assert np.allclose(mean, mean_with)
    assert deviation_with < deviation / 2


def test_a_limit_on_the_product_of_two_sizes_is_learnt_from_failures():
    sizes = [str(2**power) for power in range(8)]
    encoding = Encoding({"-x": "1", "-y": "1"}, {"-x": sizes, "-y": sizes})
    rows = np.random.default_rng(0).permutation(np.array(list(itertools.product(range(8), repeat=2))))
    works = rows.sum(axis=1) <= 7
    chances = np.exp(LimitModel(encoding, rows[:30], works[:30]).log_chance(rows[30:]))
    assert np.mean((chances > 0.5) == works[30:]) >= 0.9


def paired_time(route):
    """Each pair of switches helps together, and either alone hurts."""
    on = switched(route)
    return np.prod([(1, 1.3, 0.8)[len(on & {first, first + 1})] for first in (0, 2, 4)])


def test_adaptive_finds_switches_that_only_help_in_pairs_and_resumes_as_it_would_have_gone_on():
    results = sweep(make_search("adaptive", switches(10), budget=60), paired_time)
    assert switched(winner(results)) >= set(range(6))
    resumed = make_search("adaptive", switches(10), budget=60)
    for result in results[:25]:
        resumed.tell(*result)
    assert resumed.ask() == results[25][0]
