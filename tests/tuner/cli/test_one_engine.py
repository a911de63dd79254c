"""--loadEngine and trtexec's reporting flags, on ONNX Runtime itself."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.standins.rig import QUICK, on
from tests.test_manual import furnish


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert cli("run", "--model=model.onnx", "--setBuildRoute=", "--saveEngine=best.onnx", *QUICK).code == 0
    return lambda *flags: cli("run", "--loadEngine=best.onnx", *QUICK, *flags)


def test_an_existing_engine_is_checked_against_its_model_and_fails_against_another(run):
    rule = (
        "--model=model.onnx",
        "--loadInputs=samples",
        "--accuracyAlgorithm=cos",
        "--accuracyThreshold=1e-6",
        "--json",
    )
    summary = run(*rule).json
    assert (summary["verdict"], summary["reference"], len(summary["engine_run"]["times_ms"])) == (
        "loaded",
        "onnxruntime",
        5,
    )
    model = onnx.load("model.onnx")
    model.graph.node[1].input[1] = "wx"
    onnx.save(model, "model.onnx")
    assert run(*rule).code == 1
    assert not list(Path().glob("*.jsonl*"))


def test_with_no_reference_it_is_only_timed_and_says_so(run):
    summary = run("--json").json
    assert (summary["verdict"], summary["loss"], summary["reference"]) == ("loaded", None, None)
    assert "accuracy is not checked" in summary["notes"][0]
    refused = run("--accuracyThreshold=0.1")
    assert (refused.code, "cannot be held to an ε" in refused.err) == (2, True)


def test_each_reporting_flag_shows_or_writes_the_engines_own_figures(run):
    exports = [f"--export{kind}={kind}.json" for kind in ("Times", "Profile", "LayerInfo", "Output")]
    dumps = [f"--dump{kind}" for kind in ("Profile", "LayerInfo", "Output", "OptimizationProfile", "RawBindingsToFile")]
    said = run("--model=model.onnx", "--percentile=50,99.9", "--avgRuns=2", "--timeDeserialize", *exports, *dumps).out
    times, profile, layers, [output] = (json.loads(Path(flag.partition("=")[2]).read_text()) for flag in exports)
    assert f"p50 {np.median([each['computeMs'] for each in times]):.4g} ms" in said
    assert all(text in said for text in ("p99.9", "each 2 runs", "It loaded in", "MatMul: fc_a", "y: 1x64 float32 ["))
    assert (
        [each["name"] for each in profile] == [each["Name"] for each in layers["Layers"]] == [f"fc_{n}" for n in "abcy"]
    )
    assert sum(each["percentage"] for each in profile) == pytest.approx(100)
    x = np.fromfile("x.input.1x64.float32.raw", np.float32)
    for weight in onnx.load("model.onnx").graph.initializer:
        x = x @ onnx.numpy_helper.to_array(weight)
    assert output["values"] == pytest.approx(x, abs=1e-5)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--exportTimes=best.onnx", "also an input"), ("--continue", "as it is"), ("--percentile=101", "from 0 to 100")],
)
def test_what_cannot_go_with_it_is_refused(run, flag, cause):
    ran = run(flag)
    assert (ran.code, cause in ran.err) == (2, True)


def test_a_sweep_reports_on_the_engine_that_it_delivers(rig, cli):
    rig.script(on("-a", time=0.5))
    assert "median 1 ms" in cli(*rig.sweep("--tuneBuildRoutes=-a=*", "--percentile=99")).out
