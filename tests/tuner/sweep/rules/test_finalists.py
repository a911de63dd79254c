"""Which routes are timed afresh."""

import math

import pytest

from tests.tuner.sweep.rules.results import add, changes, history_of, names
from tuner.measure.timing.estimate import Estimate
from tuner.store.rows import Recipe, Trimming
from tuner.sweep.rules.finalists import (
    close_in_heat,
    replayed_shortlist,
    smallest,
    without_least_likely,
    worth_keeping,
    worth_rebuilding,
)
from tuner.sweep.rules.other_shapes import samples_to_time


def trimmed(history, of, minimal):
    history.apply(Trimming(of=of))
    history.apply(Trimming(of=of, minimal=minimal))
    return history


def test_the_three_fastest_that_pass_are_finalists():
    history = history_of({"-a": 0.8, "-b": 0.5, "-c": 0.7, "-d": 0.6})
    add(history, "-e", 0.1, status="inaccurate")
    assert names(replayed_shortlist(history)) == ["-b", "-d", "-c"]


def test_a_gain_under_one_percent_is_not_worth_confirming():
    assert names(replayed_shortlist(history_of({"-a": 0.995, "-b": 0.985}))) == ["-b"]


def test_routes_with_one_engine_take_one_place_which_goes_to_the_simplest():
    history = history_of({})
    add(history, "-a -b", 0.5, identity="same")
    add(history, "-a", 0.5, identity="same")
    assert names(replayed_shortlist(history)) == ["-a"]


def test_the_simplest_route_that_ties_with_the_fastest_has_a_place():
    history = history_of({"-a -b": 0.500, "-a -c": 0.501, "-a -d": 0.502, "-a": 0.504})
    assert names(replayed_shortlist(history)) == ["-a -b", "-a -c", "-a"]


@pytest.mark.parametrize(("settings", "last"), [({}, "-d"), ({"tuneBuildRoutes": "-.*=*"}, "-c -ort:threads")])
def test_one_place_is_for_a_route_that_load_cannot_sway_unless_the_user_chose_the_knobs(settings, last):
    ratios = {"-a -ort:threads": 0.3, "-b -ort:threads": 0.4, "-c -ort:threads": 0.5, "-d": 0.9}
    assert names(replayed_shortlist(history_of(ratios, **settings)))[-1] == last


@pytest.mark.parametrize(("padded", "finalists"), [(0.494, ["-a"]), (0.48, ["-a -b", "-a"])])
def test_a_change_that_trimming_took_away_comes_back_only_with_a_clear_lead(padded, finalists):
    history = trimmed(history_of({"-a -b": padded, "-a": 0.5}), of=1, minimal=2)
    assert names(replayed_shortlist(history)) == finalists


def test_a_winner_that_trimming_robbed_of_half_a_small_gain_stays():
    history = trimmed(history_of({"-a -b": 0.97, "-a": 0.985}), of=1, minimal=2)
    assert names(replayed_shortlist(history)) == ["-a -b", "-a"]


def test_while_trimming_the_engine_of_a_route_that_may_be_the_minimal_one_is_kept():
    history = history_of({"-a -b": 0.4, "-c": 0.401, "-d": 0.402, "-a": 0.6, "-e": 0.6})
    history.apply(Trimming(of=1))
    kept = names(worth_keeping(history, list(history.entries.values())))
    assert "-a" in kept and "-e" not in kept


def test_when_time_is_short_the_slowest_finalist_goes_but_never_the_minimal_route():
    history = trimmed(history_of({"-a -b": 0.4, "-c": 0.45, "-a": 0.5}), of=1, minimal=3)
    assert names(without_least_likely(history, replayed_shortlist(history))) == ["-a -b", "-a"]


def test_a_lost_engine_is_built_again_only_if_it_could_beat_the_minimal_route():
    history = trimmed(history_of({"-a -b": 0.5, "-c": 0.4, "-d": 0.499, "-a": 0.5}), of=1, minimal=4)
    at_hand = [history.minimal]
    assert [worth_rebuilding(history, history.by_iter[at], at_hand) for at in (2, 3)] == [True, False]


def test_each_shape_is_timed_once_and_many_are_thinned_evenly():
    assert samples_to_time(["a", "b", "a", "c", "b"], mix=[0]) == [1, 3]
    assert samples_to_time([str(n) for n in range(23)], mix=[0, 1]) == [0, 1, 2, 6, 10, 14, 18, 22]


@pytest.mark.parametrize(("ratio", "has_place"), [(0.55, True), (0.7, False)])
def test_the_best_recipe_is_a_finalist_while_fresh_timings_could_put_it_ahead(ratio, has_place):
    history = history_of({"-a -b": ratio, "-c": 0.5, "-d": 0.51, "-e": 0.52})
    history.apply(Recipe(name="all", changes=changes("-a -b")))
    assert ("-a -b" in names(replayed_shortlist(history))) == has_place


def test_a_simpler_engine_does_not_win_if_a_recipe_is_smaller_by_any_amount():
    history = history_of({"-a -b": 0.5, "-a": 0.502}, objective="size")
    assert names([smallest(history, replayed_shortlist(history))]) == ["-a"]
    history.apply(Recipe(name="all", changes=changes("-a -b")))
    assert names([smallest(history, replayed_shortlist(history))]) == ["-a -b"]


def heat(history, ratios, error=0.0):
    """`ratios` are by the trial's number."""
    timings = {history.by_iter[at]: Estimate(math.log(ratio), error, 7, 1.0) for at, ratio in ratios.items()}
    return names(close_in_heat(history, timings))


def test_a_heat_overrules_the_order_of_the_search_and_keeps_only_the_close():
    history = history_of({"-a": 0.5, "-b": 0.53, "-c": 0.6})
    assert heat(history, {1: 1.0, 2: 0.92, 3: 0.9}) == ["-c", "-b"]
    assert heat(history, {1: 1.0, 2: 0.92, 3: 0.9}, error=0.05) == ["-c", "-b", "-a"]


def test_a_route_that_load_cannot_sway_goes_on_however_far_behind():
    history = history_of({"-ort:threads": 0.5, "-b": 0.7, "-c": 0.9})
    assert heat(history, {1: 1.0, 2: 1.4, 3: 1.8}) == ["-ort:threads", "-b"]


def test_a_route_with_more_changes_goes_on_only_if_it_keeps_up_with_a_trimmed_leader():
    history = trimmed(history_of({"-a": 0.5, "-b -d": 0.51, "-c": 0.52}), of=1, minimal=1)
    assert heat(history, {1: 1.0, 2: 1.01, 3: 1.02}) == ["-a", "-c"]
    assert heat(history, {1: 1.0, 2: 1.01, 3: 1.02}, error=0.01) == ["-a", "-b -d", "-c"]


def test_a_recipe_that_led_the_search_is_timed_afresh_though_it_loses_the_heat():
    history = history_of({"-a": 0.5, "-b": 0.6})
    history.apply(Recipe(name="all a", changes=changes("-a")))
    assert heat(history, {1: 1.0, 2: 0.8}) == ["-b", "-a"]
