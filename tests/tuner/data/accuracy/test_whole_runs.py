"""Samples and accuracy settings, from the command line to the verdict."""

import json

import numpy as np
import pytest

from tests.tuner.data.samples.cases import node, ramp, save_model, save_samples, unary
from tuner.cli.main import execute

QUICK = [
    "--backend=onnxruntime",
    "--tuneBuildRoutes=-ort:level=[all|none]",
    "--iterations=2",
    "--duration=0",
    "--warmUp=0",
]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        code = execute(["run", "--model=model.onnx", "--saveEngine=best.onnx", "--json", *QUICK, *flags])
        out, err = capsys.readouterr()
        return code, json.loads(out) if out else None, err

    return run


def test_names_with_colons_survive_the_cache(tmp_path, run, monkeypatch):
    unary(tmp_path, name="onnx::Conv_1")
    ramp(2, 4).tofile("x.bin")
    code, summary, _ = run("--shapes=onnx::Conv_1:2x4", "--loadInputs='onnx::Conv_1':x.bin", "--maxTrials=1")
    assert (code, summary["loss"], summary["reference"]) == (0, {"y": 0}, "onnxruntime")
    monkeypatch.chdir(tmp_path.parent)
    assert execute(["run", "--continue", f"--tuningCacheFile={summary['cache']}", "--maxTrials=2"]) == 0


def test_one_wrong_int64_in_the_first_pair_fails_every_route(tmp_path, run):
    unary(tmp_path, [2], dtype="int64")
    values = np.array([2**62, 5])
    save_samples(tmp_path / "in", [values, values])
    save_samples(tmp_path / "out", [-values + [1, 0], -values], "y")
    code, summary, _ = run(
        "--loadInputs=in", "--loadRefOutputs=out", "--accuracyAlgorithm=lInf", "--accuracyThreshold=0"
    )
    assert (code, summary["verdict"]) == (1, "failed")
    assert not (tmp_path / "best.onnx").exists()


def test_a_file_of_the_wrong_size_stops_the_run(tmp_path, run):
    unary(tmp_path, [1, 4])
    np.ones(4).tofile("x.bin")
    code, _, err = run("--loadInputs=x:x.bin")
    assert (code, "float64" in err) == (2, True)
    assert not (tmp_path / "model.tuning.jsonl").exists()


def test_a_function_judges_an_output_whose_shape_depends_on_the_data(tmp_path, run):
    save_model(tmp_path, [node("NonZero", ["x"], ["y"])], {"x": [4]}, {"y": ("int64", [1, None])})
    save_samples(tmp_path / "in", [ramp(4)])
    np.arange(5).tofile("y.bin")
    (tmp_path / "mine.py").write_text(
        "def lost(outputs, references):\n    return 1 - outputs['y'].size / references['y'].size\n"
    )
    code, summary, _ = run(
        "--loadInputs=in", "--loadRefOutputs=y:y.bin", "--accuracyFunction=mine:lost", "--accuracyThreshold=0.25"
    )
    assert (code, summary["loss"]) == (0, {"(accuracyFunction)": pytest.approx(0.2)})
