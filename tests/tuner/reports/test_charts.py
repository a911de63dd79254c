import pytest

from tests.tuner.reports.caches import timed, write_cache
from tuner.reports import charts
from tuner.reports.axes import LossAxis
from tuner.reports.report import SweepReport
from tuner.store.reading import read_cache


@pytest.fixture
def report(tmp_path):
    trials = [timed("", 1, 1e-13), timed("-a=on", 5), timed("-b=on", 0.8, 0.0101), timed("-c=on", 0.7, 0.0102)]
    return SweepReport(read_cache(write_cache(tmp_path / "c", trials)))


def test_rounding_errors_and_slow_routes_do_not_take_the_plot(report):
    plot = charts.speed_against_loss(report)
    assert [label for _, label in sorted(plot.x_ticks)] == ["≤1e-6", "0.01", "0.1"]
    assert plot.y_ticks[0] == (100, "≤0.8×")
    assert all(0 <= dot.x <= 100 and 0 <= dot.y <= 100 for dot in plot.dots)


def test_under_an_epsilon_of_zero_no_loss_is_negligible():
    axis = LossAxis([0, 1e-13, 1], 0)
    assert axis.place(0) < axis.place(1e-13) < axis.place(1) < 100


def test_one_epsilon_is_offered_once_with_the_fastest_route_that_it_admits(report):
    assert [(offer.epsilon, offer.iter) for offer in report.summary.alternatives] == [(0.011, 3)]


def test_best_so_far_leaves_out_routes_that_miss_epsilon(report):
    plot = charts.best_so_far(report)
    assert {y for _, y in plot.steps} == {plot.level}


def test_changes_that_were_only_made_together_have_one_bar_with_their_whole_effect(tmp_path):
    trials = [timed("", 1), timed("-a=on -b=on", 0.5), timed("-c=on", 0.9), timed("-a=on -b=on -c=on", 0.45)]
    together, alone = charts.effect_bars(SweepReport(read_cache(write_cache(tmp_path / "c", trials))))
    assert (sorted(together.changes), together.trials, alone.changes) == (["-a=on", "-b=on"], 2, ("-c=on",))
    assert together.speedup == pytest.approx(2, rel=0.05)
