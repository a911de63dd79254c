"""What `adaptive` adds to the contract of every search, on small simulated spaces."""

import math
import random

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from routes import Knobs, make_search, parse
from routes.knobs import Knob
from routes.surrogate.proposals import Proposals
from tests.routes.sweeps import sweep, switched, switches, winner

FACTORS = {3: 0.85, 17: 0.9, 25: 0.93, 5: 1.4, 11: 1.1}
HELPERS = {3, 17, 25}
SAVINGS = [0.12, 0.1, 0.09, 0.08, 0.05, 0.04]
COSTS = [1.4, 0.45, 0.7, 0.3, 0.15, 0.6]


def sparse_time(route):
    on = switched(route)
    noise = random.Random(str(sorted(on))).gauss(1, 0.003)
    return None if 8 in on else math.prod(FACTORS.get(index, 1) for index in on) * noise


def test_it_finds_the_few_helpers_avoids_a_failing_value_and_builds_a_route_with_nothing_else():
    results = sweep(make_search("adaptive", switches(40), budget=36), sparse_time)
    assert switched(winner(results)) & FACTORS.keys() == HELPERS
    assert HELPERS in [switched(route) for route, _, _ in results]
    assert sum(time is None for _, time, _ in results) <= 7


def test_odds_say_where_to_look_first_and_rule_nothing_out():
    def gain(favoured, budget, seed):
        hints = {f"-k{index}=on": {"odds": 10 if index in favoured else 0.1} for index in range(40)}
        search = make_search("adaptive", switches(40), budget=budget, seed=seed, hints=hints if favoured else {})
        return math.prod(FACTORS.get(index, 1) for index in switched(winner(sweep(search, sparse_time))))

    right, wrong = {*FACTORS, 0, 1, 2}, {0, 1, 2, 4, 6, 7}
    assert sum(gain(right, 10, seed) for seed in range(6)) < sum(gain((), 10, seed) for seed in range(6))
    assert gain(wrong, 60, 0) == pytest.approx(0.85 * 0.9 * 0.93)


def test_it_spends_epsilon_on_the_regions_that_save_most():
    regions = [Knob(f"-precision:r{index}", ("keep", "int8"), "keep") for index in range(6)]
    space = parse("-.*=*", Knobs(regions))

    def measure(route):
        on = [int(name[-1]) for name in route.changes]
        return 1 - sum(SAVINGS[index] for index in on), sum(COSTS[index] for index in on)

    best = winner(sweep(make_search("adaptive", space, budget=20), measure))
    assert set(best.changes) == {"-precision:r1", "-precision:r3", "-precision:r4"}


def test_it_repairs_a_default_that_fails_or_misses_epsilon():
    for broken in (None, (1.0, 3.0)):

        def measure(route, broken=broken):
            on = switched(route)
            return 0.8 ** (2 in on) * 1.05 if 6 in on else broken

        assert switched(winner(sweep(make_search("adaptive", switches(10), budget=18), measure))) >= {2, 6}


def test_it_stops_early_where_nothing_matters():
    search = make_search("adaptive", switches(12), budget=200)
    assert len(sweep(search, lambda route: random.Random(str(route)).gauss(1, 0.015), stderr=0.015)) < 25


def test_it_goes_on_while_many_small_effects_are_left_to_find():
    effects = [random.Random(index).gauss(0, 0.006) for index in range(80)]
    results = sweep(make_search("adaptive", switches(80), 60), lambda r: math.exp(sum(effects[i] for i in switched(r))))
    assert len(results) >= 58
    assert sum(effects[index] for index in switched(winner(results))) < 0.6 * sum(min(one, 0) for one in effects)


def test_the_default_budget_grows_with_the_space_and_never_exceeds_it():
    assert [make_search("adaptive", switches(count)).budget for count in (3, 20, 215, 1000)] == [8, 41, 129, 400]


def test_a_prior_guides_but_does_not_count():
    space = switches(40)
    groups = [(), *([index] for index in range(40)), (3, 17)]
    routes = [space.baseline.with_changes({f"-k{index}": "on" for index in group}) for group in groups]
    prior = [(route, (time := sparse_time(route)) and 7 * time, 0.0) for route in routes]
    warm, cold = (sweep(make_search("adaptive", space, 6, prior=known), sparse_time) for known in (prior, ()))
    assert len(warm) == 6
    assert [route for route, _, _ in warm[:2]] == [space.baseline, routes[-1]]
    assert switched(winner(warm)) >= HELPERS
    assert not switched(winner(cold)) >= HELPERS


