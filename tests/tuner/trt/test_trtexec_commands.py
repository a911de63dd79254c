"""The tuning commands of trtexec's README, with `tuner run` in its place, and the commands that must be refused."""

import json
import os
import shlex

import pytest

from tests.standins.trt_setup import environment, plan_header, run_tuner
from tests.tuner.trt import models
from tests.tuner.trt.commands import trials
from tuner.backends.choice import is_tensorrt_installed
from tuner.cli.main import execute

# A slow simulated engine fills the default second of timing in few runs.
ENV = environment(
    gpu_ms=50, effects={"-copy_ppg=off": {"time": 0.8}, "-match_ragged_mha=on": {"time": 0.9, "error": 0.05}}
)
ONE = '--onnx=model.onnx --tuneBuildRoutes="-match_ragged_mha=[on|off]"'
TWO = '--onnx=model.onnx --tuneBuildRoutes="-match_ragged_mha=[on|off] -copy_ppg=[on|off]"'
FAST_ORDER = [
    "-match_ragged_mha=off -copy_ppg=on",
    "-match_ragged_mha=off -copy_ppg=off",
    "-match_ragged_mha=on -copy_ppg=on",
]


@pytest.fixture
def trtexec(tmp_path):
    models.dense(tmp_path / "model.onnx", names=("input", "output"))
    for seed, names in enumerate([("input", "ref_output", "ref"), ("in0", "ref0"), ("in1", "ref1")]):
        inputs, outputs = models.dense_sample(seed=seed)
        for name in names:
            (inputs["x"] if name.startswith("in") else outputs["y"]).tofile(tmp_path / f"{name}.bin")

    def trtexec(line, code=0, env=ENV):
        done = run_tuner(["run", *shlex.split(line)], tmp_path, env)
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
        return done

    return trtexec


def test_help_build_route(trtexec):
    assert len(json.loads(trtexec("--helpBuildRoute").stdout)["tuner_options"]) > 215
    for name in ("match_ragged_mha", "-match_ragged_mha"):
        listed = json.loads(trtexec(f"--helpBuildRoute={name}").stdout)
        assert [option["option"] for option in listed["tuner_options"]] == ["-match_ragged_mha"]


def test_set_build_route(trtexec, tmp_path):
    trtexec(
        '--onnx=model.onnx --setBuildRoute="-match_ragged_mha=on -copy_ppg=off" --saveEngine=model.plan',
        env=environment(gpu_ms=50),
    )
    assert plan_header(tmp_path / "model.plan")["route"] == "-match_ragged_mha=on -copy_ppg=off"


def test_a_sweep_from_a_route_file(trtexec, tmp_path):
    (tmp_path / "routes.txt").write_text("-match_ragged_mha=[on|off]\n-copy_ppg=[on|off]\n")
    trtexec("--onnx=model.onnx --tuneBuildRouteFile=routes.txt --saveEngine=best.plan")
    assert [row["build_route"] for row in trials(tmp_path / "model.tuning.jsonl")] == FAST_ORDER
    assert plan_header(tmp_path / "best.plan")["route"] == FAST_ORDER[1]


def test_a_sweep_with_a_cache_and_its_continuation(trtexec, tmp_path):
    trtexec(f"{TWO} --tuningCacheFile=tune.jsonl --saveEngine=best.plan")
    rows, engine = trials(tmp_path / "tune.jsonl"), (tmp_path / "best.plan").read_bytes()
    assert [row["build_route"] for row in rows] == FAST_ORDER
    # As if it had been killed after its second trial.
    lines = (tmp_path / "tune.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "tune.jsonl").write_text("".join(lines[: list(map(json.loads, lines)).index(rows[2])]))
    (tmp_path / "best.plan").unlink()
    trtexec("--continue --tuningCacheFile=tune.jsonl")
    resumed = trials(tmp_path / "tune.jsonl")
    assert resumed[:2] == rows[:2] and [row["build_route"] for row in resumed] == FAST_ORDER
    assert (tmp_path / "best.plan").read_bytes() == engine


def test_a_dry_run(trtexec):
    assert trtexec(f"{TWO} --tuningSearch=full --dryRun").stdout.splitlines()[1:] == [
        "[0]:-match_ragged_mha=on -copy_ppg=on",
        "[1]:-match_ragged_mha=on -copy_ppg=off",
        "[2]:-match_ragged_mha=off -copy_ppg=on",
        "[3]:-match_ragged_mha=off -copy_ppg=off",
    ]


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
            0.05**2,
            "on",
        ),
    ],
    ids=["references", "pairs", "l2"],
)
def test_accuracy_aware_tuning(trtexec, flags, loss, winner, tmp_path):
    trtexec(f"{ONE} {flags} --saveEngine=best.plan")
    assert trials(tmp_path / "model.tuning.jsonl")[1]["accuracy_loss"] == {"output": pytest.approx(loss, rel=1e-3)}
    assert plan_header(tmp_path / "best.plan")["route"] == f"-match_ragged_mha={winner}"


@pytest.mark.parametrize("flag", ["--fp16", "--int8", "--best"])
def test_report_11_precision_flags_are_refused_with_what_to_do(flag, capsys):
    assert execute(["run", "--onnx=model.onnx", flag]) == 2
    error = capsys.readouterr().err
    assert f"{flag} was removed" in error and "ONNX file" in error and "-precision:" in error


def bindings_alone(folder):
    (folder / "broken" / "tensorrt").mkdir(parents=True)
    failure = "raise ImportError('libnvonnxparser.so.11: cannot open shared object file')"
    (folder / "broken" / "tensorrt" / "__init__.py").write_text(failure)
    return os.environ | {"PYTHONPATH": str(folder / "broken")}


@pytest.mark.parametrize(
    ("machine", "backend", "message"),
    [
        (lambda _: environment(driver=0), "auto", "No NVIDIA driver was found"),
        (lambda _: environment(routes="missing"), "auto", "has no build routes"),
        (lambda _: environment(routes="empty"), "auto", "lists no knobs"),
        (bindings_alone, "auto", "installed but does not load: libnvonnxparser.so.11"),
        (lambda _: environment(), "tensorrt-rtx", "drops build routes silently"),
        pytest.param(
            lambda _: None,
            "tensorrt",
            "TensorRT is not installed",
            marks=pytest.mark.skipif(is_tensorrt_installed(), reason="needs a machine without TensorRT"),
        ),
    ],
    ids=["no-driver", "no-routes", "no-knobs", "bindings-alone", "rtx", "no-tensorrt"],
)
def test_report_12_an_unusable_machine_is_diagnosed_once(trtexec, machine, backend, message, tmp_path):
    done = trtexec(f"{TWO} --backend={backend} --saveEngine=best.plan", code=2, env=machine(tmp_path))
    _announcement, error = done.stderr.splitlines()
    assert message in error and not done.stdout
    assert not list(tmp_path.glob("*.jsonl")) and not list(tmp_path.glob("*.plan"))
