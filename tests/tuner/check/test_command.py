"""`tuner check` as users run it, on the scripted back end."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.standins.rig import THREE_KNOBS, on, write_doubler
from tests.tuner.check.conftest import FAST_A, edit, found
from tuner.store.route_file import read_route


def test_an_unchanged_route_passes_and_leaves_nothing_behind(rig, cli, route):
    before = route.read_bytes(), {path.name for path in rig.folder.iterdir()}
    ran = cli("check", route, "--json", "--strict", "--retune", "--update")
    assert found(ran) == (0, "pass", [])
    [report] = ran.json["files"]
    assert (report["speedup"], report["changed"], report["retune"]) == (pytest.approx(2), [], None)
    assert rig.builds == ["", "-a=on"]
    assert (route.read_bytes(), {path.name for path in rig.folder.iterdir()} - {"builds.log"}) == before


def test_a_new_machine_is_listed_and_its_times_are_not_compared(rig, cli, route):
    rig.script(FAST_A, base_ms=20, version="2", device="G2", driver="600.1")
    write_doubler(rig.model, doc="exported again")
    ran = cli("check", route)
    assert ran.code == 0
    assert "model; back end version (1, now 2); device (G1, now G2); driver (unset, now 600.1)" in ran.out


@pytest.mark.parametrize(
    ("rules", "knobs", "code"),
    [
        ([on("-a", time=0.6)], THREE_KNOBS, "speedup-fell"),
        ([on("-a", time=0.5, error=0.1)], THREE_KNOBS, "inaccurate"),
        ([on("-a", time=0.5, error="nan")], THREE_KNOBS, "inaccurate"),
        ([on("-a", build="refuse")], THREE_KNOBS, "build-failed"),
        ([on("-a", run="segfault")], THREE_KNOBS, "crashed"),
        ([], {"-b": ["off", "on"]}, "knob-gone"),
        ([], {"-a": ["off", "auto"]}, "knob-gone"),
    ],
)
def test_each_kind_of_regression_exits_with_1_and_spares_the_file(rig, cli, route, rules, knobs, code):
    before = route.read_bytes()
    rig.script(*rules, knobs=knobs)
    assert found(cli("check", route, "--json")) == (1, "regression", [code])
    assert route.read_bytes() == before


def test_a_hanging_build_is_ended(rig, cli, route, monkeypatch):
    monkeypatch.setattr("tuner.measure.service.MIN_TIME_LIMIT", 1)
    monkeypatch.setattr("tuner.measure.service.TIME_LIMIT_FACTOR", 3)
    rig.script(on("-a", build="hang"))
    assert found(cli("check", route, "--json")) == (1, "regression", ["timed-out"])


def test_a_knob_that_the_route_left_alone_may_go(rig, cli, route):
    rig.script(FAST_A, knobs={"-a": ["off", "on"]})
    ran = cli("check", route, "--json")
    assert (found(ran), ran.json["files"][0]["changed"]) == ((0, "pass", []), ["knob list"])


def test_epsilon_stays_as_recorded_when_the_default_gets_worse_too(rig, cli, route):
    rig.script(FAST_A, {"error": 0.01})
    ran = cli("check", route, "--json", "--retune", "--maxTrials=1")
    assert found(ran) == (1, "regression", ["inaccurate"])
    [report] = ran.json["files"]
    assert "The default is inaccurate too." in report["reasons"][0]["message"]
    assert report["rule"] == "relL2 ≤ 0.0001" != report["retune"]["rule"]


def test_strict_fails_a_check_that_cannot_tell(rig, cli, route):
    rig.script(FAST_A, {"when": {"-a": "off"}, "build": "refuse"})
    assert found(cli("check", route, "--json")) == (0, "inconclusive", ["default-failed"])
    assert found(cli("check", route, "--json", "--strict")) == (1, "inconclusive", ["default-failed"])


@pytest.mark.parametrize("tolerance", ["25%", "25", "0.25"])
def test_the_tolerance_is_a_percentage_or_a_share(rig, cli, route, tolerance):
    rig.script(knobs={"-b": ["off"]})
    assert cli("check", route, "--json", "--tolerance", tolerance).json["files"][0]["tolerance"] == 0.25


def test_the_shipped_engine_shows_that_the_default_caught_up(rig, cli, route):
    rig.script({"time": 0.5})
    assert found(cli("check", route, "--json", "--against=best.onnx")) == (0, "pass", ["default-caught-up"])


def test_several_files_are_all_checked_and_the_worst_counts(rig, cli, route):
    shutil.copy(route, "gone.yaml")
    edit(rig.folder / "gone.yaml", "route: -a=on", "route: -z=on")
    ran = cli("check", "gone.yaml", route, "--json", "--junit=out/gate.xml", "--markdown=out/gate.md")
    assert found(ran) == (1, "regression", ["knob-gone"])
    assert [report["verdict"] for report in ran.json["files"]] == ["regression", "pass"]
    suite = ElementTree.parse("out/gate.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "knob-gone" in (rig.folder / "out/gate.md").read_text()

    ran = cli("check", "absent.yaml", "gone.yaml", "--json")
    assert found(ran) == (1, "regression", ["cannot-check", "knob-gone"])
    assert "error: Cannot read the route file absent.yaml" in ran.err
    assert found(cli("check", "absent.yaml", route, "--json")) == (2, "error", ["cannot-check"])


def test_a_report_replaces_an_earlier_one_and_never_a_route_file(rig, cli, route):
    rig.script(knobs={"-b": ["off"]})
    shutil.copy(route, "first.yaml")
    assert cli("check", "--junit", "first.yaml", route).code == 2
    assert (rig.folder / "first.yaml").read_bytes() == route.read_bytes()
    assert [cli("check", route, "--junit=results", "--markdown=summary").code for _ in range(2)] == [1, 1]


def test_retuning_starts_from_the_recorded_route_and_only_update_writes(rig, cli, route):
    rig.script(on("-a", time=0.9), on("-b", time=0.5))
    before = route.read_bytes()
    ran = cli("check", route, "--retune", "--maxTrials=2")
    assert (ran.code, route.read_bytes()) == (1, before)
    assert rig.builds[-2:] == ["-a=off -b=off", "-a=on -b=off"]
    assert "--update rewrites it" in ran.out

    ran = cli("check", route, "--retune", "--update", "--json")
    assert (ran.code, ran.json["files"][0]["retune"]["updated"]) == (1, True)
    assert str(read_route(route).route) == "-a=on -b=on"
    assert "model: model.onnx" in route.read_text()
    assert cli("check", route, "--strict").code == 0
    assert not rig.cache.exists()


def test_a_speedup_timed_under_load_never_updates_the_file(rig, cli, route, monkeypatch):
    monkeypatch.setattr("tuner.measure.service.busy_share", lambda spells: 0.5)
    rig.script(on("-b", time=0.5), knobs={"-b": ["off", "on"]})
    before = route.read_bytes()
    ran = cli("check", route, "--retune", "--update")
    assert (ran.code, route.read_bytes()) == (1, before)
    assert "faster: -b=on" in ran.out and "on a quiet one" in ran.out and "took 50% of the CPU" in ran.out


def test_a_fall_from_a_figure_recorded_under_load_says_so(rig, cli, monkeypatch):
    monkeypatch.setattr("tuner.measure.service.busy_share", lambda spells: 0.5)
    rig.script(FAST_A)
    assert cli(*rig.sweep("--tuneBuildRoutes=-a=*", "--saveRoute=route.yaml")).code == 0
    rig.script(on("-a", time=0.8))
    ran = cli("check", "route.yaml", "--json")
    assert found(ran) == (1, "regression", ["speedup-fell"])
    assert "from a busy machine" in ran.json["reasons"][0]["message"]


def test_retuning_leaves_out_the_knobs_that_are_gone(rig, cli, route):
    rig.script(on("-b", time=0.5), knobs={"-b": ["off", "on"]})
    assert found(cli("check", route, "--retune", "--update", "--json")) == (1, "regression", ["knob-gone"])
    recorded = read_route(route)
    assert (str(recorded.route), recorded.settings.tune_build_routes) == ("-b=on", "-b=*")


def test_a_retune_in_which_nothing_passes_leaves_the_file(rig, cli, route):
    rig.script({"build": "refuse"})
    before = route.read_bytes()
    ran = cli("check", route, "--retune", "--update", "--json")
    assert ran.code != 0 and "build-failed" in found(ran)[2]
    assert route.read_bytes() == before


def test_where_the_default_won_only_it_is_built(rig, cli):
    assert cli(*rig.sweep("--tuneBuildRoutes=-a=* -c=on", "--saveRoute=route.yaml")).code == 0
    earlier = len(rig.builds)
    ran = cli("check", "route.yaml", "--strict")
    assert ran.code == 0 and "speed is not checked" in ran.out
    assert rig.builds[earlier:] == ["-c=on"]
    rig.script(on("-c", error=1))
    assert found(cli("check", "route.yaml", "--json")) == (1, "regression", ["inaccurate"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--update"], "Give --retune too"),
        (["--maxTrials=3"], "Give --retune too"),
        (["--retune", "--maxTrials=few"], "--maxTrials"),
        (["--tolerance=100%"], "such as 5%"),
        (["--tolerance=nan"], "such as 5%"),
        (["--tolerance=-1"], "such as 5%"),
        (["--against=best.onnx", "--against=best.onnx"], "once for each route file"),
        (["--against=absent.onnx"], "is not a file"),
        (["--junit=route.yaml"], "is also an input"),
        (["--markdown=model.onnx"], "is also an input"),
        (["--against=best.onnx", "--junit=best.onnx"], "is also an input"),
        (["--markdown=best.onnx"], "is not a report"),
        (["--junit=same", "--markdown=same"], "is also --junit"),
        (["--junit=."], "not a regular file"),
    ],
)
def test_bad_usage_is_refused_before_any_build(rig, cli, route, flags, words):
    ran = cli("check", route, *flags)
    assert (ran.code, rig.builds) == (2, [])
    assert words in ran.err


def test_a_check_delivers_the_engine_that_it_checked_but_only_if_it_passes(rig, cli):
    rig.script(on("-a", time=0.5))
    cli(*rig.sweep("--tuneBuildRoutes=-a=*", "--saveRoute=route.yaml"))
    [checked] = cli("check", "route.yaml", "--saveEngine=out/ship.onnx", "--json").json["files"]
    assert (checked["verdict"], checked["engine"]) == ("pass", "out/ship.onnx")
    shipped = Path("out/ship.onnx").read_text()
    assert '"-a": "on"' in shipped
    rig.script(on("-a", time=0.5, error=1), engine_bytes=999)
    assert (cli("check", "route.yaml", "--saveEngine=out/ship.onnx").code, Path("out/ship.onnx").read_text()) == (
        1,
        shipped,
    )
    assert "is also an input" in cli("check", "route.yaml", "--saveEngine=model.onnx").err
