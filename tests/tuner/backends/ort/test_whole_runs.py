"""`tuner run` with nothing but a model."""

from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import tuner
from tests.tuner.backends.ort import models

QUICK = ["--backend=onnxruntime", "--iterations=1", "--duration=0", "--warmUp=0"]


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet"])
def test_a_light_cnn_needs_no_tuning_flag(name, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran = cli(
        "run", f"--model={models.LIGHT}/light_{name}.onnx", "--saveEngine=e.onnx", "--json", "--maxTrials=3", *QUICK
    )
    assert ran.code == 0
    assert ran.json["trials"]["ok"] + ran.json["trials"]["duplicate"] == 3
    assert "-precision:" not in ran.json["route"]
    assert Path(f"light_{name}.tuning.jsonl").exists()
    (given,) = ort.InferenceSession("e.onnx").get_inputs()
    (output,) = tuner.load_engine("e.onnx")({given.name: np.ones(given.shape, np.float32)}).values()
    assert output.sum() == pytest.approx(1, abs=1e-3)


def test_knobs_that_leave_the_engine_as_it_is_keep_the_default(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = models.chain(tmp_path / "m.onnx", widths=(8, 8))
    ran = cli("run", f"--model={model}", "--tuneBuildRoutes=-ort:level=[all|extended|basic]", *QUICK)
    assert (ran.code, ran.out.splitlines()[0]) == (0, "Keep the default: no route is confirmed faster.")
    assert "1 ok, 2 duplicate" in ran.out
