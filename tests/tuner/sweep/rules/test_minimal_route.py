"""Which of a winner's changes count."""

import pytest

from tests.tuner.sweep.rules.results import add, history_of, names
from tuner.store.rows import Confirmed
from tuner.sweep.rules.minimal_route import builds_to_trim, credit_changes, find_minimal, route_to_trim


def test_trimming_starts_from_the_simplest_route_within_one_percent_of_the_fastest():
    assert names([route_to_trim(history_of({"-a -b -c": 0.5, "-a -b": 0.504, "-d": 0.6}))]) == ["-a -b"]


def test_a_single_change_needs_no_trimming():
    history = history_of({"-a": 0.5})
    assert (route_to_trim(history), builds_to_trim(history, 10, several_shapes=False)) == (None, 0)


def test_idle_changes_go_and_those_that_count_stay():
    history = history_of({"-a -b -c -d": 0.4})

    def build(route):
        ratio = {"on": 0.5, "off": 1}[route["-a"]] * {"on": 0.8, "off": 1}[route["-c"]]
        return add(history, " ".join(route.changes), ratio)

    found = find_minimal(history, history.by_iter[1], 10, several_shapes=False, build=build)
    assert list(found.changes) == ["-a", "-c"]


def test_a_change_that_cannot_be_told_from_noise_is_credited_as_such():
    history = history_of({"-a -b": 0.494, "-a": 0.5, "-b": 0.988})
    credits = credit_changes(history, history.by_iter[1], Confirmed(1, 1 / 0.494, (2.0, 2.05), 0.005))
    assert [(*each.changes, each.status) for each in credits] == [("-a", "shown"), ("-b", "noise")]
    assert credits[0].speedup * credits[1].speedup == pytest.approx(1 / 0.494)
