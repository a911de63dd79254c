"""What `adaptive` adds to the contract of every search, on small simulated spaces."""

import math
import random

from routes import Knobs, make_search, parse
from routes.knobs import Knob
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
    assert len(sweep(search, lambda _: 1.0)) < 50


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
