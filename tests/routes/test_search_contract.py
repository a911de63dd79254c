"""What every search promises."""

import math
import random
import subprocess
import sys

import numpy as np
import pytest

from routes import RouteError, make_search, parse
from routes.searches import SEARCHES
from tests.conftest import ROOT
from tests.routes.sweeps import KNOBS, sweep, switches

SPACE = parse("-co.*=* -kgen:tiling=[0|1] -formats:DS=off -peep:max=[2|4]", KNOBS)
every_search = pytest.mark.parametrize("name", SEARCHES)


def measure(route):
    if route["-peep:max"] == "4":
        return None
    time = 0.9 ** len(route.changes) * random.Random(str(route)).gauss(1, 0.01)
    return time, 0.6 * (route["-copy_ppg"] == "off") + 0.6 * (route["-kgen:tiling"] == "0")


@every_search
def test_routes_are_distinct_allowed_and_no_more_than_promised(name):
    search = make_search(name, SPACE)
    asked = [route for route, _, _ in sweep(search, measure)]
    assert 1 < len(asked) == len(set(asked)) <= search.most_builds
    for route in asked:
        assert list(route) == list(SPACE.baseline)
        assert all(value in SPACE.choices[knob] for knob, value in route.changes.items())
    assert search.ask() is None


@every_search
def test_a_fresh_search_told_the_same_results_goes_on_the_same_way(name):
    results = sweep(make_search(name, SPACE, budget=20, seed=3), measure)
    for cut in range(len(results) + 1):
        resumed = make_search(name, SPACE, budget=20, seed=3)
        for route, time, loss in results[:cut]:
            resumed.tell(SPACE.baseline.derive(str(route)), time, loss)
        assert resumed.ask() == (results[cut][0] if cut < len(results) else None)


@every_search
def test_several_routes_may_be_out_and_told_in_any_order(name):
    search, asked = make_search(name, SPACE, budget=20), []
    search.tell(SPACE.baseline, 1.0)
    while batch := [route for _ in range(4) if (route := search.ask()) is not None]:
        assert asked or len(batch) == 4
        asked += batch
        for route in reversed(batch):
            search.tell(dict(route), 0.9 ** len(route.changes))
    assert len(asked) == len(set(asked) - {SPACE.baseline}) < 20


@every_search
def test_told_and_outstanding_routes_count_towards_the_budget(name):
    search = make_search(name, SPACE, budget=3)
    search.tell(SPACE.baseline, 1.0)
    search.tell(SPACE.baseline, 1.0)
    assert (search.budget, len(list(iter(search.ask, None)))) == (3, 2)


@every_search
def test_foreign_routes_and_stale_priors_are_accepted(name):
    prior = [({"-gone": "1", "-kgen:tiling": "9"}, 0.5, 0.0), ({"-copy_ppg": "off"}, None, math.inf)]
    search = make_search(name, SPACE, budget=5, prior=iter(prior))
    search.tell({"-peep:max": 64, "-other": "x"}, 0.5, stderr=0.01, same_as={"-peep:max": "65"})
    assert len(sweep(search, measure)) == 4


@every_search
@pytest.mark.parametrize("outcome", [None, math.nan, (1.0, math.inf), (1.0, math.nan), 1.0])
def test_a_search_ends_when_nothing_works_or_nothing_matters(name, outcome):
    search = make_search(name, switches(4))
    assert 1 <= len(sweep(search, lambda _: outcome)) <= search.most_builds


@every_search
@pytest.mark.parametrize("expr", ["", "-copy_ppg=off", "-copy_ppg=[on]"])
def test_a_space_of_one_route(name, expr):
    space = parse(expr, KNOBS)
    assert [route for route, _, _ in sweep(make_search(name, space), lambda _: 1.0)] == [space.baseline]


@every_search
@pytest.mark.parametrize("arguments", [("-a=1", 1.0), ({}, 0), ({}, -1.0), ({}, "quick"), ({}, 1.0, "low")])
def test_a_bad_result_raises_our_error(name, arguments):
    with pytest.raises(RouteError):
        make_search(name, SPACE).tell(*arguments)


@every_search
def test_parts_costs_and_hints_are_accepted_and_replay_to_the_same_routes(name):
    def make():
        hints = {"-copy_ppg=off": {"saving": 0.1, "loss": 0.6, "cost": 2}, "-gone=1": {"saving": 0.5}}
        return make_search(name, SPACE, budget=10, hints=hints)

    def tell(search, route, order):
        time, loss = measure(route) or (None, 0.0)
        parts = [("a", time or 0), ("b", 1.0), (route["-copy_ppg"], 0.2), ("empty", 0)][::order]
        search.tell(route, time, loss, parts=dict(parts), cost=1 + len(route.changes))

    search, resumed, asked = make(), make(), []
    while len(asked) < 7:
        asked.append(search.ask())
        tell(search, asked[-1], 1)
    for route in asked[:-1]:
        tell(resumed, route, -1)
    assert resumed.ask() == asked[-1]


@every_search
@pytest.mark.parametrize(("left", "routes"), [({"trials": 2}, 2), ({"seconds": 35}, 3), ({"seconds": -1}, 0)])
def test_the_budget_shrinks_to_what_is_left_and_can_grow_back(name, left, routes):
    search = make_search(name, SPACE, budget=6)
    search.tell(SPACE.baseline, 1.0, cost=10)
    search.set_remaining(**left)
    assert len(sweep(search, measure, cost=10)) == routes
    search.set_remaining()
    assert len(sweep(search, measure)) == 5 - routes


@pytest.mark.parametrize(
    "extra", [{"parts": [1]}, {"parts": {"a": math.nan}}, {"parts": {"a": "1"}}, {"cost": -1}, {"cost": math.inf}]
)
def test_bad_parts_or_costs_raise_our_error(extra):
    with pytest.raises(RouteError):
        make_search("fast", SPACE).tell({}, 1.0, **extra)


@pytest.mark.parametrize(
    "hints",
    [
        [],
        {"-a": {}},
        {"-a=1": 1},
        *({"-a=1": one} for one in ({"gain": 1}, {"saving": 1}, {"loss": math.nan}, {"cost": 0}, {"loss_error": 1})),
    ],
)
def test_bad_hints_raise_our_error(hints):
    with pytest.raises(RouteError):
        make_search("fast", SPACE, hints=hints)


@pytest.mark.parametrize("arguments", [("best", SPACE), ("fast", "-a=1"), ("fast", SPACE, -1), ("fast", SPACE, 1, "x")])
def test_a_bad_request_raises_our_error(arguments):
    with pytest.raises(RouteError):
        make_search(*arguments)


def test_importing_the_package_does_not_import_numpy():
    code = "import sys, routes, routes.effects; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@every_search
def test_numpy_integers_serve_as_budget_and_seed(name):
    plain, drawn = (sweep(make_search(name, SPACE, kind(3), kind(7)), measure) for kind in (int, np.int64))
    assert drawn == plain
