"""Which finalist wins, given fresh timings."""

import math
from dataclasses import replace

import pytest

from tests.tuner.sweep.rules.results import changes
from tuner.measure.timing.confirm import Speedup, Sustained
from tuner.store.remarks import DisturbedDefault, NoisyTimings, SurprisingSpeedup
from tuner.sweep.rules.winner import (
    Finalist,
    after_sustained,
    confirm,
    judge,
    prefer_calm,
    prefer_faster_recipe,
    prefer_fewer_changes,
    rival_if_lucky,
)


def finding(speedup, error=0.002, default_ms=10.0):
    reach = math.exp(2 * error)
    return Speedup(speedup, speedup / reach, speedup * reach, error, default_ms, is_steady=True)


def decision_on(speedups, error=0.002, minimal=None):
    finalists = [
        Finalist(speedup, changes(knobs), knobs == minimal, "-threads" in knobs, knobs)
        for knobs, speedup in speedups.items()
    ]
    return judge(finalists, [finding(speedup, error) for speedup in speedups.values()], usual_ms=10.0)


@pytest.mark.parametrize(("speedup", "verdict"), [(1.02, "faster"), (1.012, "keep-default"), (0.5, "keep-default")])
def test_the_whole_interval_must_lie_above_one_percent(speedup, verdict):
    assert decision_on({"-a": speedup}).verdict == verdict


@pytest.mark.parametrize(("speedup", "winner"), [(2.01, "-a"), (2.05, "-a -b")])
def test_of_two_finalists_within_one_percent_the_simpler_wins(speedup, winner):
    assert decision_on({"-a -b": speedup, "-a": 2.0}).finalist.name == winner


def test_the_minimal_route_wins_within_the_noise_too():
    speedups = {"-b -c": 2.05, "-a": 2.0}
    assert decision_on(speedups, error=0.03).finalist.name == "-b -c"
    assert decision_on(speedups, error=0.03, minimal="-a").finalist.name == "-a"


@pytest.mark.parametrize(
    ("found", "doubt"),
    [
        (finding(2.0, default_ms=25.0), DisturbedDefault),
        (finding(3.0), SurprisingSpeedup),
        (finding(1.2, error=0.2), NoisyTimings),
    ],
)
def test_timings_that_cannot_be_trusted_give_no_verdict(found, doubt):
    decision = judge([Finalist(2.0, changes("-a"))], [found], usual_ms=10.0)
    assert (decision.verdict, type(decision.doubt)) == ("unconfirmed", doubt)


def test_a_surprise_that_is_read_twice_is_believed():
    assert judge([Finalist(2.0, changes("-a"))], [finding(3.0)], 10.0, earlier=[finding(3.0)]).verdict == "faster"


@pytest.mark.parametrize(("error", "winner"), [(0.02, "-a"), (0.002, "-a -b")])
def test_a_finalist_must_beat_itself_less_a_change_beyond_the_noise(error, winner):
    assert prefer_fewer_changes(decision_on({"-a -b": 2.08, "-a": 2.0}, error)).finalist.name == winner


def test_a_region_is_not_given_up_for_the_noise():
    decision = decision_on({"-a -precision:mlp": 2.08, "-a": 2.0}, error=0.02)
    assert prefer_fewer_changes(decision).finalist.name == "-a -precision:mlp"


@pytest.mark.parametrize(("calm", "winner"), [(1.25, "-a"), (1.0, "-threads")])
def test_on_a_busy_machine_threading_gives_way_to_any_confirmed_gain(calm, winner):
    assert prefer_calm(decision_on({"-threads": 2.0, "-a": calm})).finalist.name == winner


def test_only_a_small_lead_over_the_minimal_route_may_be_luck():
    small, large = (decision_on({"-a -b": speedup, "-a": 2.0}, minimal="-a") for speedup in (2.1, 2.4))
    assert rival_if_lucky(small, is_busy=False).finalist.name == "-a"
    assert rival_if_lucky(large, is_busy=False) is None


def test_a_pick_that_loses_without_a_pause_gives_way_to_the_next_or_to_the_default():
    decision, lost = decision_on({"-a": 2.0, "-b": 1.5}), Sustained(0.9, 0.95)
    assert after_sustained(decision, Sustained(1.8, 1.9), [1]).sustained_speedup == 1.8
    assert after_sustained(decision, lost, [1]).finalist.name == "-b"
    assert after_sustained(decision, lost, []).verdict == "keep-default"


@pytest.mark.parametrize(("recipe", "winner"), [(2.01, "-a -b"), (1.99, "-a")])
def test_a_simpler_route_does_not_win_from_behind_a_recipe(recipe, winner):
    decision = decision_on({"-a -b": recipe, "-a": 2.0})
    whole, trimmed = decision.finalists
    decision = replace(decision, finalists=[replace(whole, is_recipe=True), trimmed])
    assert prefer_faster_recipe(decision).finalist.name == winner


def test_a_round_that_the_clock_ends_is_judged_on_the_blocks_that_it_has():
    def time_block(number, _):
        return [(10.0 + number / 100, 5.0)] * 5 if number < 3 else None

    decision = confirm([Finalist(2.0, changes("-a"))], time_block, usual_ms=10.0)
    assert (decision.verdict, round(decision.finding.speedup, 2)) == ("faster", 2.0)
