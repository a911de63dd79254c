import pickle

import pytest

from routes import RouteError
from routes.route import Route

BASELINE = Route.parse("-b=1 -a=on")


def test_a_route_keeps_its_order_and_stores_only_differences():
    route = BASELINE.with_changes({"-a": "off", "-b": "1"})
    assert (str(route), route.changes, dict(route)) == ("-b=1 -a=off", {"-a": "off"}, {"-b": "1", "-a": "off"})
    assert route.with_changes({"-a": "on"}).changes == {}


def test_derive_keeps_omitted_knobs_and_appends_new_ones():
    route = BASELINE.derive("-c=3\t-a=off")
    assert (str(route), len(route)) == ("-b=1 -a=off -c=3", 3)
    assert route.derive("-a=on").changes == {"-c": "3"}


def test_equal_routes_are_one_key_whatever_their_baseline():
    derived = BASELINE.derive("-a=off -c=3")
    copies = {derived, Route.parse("-c=3 -a=off -b=1"), pickle.loads(pickle.dumps(derived))}
    assert copies == {derived}
    assert derived == {"-a": "off", "-b": "1", "-c": "3"}
    assert derived != BASELINE


def test_a_route_cannot_be_changed_through_its_changes():
    route = BASELINE.derive("-a=off")
    route.changes.clear()
    assert route["-a"] == "off"


@pytest.mark.parametrize("text", ["garbage", "-a", "-a=", "a=1", "-a=1 -a=2", None])
def test_a_malformed_route_is_refused(text):
    with pytest.raises(RouteError):
        Route.parse(text)


def test_routes_that_differ_in_a_few_switches_do_not_share_hashes():
    baseline = Route({f"-k{index}": "off" for index in range(10)})
    changes = ({f"-k{index}": "on" for index in range(10) if mask >> index & 1} for mask in range(1024))
    assert len({hash(baseline.with_changes(one)) for one in changes}) == 1024
