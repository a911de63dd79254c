import math
import random

import pytest

from routes.effects import contributions, knob_effects
from tests.routes.sweeps import switched, switches


def results(space, groups, time):
    routes = [space.baseline.with_changes({f"-k{index}": "on" for index in group}) for group in groups]
    return [(route, time(switched(route)), 0.0) for route in routes]


def test_values_tried_alone_get_their_own_ratio_and_failures_are_left_out():
    times = {(): 1.0, (0,): 0.8, (1,): 1.25, (2,): None}
    found = knob_effects(results(switches(3), times, lambda on: times[tuple(on)]))
    assert found == [("-k0", "on", pytest.approx(1.25), 1), ("-k1", "on", pytest.approx(0.8), 1)]


def test_with_fewer_routes_than_values_an_effect_is_not_smeared_over_its_groups():
    rng = random.Random(0)
    groups = [(), *(rng.sample(range(100), 30) for _ in range(40))]
    best, second, *_, worst = knob_effects(
        results(switches(100), groups, lambda on: 0.8 ** (3 in on) * 1.3 ** (7 in on))
    )
    assert (best.knob, best.speedup) == ("-k3", pytest.approx(1.25, rel=0.02))
    assert (worst.knob, second.speedup) == ("-k7", pytest.approx(1, abs=0.01))


def test_a_lucky_winner_does_not_inflate_every_contribution():
    groups = [[index for index in range(4) if mask >> index & 1] for mask in range(16)]
    tried = results(switches(4), groups, lambda on: 0.95 ** len(on) * (0.96 if len(on) == 4 else 1))
    found = contributions(tried[-1][0], tried).values()
    assert all(each.measured for each in found)
    assert math.prod(each.speedup for each in found) == pytest.approx(0.95**-4, rel=0.03)


def test_changes_that_only_help_together_each_get_the_whole_gain():
    tried = results(switches(2), [(), (0,), (1,), (0, 1)], lambda on: 0.5 if len(on) == 2 else 1.0)
    assert contributions(tried[-1][0], tried) == {"-k0": (2.0, True), "-k1": (2.0, True)}


def test_knobs_that_are_ruinous_together_do_not_distort_the_others():
    rng = random.Random(0)
    groups = [(), *([*rng.sample(range(4), 3), *rng.sample(range(4, 10), 3)] for _ in range(20))]
    groups += [[0, 1, 2, 3], *([index for index in range(4) if index != left] for left in range(4))]
    tried = results(
        switches(10), groups, lambda on: 0.93 ** len(on & {0, 1, 2, 3}) * 3 ** (on >= {4, 5} or on >= {6, 7})
    )
    helpers = [effect.speedup for effect in knob_effects(tried) if int(effect.knob[2:]) < 4]
    assert helpers == pytest.approx([1 / 0.93] * 4, abs=0.04)


def test_where_effects_do_not_add_up_a_value_tried_alone_keeps_its_own_ratio():
    times = {(): 1.0, (0,): 0.8, (1,): 1.25, (0, 1): 0.1}
    found = knob_effects(results(switches(2), times, lambda on: times[tuple(sorted(on))]))
    assert [effect.speedup for effect in found] == pytest.approx([1.25, 0.8])
