import shlex

import pytest

from tests.standins.rig import on
from tests.tuner.reports.caches import timed, write_cache


@pytest.mark.parametrize(
    ("flags", "changes", "algorithm"),
    [
        (["--accuracyThreshold=0.031"], {"-b": "on"}, "lInf"),
        (["--accuracyThreshold=0.0309"], {"-a": "on"}, "lInf"),
        (["--accuracyThreshold=0"], {}, "lInf"),
        (["--accuracyThreshold=inf"], {"-a": "on", "-b": "on"}, "lInf"),
        (["--accuracyAlgorithm=relL2"], {"-b": "on"}, "relL2"),
        (["--accuracyAlgorithm=cos", "--accuracyThreshold=0.003"], {"-a": "on", "-b": "on"}, "cos"),
    ],
)
def test_a_new_pick_is_unconfirmed_and_never_holds_nan(cli, finished, flags, changes, algorithm):
    report = cli("report", finished, "--json", *flags).json
    assert (report["verdict"], report["changes"], report["algorithm"]) == ("unconfirmed", changes, algorithm)
    assert report["speedup"] is report["interval"] is report["engine"] is None
    assert report["next_command"].endswith("--maxTrials 8")


def test_the_sweeps_own_rule_keeps_its_verdict(cli, finished):
    assert cli("report", finished, "--json", "--accuracyThreshold=1e-2").json == cli("report", finished, "--json").json


def test_an_epsilon_that_nothing_meets_fails(cli, tmp_path):
    ran = cli("report", write_cache(tmp_path / "c", [timed("", 1, 0.001)]), "--json", "--accuracyThreshold=1e-4")
    assert (ran.code, ran.json["verdict"], ran.json["next_command"]) == (1, "failed", None)


def test_epsilon_alone_keeps_the_algorithm_of_a_sweep_that_named_none(cli, tmp_path):
    cache = write_cache(tmp_path / "c", [timed("", 1), timed("-a=on", 0.5, 0.5)], settings={})
    report = cli("report", cache, "--json", "--accuracyThreshold=0.06").json
    assert report["changes"] == {"-a": "on"}
    assert "--accuracyAlgorithm relL2 --accuracyThreshold 0.06" in report["next_command"]
    assert "Add --accuracyThreshold" in cli("report", cache, "--accuracyAlgorithm=cos").err


def test_an_outputs_own_rule_stays(cli, tmp_path):
    settings = {"accuracyAlgorithm": "lInf", "accuracyThreshold": 0.01, "outputs": {"z": {"accuracyThreshold": 0.02}}}
    trials = [
        timed("", 1, {"y": 0, "z": 0}),
        timed("-a=on", 0.8, {"y": 0.5, "z": 0.01}),
        timed("-b=on", 0.5, {"y": 0, "z": 0.03}),
    ]
    cache = write_cache(tmp_path / "c", trials, settings=settings)
    assert cli("report", cache, "--json", "--accuracyThreshold=1").json["changes"] == {"-a": "on"}
    assert "Loss/ε" in cli("report", cache).out


def test_a_sweep_with_no_losses_cannot_be_picked_again(cli, tmp_path):
    ran = cli("report", write_cache(tmp_path / "c", [("", {"status": "ok"})]), "--accuracyThreshold=1")
    assert ran.code == 2 and "holds no losses" in ran.err


def test_the_printed_command_builds_and_confirms_the_pick_alone(cli, rig, tmp_path, monkeypatch):
    rig.script(on("-c", time=0.8), on("-b", time=0.5, error=0.05))
    rig.cache = rig.folder / "it's a $(sweep) & more.jsonl"
    flags = ("--tuneBuildRoutes=-.*=*", "--tuningSearch=full", "--maxTrials=3", "--saveEngine=best.onnx", "--json")
    first = cli(*rig.sweep(*flags, "--accuracyThreshold=0.01", "--atol=1e-4")).json
    assert first["changes"] == {"-c": "on"}
    reported = cli("report", rig.cache, "--json").json
    assert {key: reported[key] for key in first} == first

    builds = len(rig.builds)
    command = cli("report", rig.cache, "--accuracyAlgorithm=lInf", "--accuracyThreshold=0.1").out.splitlines()[-1]
    assert len(rig.builds) == builds
    monkeypatch.chdir(tmp_path)
    program, *words = shlex.split(command)
    confirmed = cli(*words, "--json").json
    assert (program, confirmed["verdict"], confirmed["changes"]) == ("tuner", "faster", {"-b": "on"})
    assert confirmed["speedup"] == pytest.approx(2)
    assert rig.builds[builds:] == ["-a=off -b=on -c=off"]
    assert '"-b": "on"' in (rig.folder / "best.onnx").read_text()
    assert cli("report", rig.cache, "--json").json["verdict"] == "faster"
