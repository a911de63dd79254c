"""Whom a check blames, on a simulated machine whose builds and engines can be made to fail."""

from dataclasses import replace

import pytest
from msgspec import structs

from tests.tuner.check.simulated import DEFAULT, Machine
from tuner.backends import BACKENDS
from tuner.check.findings import Reason
from tuner.check.route_check import Failure
from tuner.check.timing_reasons import allow_for_load
from tuner.core.errors import EngineError
from tuner.data.accuracy.result import Accuracy

REFUSED, CRASHED = Failure("build-failed", "no tactic"), Failure("crashed", "SIGSEGV")
WRONG = Accuracy({"y": {"relL2": 0.5}})


class Unreliable(Machine):
    """The next builds of each route end as listed: in a failure, with an accuracy, or slower by a factor."""

    def __init__(self):
        super().__init__(0, noise=0.01, build_spread=0.002)
        self.route_builds, self.default_builds = [], []
        self.is_dead = lambda engine: False
        self.recorded, self.shipped = self.record()

    def build(self, route, default=None):
        built, planned = super().build(route), self.route_builds if route else self.default_builds
        match planned.pop(0) if planned else None:
            case Failure() as failure:
                return failure
            case Accuracy() as accuracy:
                return replace(built, accuracy=accuracy)
            case float() as factor:
                built.engine.milliseconds *= factor
        return built

    def block(self, engine, against):
        if self.is_dead(engine) or (against and self.is_dead(against)):
            raise EngineError("illegal address")
        return super().block(engine, against)

    def found(self, **options):
        report = self.check(self.recorded, **options)
        return report.verdict, [reason.code for reason in report.reasons]


@pytest.fixture
def machine():
    return Unreliable()


def test_an_unchanged_route_passes_after_one_build_of_each(machine):
    report = machine.check(machine.recorded)
    assert (report.verdict, report.reasons, report.builds) == ("pass", [], 2)
    assert report.interval[0] < 1.3 < report.interval[1]


@pytest.mark.parametrize(
    ("outcome", "code"),
    [
        (REFUSED, "build-failed"),
        (CRASHED, "crashed"),
        (Failure("timed-out", "no end"), "timed-out"),
        (WRONG, "inaccurate"),
    ],
)
def test_it_takes_two_bad_builds_to_make_a_regression(machine, outcome, code):
    machine.route_builds = [outcome]
    assert machine.found() == ("inconclusive", ["failed-once"])
    machine.route_builds = [outcome] * 2
    assert machine.found() == ("regression", [code])


def test_one_slow_build_is_not_a_regression(machine):
    machine.route_builds = [1.25]
    assert machine.found()[0] != "regression"


def test_a_fall_is_declared_only_after_building_again(machine):
    machine.route_ms *= 2
    report = machine.check(machine.recorded)
    assert ([reason.code for reason in report.reasons], report.builds) == (["speedup-fell"], 4)


@pytest.mark.parametrize(("slower", "tolerance"), [(1.03, 0.05), (1.2, 0.25)])
def test_a_fall_within_the_tolerance_passes(machine, slower, tolerance):
    machine.route_ms *= slower
    assert machine.found(tolerance=tolerance)[0] == "pass"


def test_the_error_of_the_recorded_figure_counts(machine):
    machine.route_ms *= 1.12
    assert machine.found() == ("regression", ["speedup-fell"])
    machine.recorded = replace(machine.recorded, measured=structs.replace(machine.recorded.measured, error=0.1))
    assert machine.found() == ("inconclusive", ["timing-unclear"])


def test_a_route_that_has_become_the_default_has_lost_its_gain(machine):
    machine.recorded = replace(machine.recorded, route=DEFAULT)
    assert machine.found() == ("regression", ["speedup-fell"])


@pytest.mark.parametrize(
    ("route", "default", "alone", "against"),
    [
        (1.0, 0.8, ["speedup-fell"], ("pass", ["default-caught-up"])),
        (1.2, 1.0, ["speedup-fell"], ("regression", ["speedup-fell", "slower-than-shipped"])),
        (1.2, 1.2, [], ("regression", ["slower-than-shipped"])),
        (0.7, 0.7, [], ("pass", [])),
    ],
)
def test_the_shipped_engine_tells_which_side_moved(machine, route, default, alone, against):
    machine.route_ms *= route
    machine.default_ms *= default
    assert machine.found()[1] == alone
    assert machine.found(shipped=machine.shipped) == against


def test_a_shipped_engine_that_does_not_run_is_an_error_and_the_rest_is_checked(machine):
    machine.is_dead = lambda engine: engine is machine.shipped
    machine.route_ms *= 2
    assert machine.found(shipped=machine.shipped) == ("regression", ["shipped-unusable", "speedup-fell"])


def test_with_no_default_the_speedup_is_unknown(machine):
    machine.default_builds = [REFUSED] * 2
    assert machine.found() == ("inconclusive", ["default-failed"])


@pytest.mark.parametrize("default_builds", [[CRASHED] * 2, [None, CRASHED, CRASHED]])
def test_a_sick_machine_is_not_blamed_on_the_route(machine, default_builds):
    machine.default_builds, machine.route_builds = list(default_builds), [CRASHED] * 2
    assert machine.found() == ("error", ["machine-fault"])


def test_a_crash_while_timing_is_the_routes_only_if_the_default_still_runs(machine):
    machine.is_dead = lambda engine: engine.milliseconds < 9
    assert machine.found() == ("regression", ["crashed"])
    machine.is_dead = lambda engine: True
    assert machine.found() == ("error", ["machine-fault"])


@pytest.mark.parametrize(
    ("changes", "busy", "code"),
    [
        ({"-ort:threads": "4"}, 0.5, "machine-busy"),
        ({"-ort:threads": "4"}, None, "speedup-fell"),
        ({"-ort:level": "basic"}, 0.5, "speedup-fell"),
    ],
)
def test_load_excuses_a_fall_only_where_the_route_changes_the_threads(changes, busy, code):
    reasons = allow_for_load([Reason("speedup-fell", "")], BACKENDS["onnxruntime"].load_knob(changes), busy)
    assert [reason.code for reason in reasons] == [code]