def test_a_prior_that_is_now_wrong_does_not_decide():
    space = switches(10)
    prior = [(space.baseline, 1.0, 0.0), (space.baseline.with_changes({"-k5": "on"}), 0.5, 0.0)]
    best = winner(sweep(make_search("adaptive", space, 16, prior=prior), sparse_time))
    assert switched(best) & {3, 5} == {3}


def test_routes_still_out_are_part_of_what_decides_the_next():
    def batch():
        search = make_search("adaptive", switches(40), seed=5)
        search.tell(search.ask(), 1.0)
        return [search.ask() for _ in range(4)]

    first = batch()
    assert first == batch()
    assert len(set(first)) == 4


def test_regions_met_only_in_slow_routes_get_another_try_while_epsilon_has_room():
    regions = [Knob(f"-precision:r{index}", ("keep", "int8"), "keep") for index in range(4)]
    space = parse("-.*=*", Knobs([*regions, Knob("-slow", ("off", "on"), "off")]))
    search = make_search("adaptive", space, budget=30)
    for on, slow, time in [("", "off", 1), ("0", "off", 0.9), ("01", "off", 0.8), ("", "on", 2), ("0123", "on", 3)]:
        search.tell({"-slow": slow} | {f"-precision:r{index}": "int8" for index in on}, time, 0.05 * len(on))
    assert set(search.ask().changes) == {region.name for region in regions}


def test_hints_that_misjudge_every_saving_still_lead_to_the_best_regions_and_an_early_stop():
    rng = random.Random(0)
    savings, losses = ([rng.uniform(*bounds) for _ in range(12)] for bounds in ((0.01, 0.07), (0.02, 0.5)))
    space = parse("-.*=*", Knobs(Knob(f"-precision:{index}", ("keep", "int8"), "keep") for index in range(12)))
    hints = {f"-precision:{i}=int8": {"saving": savings[i] / 2, "loss": losses[i]} for i in range(12)}

    def outcome(on):
        return 1 - sum(savings[index] for index in on), sum(losses[index] for index in on)

    def measure(route):
        return outcome([int(name.partition(":")[2]) for name in route.changes])

    outcomes = (outcome([index for index in range(12) if mask >> index & 1]) for mask in range(4096))
    best = min(time for time, loss in outcomes if loss <= 1)
    results = sweep(make_search("adaptive", space, budget=60, hints=hints), measure)
    assert measure(winner(results[:8]))[0] == pytest.approx(best, rel=0.01)
    assert len(results) <= 20


def test_a_gain_in_one_part_is_found_although_a_loss_in_another_hides_it():
    def parts(route):
        on = switched(route)
        return {f"block{part}": 0.7 ** (part in on) * 1.3 ** (part + 10 in on) for part in range(6)}

    def best_time(with_profile):
        search, results = make_search("adaptive", switches(60), budget=13), []
        while (route := search.ask()) is not None:
            results.append((route, sum(parts(route).values()), 0.0))
            search.tell(*results[-1], parts=parts(route) if with_profile else None)
        return min(time for _, time, _ in results)

    assert best_time(with_profile=False) > best_time(with_profile=True) + 0.2
    assert best_time(with_profile=True) < 4.6  # At least five of the six gains.


def test_parts_that_lay_time_in_the_wrong_place_are_set_aside():
    def next_route(with_profile):
        search, rng = make_search("adaptive", switches(12), budget=60), random.Random(0)
        for _ in range(30):
            on = rng.sample(range(12), 6)
            time, share = math.prod(FACTORS.get(index, 1) for index in on), rng.uniform(0.01, 0.99)
            parts = {"a": share, "b": 1 - share} if with_profile else None
            search.tell({f"-k{index}": "on" for index in on}, time, parts=parts)
        return search.ask()

    assert next_route(with_profile=True) == next_route(with_profile=False)


@pytest.mark.parametrize("hints", [{"-k0=on": {"cost": 20}}, None], ids=["hinted", "learnt"])
def test_a_value_that_is_slow_to_build_is_put_off_but_not_lost(hints):
    search, results = make_search("adaptive", switches(30), budget=30, hints=hints), []
    while (route := search.ask()) is not None:
        on = switched(route)
        results.append((route, 0.9 ** len(on & {0, 3}) * 1.2 ** (5 in on), 0.0))
        search.tell(*results[-1], cost=20 ** (0 in on))
    assert sum(0 in switched(route) for route, _, _ in results[:15]) <= (3 if hints else 8)
    assert switched(winner(results)) >= {0, 3}


def test_it_stops_once_nothing_in_doubt_is_worth_a_build_and_leaves_slow_values_until_then():
    search = make_search("adaptive", switches(80), budget=200, hints={"-k0=on": {"cost": 2.5}})
    results = sweep(search, lambda route: math.prod(FACTORS.get(index, 1) for index in switched(route)), cost=1)
    assert HELPERS in [switched(route) for route, _, _ in results]
    assert len(results) < 50
    [slow] = [at for at, (route, _, _) in enumerate(results) if 0 in switched(route)]
    assert slow >= len(results) - 5


