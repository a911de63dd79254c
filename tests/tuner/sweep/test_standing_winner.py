"""A run that is cut short leaves a confirmed winner in the engine, the route file, the summary and the report."""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

from tests.standins.rig import on
from tuner.backends import BACKENDS
from tuner.core.errors import OutOfTimeError
from tuner.sweep.blocks import Blocks

FIRST = on("-a", time=0.32, error=0.001)
SAVED = ["--saveEngine=best.onnx", "--saveRoute=route.yaml", "--accuracyAlgorithm=lInf", "--accuracyThreshold=0.01"]
MORE = ["run", "--continue", "--maxTrials=4", "--json"]


@pytest.fixture
def engine(rig, cli):
    """The bytes of the winner of a sweep that has yet to try -b and -c."""
    rig.script(FIRST)
    assert cli(*rig.sweep("--tuneBuildRoutes=-c=* -b=* -a=*", "--maxTrials=2", *SAVED, "--json")).json["speedup"] > 3
    return Path("best.onnx").read_bytes()


def saved_route():
    return yaml.safe_load(Path("route.yaml").read_text())["route"]


def assert_stands(rig, cli, engine, *summaries):
    for summary in (*summaries, cli("report", rig.cache, "--json").json):
        assert (summary["verdict"], summary["changes"]) == ("faster", {"-a": "on"})
        assert (summary["speedup"], Path(summary["engine"]).name) == (pytest.approx(3.125), "best.onnx")
        assert "confirmed earlier" in summary["notes"][-1] and summary["confirmed_earlier"] and not summary["complete"]
    assert (Path("best.onnx").read_bytes(), saved_route()) == (engine, "-a=on")


def cut_confirming(patch, error):
    patch.setattr(Blocks, "paired", Mock(side_effect=error))


def test_a_time_limit_leaves_the_winner_until_a_better_one_is_confirmed(rig, cli, engine, monkeypatch):
    rig.script(FIRST, on("-b", time=0.2))
    with monkeypatch.context() as patch:
        cut_confirming(patch, OutOfTimeError("late"))
        summary = cli(*MORE).json
    assert_stands(rig, cli, engine, summary)
    assert "--tuningTimeOut ran out" in summary["notes"][-2]
    summary = cli(*MORE).json
    assert (summary["speedup"], saved_route()) == (pytest.approx(5), "-b=on")
    assert not summary["confirmed_earlier"]
    assert '"-b": "on"' in Path("best.onnx").read_text()


def test_ctrl_c_leaves_the_winner_and_its_engine_where_other_routes_fill_the_shortlist(rig, cli, engine, monkeypatch):
    rig.script(FIRST, on("-b", time=0.2), on("-c", time=0.1))
    monkeypatch.setattr("tuner.sweep.rules.finalists.FINALISTS", 2)
    cut_confirming(monkeypatch, KeyboardInterrupt)
    assert "confirmed earlier stands" in cli(*MORE).err
    assert_stands(rig, cli, engine)
    assert ((rig.engines / "iter1/engine.onnx").read_bytes(), len(rig.builds)) == (engine, 4)


def test_blocks_that_are_killed_leave_the_winner(rig, cli, engine):
    rig.script(FIRST, on("-a", pair="killed"))
    assert_stands(rig, cli, engine, cli(*MORE).json)


def test_timings_too_noisy_to_confirm_leave_the_winner(rig, cli, engine, monkeypatch):
    monkeypatch.setattr(Blocks, "paired", noisy(Blocks.paired))
    summary = cli(*MORE).json
    assert_stands(rig, cli, engine, summary)
    assert "could not be confirmed" in summary["notes"][-2]


def noisy(paired):
    def at_odds(self, entry, number, following):
        return [(default, time * (1, 4)[number % 2]) for default, time in paired(self, entry, number, following)]

    return at_odds


@pytest.mark.parametrize("build_noise", [0, 0.001])
def test_a_lost_engine_and_a_time_limit_leave_the_saved_file(rig, cli, engine, monkeypatch, build_noise):
    shutil.rmtree(rig.engines)
    rig.script(FIRST, build_noise=build_noise)
    cut_confirming(monkeypatch, OutOfTimeError("late"))
    assert_stands(rig, cli, engine, cli(*MORE).json)


def test_with_its_engine_gone_everywhere_no_other_is_saved_in_its_place(rig, cli, engine, monkeypatch):
    shutil.rmtree(rig.engines)
    Path("best.onnx").unlink()
    rig.script(FIRST, build_noise=0.001)
    with monkeypatch.context() as patch:
        cut_confirming(patch, OutOfTimeError("late"))
        ran = cli(*MORE)
    assert (ran.code, "still the winner" in ran.err, Path("best.onnx").exists()) == (2, True, False)
    assert (cli(*MORE).json["changes"], Path("best.onnx").exists()) == ({"-a": "on"}, True)


def test_a_faster_file_whose_route_there_was_no_time_to_credit_does_not_empty_the_route(rig, cli, engine, monkeypatch):
    rig.script(FIRST, on("-b", time=0.2))
    monkeypatch.setitem(BACKENDS, "onnxruntime", replace(BACKENDS["onnxruntime"], builds_vary=True))
    monkeypatch.setattr("tuner.sweep.verdict.is_faster_rebuilt", Mock(side_effect=OutOfTimeError("late")))
    assert_stands(rig, cli, engine, cli(*MORE).json)


def test_a_winner_that_misses_a_new_epsilon_does_not_stand(rig, cli, engine, monkeypatch):
    rig.script(FIRST, on("-b", time=0.8))
    cut_confirming(monkeypatch, OutOfTimeError("late"))
    summary = cli(*MORE, "--accuracyThreshold=0.0001").json
    assert (summary["verdict"], summary["changes"], saved_route()) == ("unconfirmed", {}, "")
    assert Path("best.onnx").read_bytes() != engine
