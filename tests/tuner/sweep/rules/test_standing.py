"""When a later verdict displaces a confirmed winner."""

import pytest

from tests.tuner.sweep.rules.results import add, history_of, verdict
from tuner.store.remarks import OutOfTime, SlowerAtShapes, SlowerWhenSustained, WinnerStands
from tuner.sweep.rules.standing import displaces, is_open, standing_result, upheld

THREEFOLD, UNCLEAR = (2.9, 3.0, 3.1), (0.4, 1.02, 3.5)
STANDING = verdict("faster", 1, {1: THREEFOLD})


@pytest.fixture
def history():
    history = history_of({"-a -b": 0.33, "-c -d": 0.3, "-a": 0.34})
    history.apply(STANDING)
    return history


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        pytest.param(verdict("unconfirmed", 0), False, id="cut short"),
        pytest.param(verdict("keep-default", 0, {1: UNCLEAR}), False, id="too noisy to show the gain"),
        pytest.param(verdict("keep-default", 0, {2: (0.9, 0.95, 1.0)}), False, id="not timed again"),
        pytest.param(verdict("keep-default", 0, {1: (0.9, 0.95, 1.0)}), True, id="shown to gain nothing"),
        pytest.param(
            verdict("keep-default", 0, {1: THREEFOLD}, remarks=(SlowerWhenSustained(1, 0.9, 3.0),)), True, id="hot"
        ),
        pytest.param(verdict("faster", 1, {1: (2.7, 2.8, 2.9)}), True, id="confirmed again"),
        pytest.param(verdict("faster", 1, {1: THREEFOLD}, reproducible=False), False, id="would empty the route"),
        pytest.param(verdict("faster", 2, {2: (3.2, 3.3, 3.4)}), True, id="a better one"),
        pytest.param(verdict("faster", 2, {2: (1.9, 2.0, 2.1)}), False, id="a worse one, timed alone"),
        pytest.param(verdict("faster", 2, {1: UNCLEAR, 2: (1.9, 2.0, 2.1)}), False, id="a worse one, by noise"),
        pytest.param(verdict("faster", 2, {1: (1.4, 1.5, 1.6), 2: (1.9, 2.0, 2.1)}), True, id="better side by side"),
        pytest.param(verdict("faster", 3, {1: THREEFOLD, 3: (2.9, 2.99, 3.1)}), True, id="as fast with less"),
        pytest.param(verdict("faster", 3, {1: THREEFOLD, 3: (1.9, 2.0, 2.1)}), False, id="slower with less"),
    ],
)
def test_only_something_better_displaces_a_winner(history, later, expected):
    assert displaces(history, later, STANDING) is expected


@pytest.mark.parametrize(("ratio", "expected"), [(0.2, True), (0.6, False)])
def test_by_size_only_a_smaller_engine_does(ratio, expected):
    history = history_of({"-a": 0.4, "-b": ratio}, objective="size")
    assert displaces(history, verdict("smaller", 2, {2: UNCLEAR}), verdict("smaller", 1, {1: UNCLEAR})) is expected


@pytest.mark.parametrize(("ratio", "expected"), [(0.2, True), (0.6, False)])
def test_with_no_baseline_only_a_route_that_ran_as_fast_does(ratio, expected):
    history = history_of({"-a": 0.4, "-b": ratio})
    assert displaces(history, verdict("no-baseline", 2), verdict("no-baseline", 1)) is expected


def test_a_winner_stands_through_later_trials_and_unconfirmed_verdicts(history):
    add(history, "-e", 0.1)
    history.apply(verdict("unconfirmed", 0))
    assert standing_result(history) is STANDING


def test_a_winner_that_was_beaten_by_the_default_does_not_come_back(history):
    history.apply(verdict("keep-default", 0, {1: (0.9, 0.95, 1.0)}))
    assert standing_result(history) is None


@pytest.mark.parametrize(("status", "stands"), [("inaccurate", False), ("crashed", False), ("timed-out", True)])
def test_a_winner_falls_with_its_route_unless_that_was_only_stopped(history, status, stands):
    add(history, "-a -b", None, status=status)
    assert (standing_result(history) is STANDING) is stands


def test_an_upheld_verdict_keeps_its_own_remarks_and_stays_open_until_a_run_settles_it():
    slower = SlowerAtShapes("x:8", 0.9)
    first = upheld(verdict("faster", 1, {1: THREEFOLD}, remarks=(slower,)), is_settled=False, reasons=[OutOfTime()])
    assert (first.remarks, is_open(first), first.complete) == ((slower, OutOfTime(), WinnerStands(True)), True, False)
    second = upheld(first, is_settled=True)
    assert (second.remarks, is_open(second), second.complete) == ((slower, WinnerStands(False)), False, True)