def test_a_route_that_would_outlast_the_time_left_is_not_asked_for():
    search = make_search("adaptive", switches(6), hints={"-k0=on": {"cost": 50, "saving": 0.3}})
    search.tell({}, 1.0, cost=10)
    search.set_remaining(seconds=100)
    results = sweep(search, lambda _: 1.0, cost=10)
    assert results
    assert not any(0 in switched(route) for route, _, _ in results)


def test_changes_that_left_the_engine_as_it_was_are_dropped_however_lucky_its_time():
    space = switches(12)
    search = make_search("adaptive", space, budget=14)
    search.tell(space.baseline, 1.0)
    search.tell({f"-k{index}": "on" for index in range(8)}, 0.97, stderr=0.015, same_as=space.baseline)
    results = sweep(search, lambda route: 0.9 ** (9 in switched(route)), stderr=0.015)
    assert {9} in [switched(route) for route, _, _ in results]


def test_two_values_that_were_only_built_together_are_told_apart_before_the_end():
    search = make_search("adaptive", switches(4), budget=6)
    for on, time in [("", 1), ("01", 0.5), ("2", 1), ("013", 0.5)]:
        search.tell({f"-k{index}": "on" for index in on}, time)
    assert {1} in [switched(route) for route, _, _ in sweep(search, lambda route: 0.5 ** (1 in switched(route)))]


def test_it_computes_on_one_blas_thread(monkeypatch):
    threads = []

    def note_threads(_):
        threads.extend(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")

    monkeypatch.setattr(Proposals, "safest", note_threads)
    search = make_search("adaptive", switches(3))
    search.tell({}, None)
    with threadpool_limits(2, "blas"):
        search.ask()
    assert set(threads) == {1}


REGIONS = [Knob(f"-precision:{index}", ("keep", "int8", "w8"), "keep") for index in range(8)]


def region_hints(loss):
    savings = {"int8": 0.04, "w8": -0.03}
    return {f"{each.name}={value}": {"saving": savings[value], "loss": loss} for each in REGIONS for value in savings}


def test_hints_are_followed_first_and_then_what_they_leave_open_is_tried():
    others = [Knob(f"-{name}", ("off", "on"), "off") for name in ("open", "slow")]
    hints = region_hints(0.05) | {"-slow=on": {"saving": -0.1}}
    search = make_search("adaptive", parse("-.*=*", Knobs([*REGIONS, *others])), hints=hints)

    def measure(route):
        values = list(route.values())
        time = 1 - 0.04 * values.count("int8") + 0.03 * values.count("w8") + 0.1 * (route["-slow"] == "on")
        return time * (0.9 if route["-open"] == "on" else 1), 0.05 * (8 - values.count("keep"))

    results, every = sweep(search, measure), {each.name: "int8" for each in REGIONS}
    assert [route.changes for route, _, _ in results[1:3]] == [every, every | {"-open": "on"}]
    assert len(results) <= 8


def test_a_value_that_saves_nothing_is_tried_on_a_route_that_missed_epsilon():
    calibration = Knob("-precision:calibration", ("minmax", "percentile"), "minmax")
    hints = region_hints(0.05) | {"-precision:calibration=percentile": {"saving": 0}}
    search = make_search("adaptive", parse("-.*=*", Knobs([*REGIONS, calibration])), budget=12, hints=hints)

    def measure(route):
        count = list(route.values()).count("int8")
        return 1 - 0.04 * count, count * (0.2 if route[calibration.name] == "minmax" else 0.1)

    assert len(winner(sweep(search, measure)).changes) == 9


def test_it_does_not_go_on_chasing_a_format_that_is_hardly_faster_and_just_misses_epsilon():
    regions = [Knob(f"-precision:{index}", ("keep", "int8", "fast"), "keep") for index in range(8)]
    savings, losses = {"keep": 0, "int8": 0.045, "fast": 0.048}, {"keep": 0, "int8": 0.1, "fast": 0.2}
    hints = {f"{each.name}={value}": {"saving": savings[value]} for each in regions for value in ("int8", "fast")}
    search = make_search("adaptive", parse("-.*=*", Knobs(regions)), budget=30, hints=hints)

    def measure(route):
        noise = random.Random(str(route)).gauss(1, 0.01)
        return noise * (1 - sum(map(savings.get, route.values()))), sum(map(losses.get, route.values()))

    results = sweep(search, measure)
    assert "keep" not in winner(results).values()
    assert len(results) <= 10
