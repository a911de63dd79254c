"""Each objective has its own winner, a size limit rules routes out, and a GPU is also timed under sustained load."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.standins.rig import on
from tuner.backends import BACKENDS

ALL = "--tuneBuildRoutes=-.*=*"
FOUR_KNOBS = {f"-{name}": ["off", "on"] for name in "abcd"}


@pytest.fixture
def gpu(rig, monkeypatch):
    monkeypatch.setitem(BACKENDS, "onnxruntime", replace(BACKENDS["onnxruntime"], on_cpu=False))
    monkeypatch.setattr("tuner.measure.service.Measurer.pace", lambda self: None)


@pytest.mark.parametrize(
    ("flag", "objective", "winner", "verdict", "gain"),
    [
        ("--seed=0", "latency", "-a", "faster", 2),
        ("--objective=p99", "p99", "-b", "faster", 1.25),
        ("--objective=throughput", "throughput", "-c", "faster", 2.5),
        ("--infStreams=2", "throughput", "-c", "faster", 2.5),
        ("--objective=size", "size", "-d", "smaller", 4),
    ],
)
def test_each_objective_has_its_own_winner(rig, cli, flag, objective, winner, verdict, gain):
    stall = {"stall": 10} if objective == "p99" else {}
    rules = on("-a", time=0.5, **stall), on("-b", time=0.8), on("-c", time_in_streams=0.4), on("-d", time=2, size=0.25)
    rig.script(*rules, knobs=FOUR_KNOBS, engine_bytes=4000)
    summary = cli(*rig.sweep(ALL, flag, "--iterations=20", "--saveEngine=best.onnx", "--json")).json
    assert (summary["objective"], summary["changes"], summary["verdict"]) == (objective, {winner: "on"}, verdict)
    assert summary["gain_interval"] == pytest.approx([gain, gain]) and summary["gain"] == pytest.approx(gain)
    assert summary["engine_bytes"] == Path("best.onnx").stat().st_size
    assert {row["engine_bytes"] for row in rig.rows("trial")} == {1000, 4000}


def test_the_smallest_engine_comes_with_its_true_speed_and_a_check_holds_its_size(rig, cli):
    rig.script(on("-a", time=2, size=0.25), engine_bytes=4000)
    said = cli(*rig.sweep(ALL, "--objective=size", "--saveRoute=route.yaml")).out
    assert said.startswith("Smaller: 25.0% of the default's size, at 0.500× the default's speed")
    assert cli("check", "route.yaml", "--json").json["verdict"] == "pass"
    rig.script(on("-a", time=2, size=0.5), engine_bytes=4000)
    assert [reason["code"] for reason in cli("check", "route.yaml", "--json").json["reasons"]] == ["too-large"]


def test_a_size_limit_rules_out_a_faster_route_until_it_is_lifted(rig, cli):
    rig.script(on("-a", time=0.5, size=3), on("-b", time=0.8), engine_bytes=4096)
    summary = cli(*rig.sweep(ALL, "--maxEngineSize=8K", "--json")).json
    assert (summary["changes"], summary["trials"]["too-large"], summary["alternatives"]) == ({"-b": "on"}, 1, [])
    assert summary["reasons"] == {"its engine takes 12 KiB, above --maxEngineSize = 8 KiB": 1}
    assert cli("run", "--continue", "--maxEngineSize=-1", "--json").json["changes"] == {"-a": "on"}
    assert cli("run", "--continue", "--maxEngineSize=1kB", "--json").json["verdict"] == "failed"


def test_streams_go_with_throughput_alone(rig, cli):
    ran = cli(*rig.sweep("--infStreams=2", "--objective=p99"))
    assert (ran.code, "--infStreams is for --objective throughput" in ran.err) == (2, True)


def test_the_summary_shows_what_a_tighter_and_a_looser_epsilon_would_give(rig, cli):
    rig.script(on("-a", time=0.8, error=0.001), on("-b", time=0.5, error=0.01), on("-c", time=0.25, error=0.5))
    summary = cli(*rig.sweep(ALL, "--accuracyAlgorithm=lInf", "--accuracyThreshold=0.02", "--json")).json
    assert summary["changes"] == {"-b": "on"}
    assert [(each["changes"], each["estimate"]) for each in summary["alternatives"]] == [("-a=on", 1.25), ("-c=on", 4)]
    for each in summary["alternatives"]:
        again = cli("report", rig.cache, f"--accuracyThreshold={each['epsilon']}", "--json").json
        assert again["changes"] == dict([each["changes"].split("=")])


def test_a_winner_that_loses_once_the_gpu_is_hot_gives_way(rig, cli, gpu):
    rig.script(on("-a", time=0.5, time_when_hot=2.4), on("-b", time=0.8), device_state=[1200, ["power cap"], 1])
    summary = cli(*rig.sweep(ALL, "--duration=0.5", "--json")).json
    assert (summary["changes"], summary["sustained_speedup"]) == ({"-b": "on"}, pytest.approx(1.25))
    assert any("0.83× under sustained load, against 2.00×" in note for note in summary["notes"])
    assert any("Another process was using the GPU" in note for note in summary["notes"])
    assert summary["conditions"]["throttled_by"] == rig.rows("trial")[1]["conditions"]["throttled_by"] == ["power cap"]
    assert "timed afresh it gave 2.000×" in cli("report", rig.cache).out


def test_the_summary_says_which_layers_the_winner_changed(rig, cli):
    rig.script(on("-a", time=0.5, tactic="tiled"))
    assert "2 → 1 ms: Add → Add (tiled), at double" in cli(*rig.sweep(ALL)).out
    assert cli("report", rig.cache, "--html=page.html").code == 0
    assert "Add (tiled)" in Path("page.html").read_text()
