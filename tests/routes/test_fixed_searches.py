import math
import random

import pytest

from routes import make_search, parse
from routes.knobs import Knob, Knobs
from tests.routes.sweeps import KNOBS, sweep, switched, switches, winner

MIXED = pytest.mark.parametrize("name", ["mixed", "mixed-fast"])


def order(name, expr):
    return ["/".join(route.values()) for route, _, _ in sweep(make_search(name, parse(expr, KNOBS)), lambda _: 1.0)]


def test_trtexec_s_published_orders():
    expr = "-conv_lowering=[on|off] -kgen:tiling=[0|1|2]"
    assert order("fast", expr) == ["on/2", "on/0", "on/1", "off/2"]
    assert order("full", expr) == ["on/0", "on/1", "on/2", "off/0", "off/1", "off/2"]


def test_fast_starts_from_the_default_even_where_the_list_omits_it():
    assert order("fast", "-kgen:tiling=[1|0]") == ["2", "1", "0"]
    assert order("full", "-kgen:tiling=[1|0]") == ["1", "0"]


def test_counts_over_every_real_knob(tensorrt_knobs):
    space = parse("-.*=*", tensorrt_knobs)
    fast = make_search("fast", space)
    assert fast.most_builds == len(sweep(fast, lambda _: 1.0)) == 212
    full = make_search("full", space, budget=3)
    assert (full.most_builds, len(sweep(full, lambda _: 1.0))) == (2**192 * 3**5 * 4**3, 3)


def later_knobs_help_more(route):
    return math.prod(0.99 - 0.01 * index for index in switched(route))


def test_mixed_combines_the_best_ten_knobs():
    results = sweep(make_search("mixed", switches(12)), later_knobs_help_more)
    assert (len(results), switched(winner(results))) == (13 + 2**10 - 11, set(range(2, 12)))


def test_mixed_fast_tries_subsets_of_the_best_seven_by_descending_mask():
    results = sweep(make_search("mixed-fast", switches(9)), later_knobs_help_more)
    masks = [sum(1 << (index - 2) for index in switched(route)) for route, _, _ in results[10:]]
    assert masks == [mask for mask in range(127, 0, -1) if mask.bit_count() > 1]


@MIXED
def test_phase_two_waits_for_phase_one(name):
    search = make_search(name, switches(2))
    out = list(iter(search.ask, None))
    assert len(out) == 3
    for route in out:
        assert search.ask() is None
        search.tell(route, later_knobs_help_more(route))
    assert switched(search.ask()) == {0, 1}


@MIXED
def test_a_result_told_again_changes_the_plan(name):
    space = switches(2)
    search = make_search(name, space)
    assert len(sweep(search, lambda route: None if 0 in switched(route) else later_knobs_help_more(route))) == 3
    search.tell(space.baseline.derive("-k0=on"), 0.9)
    assert switched(search.ask()) == {0, 1}


@MIXED
def test_noise_is_not_an_improvement(name):
    noise = random.Random(0)

    def measure(route):
        return 0.9 ** len(switched(route) & {3, 5}) * noise.gauss(1, 0.01)

    results = sweep(make_search(name, switches(200)), measure, stderr=0.01)
    assert [switched(route) for route, _, _ in results[201:]] == [{3, 5}]


@MIXED
def test_a_copy_of_the_default_engine_is_not_an_improvement(name):
    space = switches(2)
    search = make_search(name, space)
    for route in list(iter(search.ask, None)):
        search.tell(route, 0.9 if route.changes else 1.0, same_as=space.baseline if route.changes else None)
    assert search.ask() is None


@MIXED
def test_no_route_is_rebuilt(name):
    results = sweep(make_search(name, switches(4)), later_knobs_help_more)
    assert len(results) == len({route for route, _, _ in results}) == 16


@MIXED
def test_knobs_are_combined_when_the_baseline_fails(name):
    def measure(route):
        return 0.9 ** len(switched(route) & {1, 2}) if 0 in switched(route) else None

    assert switched(winner(sweep(make_search(name, switches(6)), measure))) == {0, 1, 2}


@MIXED
@pytest.mark.parametrize("loss", [1.01, math.inf, math.nan])
def test_an_inaccurate_route_is_not_an_improvement(name, loss):
    def measure(route):
        return later_knobs_help_more(route), loss if 2 in switched(route) else 1.0

    assert [switched(route) for route, _, _ in sweep(make_search(name, switches(3)), measure)[4:]] == [{0, 1}]


def test_mixed_fast_leaves_subsets_that_will_miss_epsilon_until_last():
    def measure(route):
        on = switched(route)
        return 0.9 ** len(on) * 0.9 ** (0 in on), 0.9 * (0 in on) + 0.2 * len(on - {0})

    passed = [loss <= 1 for _, _, loss in sweep(make_search("mixed-fast", switches(4)), measure)]
    assert passed == [True] * 9 + [False] * 7


def test_a_mixed_scan_starts_with_the_values_hinted_to_save_most_within_epsilon():
    knobs = Knobs(Knob(name, ("off", "on"), "off") for name in ("-a", "-b", "-c"))
    hints = {"-a=on": {"saving": 0.2}, "-b=on": {"saving": 0.1}, "-c=on": {"saving": 0.5, "loss": 3}}
    search = make_search("mixed-fast", parse("-.*=*", knobs), hints=hints)
    assert [list(search.ask().changes) for _ in range(4)] == [[], ["-a"], ["-b"], ["-c"]]
