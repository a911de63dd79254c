"""The tuning commands of trtexec's README, word for word, with `tuner run` in its place."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.standins.trt_setup import plan_header
from tests.tuner.backends.trt import models
from tests.tuner.backends.trt.commands import route_of, trials

ONE = '--onnx=model.onnx --tuneBuildRoutes="-match_ragged_mha=[on|off]"'
TWO = '--onnx=model.onnx --tuneBuildRoutes="-match_ragged_mha=[on|off] -copy_ppg=[on|off]"'
FAST_ORDER = [
    "-match_ragged_mha=off -copy_ppg=on",
    "-match_ragged_mha=off -copy_ppg=off",
    "-match_ragged_mha=on -copy_ppg=on",
]
EFFECTS = {"-copy_ppg=off": {"time": 0.8}, "-match_ragged_mha=on": {"time": 0.9, "error": 0.01}}


@pytest.fixture
def is_simulated(machine, monkeypatch):
    # A slow engine fills the default second of timing in few runs, and simulated blocks need no pause between them.
    if device := machine(gpu_ms=50, effects=EFFECTS):
        monkeypatch.setattr("tuner.measure.service.Measurer.pace", lambda self: None)
    return device is not None


@pytest.fixture
def trtexec(is_simulated, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensor = ("float32", [4, 16])
    models.save(Path("model.onnx"), [models.node("Relu", ["input"], ["output"])], {"input": tensor}, {"output": tensor})
    for seed, (source, *references) in enumerate([("input", "ref_output", "ref"), ("in0", "ref0"), ("in1", "ref1")]):
        x = models.dense_sample(seed=seed)[0]["x"]
        x.tofile(f"{source}.bin")
        for name in references:
            np.maximum(x, 0).tofile(f"{name}.bin")

    def trtexec(line, code=0):
        ran = cli("run", *shlex.split(line))
        assert ran.code == code, ran.err
        return ran

    return trtexec


def routes_in(cache="model.tuning.jsonl"):
    return [row["build_route"] for row in trials(cache)]


def test_help_build_route(trtexec):
    assert len(trtexec("--helpBuildRoute").json["tuner_options"]) > 200
    for name in ("match_ragged_mha", "-match_ragged_mha"):
        listed = trtexec(f"--helpBuildRoute={name}").json
        assert [option["option"] for option in listed["tuner_options"]] == ["-match_ragged_mha"]
    assert "Did you mean -match_ragged_mha" in trtexec("--helpBuildRoute=match_ragged", code=2).err
    assert trtexec("--helpBuildRoute --help").out.startswith("Usage")


def test_set_build_route(trtexec, is_simulated):
    route = "-match_ragged_mha=on -copy_ppg=off"
    trtexec(f'--onnx=model.onnx --setBuildRoute="{route}" --saveEngine=model.plan')
    assert Path("model.plan").stat().st_size
    assert not is_simulated or plan_header(Path("model.plan"))["route"] == route


@pytest.mark.parametrize("source", [TWO, "--onnx=model.onnx --tuneBuildRouteFile=routes.txt"], ids=["flag", "file"])
def test_a_sweep(trtexec, is_simulated, source):
    Path("routes.txt").write_text("-match_ragged_mha=[on|off]\n-copy_ppg=[on|off]\n")
    trtexec(f"{source} --saveEngine=best.plan")
    assert routes_in() == FAST_ORDER
    assert route_of("best.plan") in (FAST_ORDER[1:2] if is_simulated else FAST_ORDER)


def test_a_sweep_with_a_cache_and_its_continuation(trtexec, is_simulated):
    trtexec(f"{TWO} --tuningCacheFile=tune.jsonl --saveEngine=best.plan")
    rows = trials("tune.jsonl")
    # As if it had been killed after its second trial.
    lines = Path("tune.jsonl").read_text().splitlines(keepends=True)
    Path("tune.jsonl").write_text("".join(lines[: list(map(json.loads, lines)).index(rows[2])]))
    Path("best.plan").unlink()
    trtexec("--continue --tuningCacheFile=tune.jsonl")
    assert trials("tune.jsonl")[:2] == rows[:2] and list(dict.fromkeys(routes_in("tune.jsonl"))) == FAST_ORDER
    assert route_of("best.plan", "tune.jsonl") in (FAST_ORDER[1:2] if is_simulated else FAST_ORDER)


def test_a_time_limit_and_every_engine(trtexec):
    trtexec(f"{TWO} --tuningTimeOut=0 --saveAllEngines --saveEngine=best.plan")
    assert sorted(path.name for path in Path().glob("best.plan*")) == ["best.plan", "best.plan.iter0"]
    trtexec("--continue --tuningTimeOut=-1")
    assert [Path(f"best.plan.iter{number}").is_file() for number in range(4)] == [True, True, True, False]


def test_a_dry_run(trtexec):
    assert trtexec(f"{TWO} --tuningSearch=full --dryRun").out.splitlines()[1:] == [
        "[0]:-match_ragged_mha=on -copy_ppg=on",
        "[1]:-match_ragged_mha=on -copy_ppg=off",
        "[2]:-match_ragged_mha=off -copy_ppg=on",
        "[3]:-match_ragged_mha=off -copy_ppg=off",
    ]
    assert "mixed" in trtexec(f"{TWO} --tuningSearch=mixed --dryRun", code=2).err


@pytest.mark.parametrize(
    ("flags", "loss", "winner"),
    [
        ("--loadInputs=input:input.bin --loadRefOutputs=output:ref_output.bin --accuracyThreshold=0.5", 1, "off"),
        (
            "--refPair=0 --loadInputs=input:in0.bin --loadRefOutputs=output:ref0.bin "
            "--refPair=1 --loadInputs=input:in1.bin --loadRefOutputs=output:ref1.bin --accuracyThreshold=0.5",
            1,
            "off",
        ),
        (
            "--loadInputs=input:input.bin --loadRefOutputs=output:ref.bin --accuracyAlgorithm=l2 "
            "--accuracyThreshold=0.01",
            0.01**2,
            "on",
        ),
    ],
    ids=["references", "pairs", "l2"],
)
def test_accuracy_aware_tuning(trtexec, is_simulated, flags, loss, winner):
    trtexec(f"{ONE} {flags} --saveEngine=best.plan")
    losses = [row["accuracy_loss"]["output"] for row in trials()]
    assert losses == [0, pytest.approx(loss if is_simulated else 0, rel=1e-3)]
    assert route_of("best.plan").endswith(winner if is_simulated else ("on", "off"))
