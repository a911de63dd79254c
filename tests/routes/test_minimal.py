import math
import random

import pytest

from routes import RouteError
from routes.minimal import Measurement, SameEngine, minimal_route

CHANGES = {f"-k{index:02}": "on" for index in range(40)}
GAINS = {"-k03": 1.2, "-k17": 1.1, "-k30": 1.06}


def measurer(speedup, noise=0.0, seed=0):
    """`speedup` takes the names of a route's changes, and gives None for one that fails."""
    rng = random.Random(seed)

    def measure(changes):
        found = speedup(set(changes))
        return found and Measurement(-math.log(found) + rng.gauss(0, noise), noise)

    return measure


def three_gains(names):
    return math.prod(GAINS.get(name, 1) for name in names)


def speedups(found):
    return {name: one.speedup for one in found.contributions for name in one.changes}


def assert_agrees_with_the_whole(found):
    whole = math.exp(-found.measurement.log_ratio)
    assert math.prod(one.speedup for one in found.contributions) == pytest.approx(whole)
    assert sorted(name for one in found.contributions for name in one.changes) == sorted(found.changes)
    assert all(one.low <= one.speedup <= one.high for one in found.contributions)


def test_idle_changes_go_in_groups_and_the_rest_get_their_true_share():
    found = minimal_route(CHANGES, measurer(three_gains), 40)
    assert speedups(found) == pytest.approx(GAINS)
    assert {one.status for one in found.contributions} == {"shown"}
    assert found.builds < 30


def test_good_estimates_cost_one_build_for_all_idle_changes_and_one_for_each_other():
    found = minimal_route(CHANGES, measurer(three_gains), 40, expected=GAINS)
    assert (found.changes.keys(), found.builds) == (GAINS.keys(), 5)


def test_wrong_estimates_do_not_decide():
    found = minimal_route(CHANGES, measurer(three_gains), 60, expected={"-k01": 1.5, "-k03": 0.9})
    assert speedups(found) == pytest.approx(GAINS)


@pytest.mark.parametrize("budget", range(1, 20, 3))
def test_a_short_budget_keeps_every_gain_and_still_accounts_for_the_whole(budget):
    found = minimal_route(CHANGES, measurer(three_gains, 0.005), budget)
    assert found.builds <= budget
    assert found.changes.keys() >= GAINS.keys()
    assert_agrees_with_the_whole(found)


def test_luck_alone_is_credited_in_under_two_sweeps_of_a_hundred():
    runs = [minimal_route(CHANGES, measurer(lambda _: 1, 0.015, seed), 12) for seed in range(1000)]
    assert sum(bool(found.changes) for found in runs) <= 20


def test_intervals_hold_the_true_contributions():
    held = []
    for seed in range(200):
        found = minimal_route(CHANGES, measurer(three_gains, 0.005, seed), 40, expected=GAINS)
        assert_agrees_with_the_whole(found)
        held += [one.low <= three_gains(one.changes) <= one.high for one in found.contributions]
    assert sum(held) / len(held) > 0.93


def test_many_gains_that_each_hide_in_the_noise_are_not_all_lost():
    def measure(changes):
        return Measurement(-0.01 * len(changes), 0.01)

    found = minimal_route(dict(list(CHANGES.items())[:10]), measure, 60)
    assert len(found.changes) >= 8
    assert {one.status for one in found.contributions} == {"noise"}
    assert_agrees_with_the_whole(found)


def test_changes_that_only_help_together_share_the_gain_and_of_two_alike_one_stays():
    def speedup(names):
        return (1.44 if names >= {"-a", "-b"} else 1) * (1.1 if names & {"-c", "-d"} else 1)

    found = minimal_route(dict.fromkeys(["-a", "-b", "-c", "-d"], "on"), measurer(speedup), 20)
    assert len(found.changes) == 3
    assert speedups(found)["-a"] == pytest.approx(speedups(found)["-b"])
    assert_agrees_with_the_whole(found)


def test_a_repair_stays_only_while_what_it_repairs_does():
    def speedup(names):
        return None if "-z" in names and "-a" not in names else 1.2 ** ("-m" in names)

    found = minimal_route(dict.fromkeys(["-a", "-m", "-z"], "on"), measurer(speedup), 20)
    assert found.changes == {"-m": "on"}


def test_the_repair_of_a_failing_default_is_marked_as_needed():
    measure = measurer(lambda names: 0.9 if "-k05" in names else None)
    [repair] = minimal_route(CHANGES, measure, 30, default_passes=False).contributions
    assert (repair.changes, repair.status) == ({"-k05": "on"}, "needed")


def test_an_equal_engine_settles_it_without_a_timing():
    def measure(changes):
        if len(changes) == 2:
            return Measurement(-0.2, 0.01)
        return SameEngine({"-idle": "on", "-level": "none"} if "-level" in changes else {})

    assert minimal_route({"-idle": "on", "-level": "none"}, measure, 5).changes == {"-level": "none"}
    assert minimal_route(CHANGES, lambda _: SameEngine({}), 5) == ({}, (0, 0), [], 1)


def test_the_same_answers_bring_the_same_questions_whatever_the_order_of_the_changes():
    def questions(changes):
        asked, measure = [], measurer(three_gains, 0.01)
        minimal_route(changes, lambda changes: asked.append(changes) or measure(changes), 25)
        return asked

    assert questions(CHANGES) == questions(dict(reversed(CHANGES.items())))


def test_a_winner_that_cannot_be_measured_gives_nothing_and_the_default_needs_no_build():
    assert minimal_route(CHANGES, lambda _: None, 5) is None
    assert minimal_route(CHANGES, measurer(three_gains), 0) is None
    assert minimal_route({}, lambda _: None, 0) == ({}, (0, 0), [], 0)


@pytest.mark.parametrize("answer", [Measurement(math.nan, 0), Measurement(0, -1), SameEngine({"-other": "on"})])
def test_a_bad_answer_raises_our_error(answer):
    with pytest.raises(RouteError):
        minimal_route(CHANGES, lambda _: answer, 5)


def test_settled_changes_stay_and_take_no_build():
    asked, measure = [], measurer(lambda names: 1.004 ** len(names - {"-k00"}), noise=0.004)
    settled = CHANGES.keys() - {"-k00"}
    found = minimal_route(CHANGES, lambda changes: asked.append(changes) or measure(changes), 40, settled=settled)
    assert found.changes.keys() == settled and len(asked) == 2
    assert_agrees_with_the_whole(found)
