"""Whole sweeps through the command line: on the stand-in and, marked `gpu`, on real hardware."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.standins.trt_setup import environment, plan_header
from tests.tuner.trt import models
from tests.tuner.trt.commands import QUICK, trials, tune
from tests.tuner.trt.hardware import require_gpu
from tuner.files import sha256

PROFILES = [
    *("--profile=0", "--minShapes=x:1x16", "--optShapes=x:2x16", "--maxShapes=x:4x16"),
    *("--profile=1", "--minShapes=x:8x16", "--optShapes=x:16x16", "--maxShapes=x:32x16"),
    "--useProfile=1",
]
EFFECTS = {
    "-copy_ppg=off": {"time": 0.8},
    "-builder:optimization_level=5": {"time": 0.9},
    "-slice_fusion=off": {"time": 0.1, "nan": True},
    "-conv_lowering=off": {"fail": "Could not find any implementation for node dense"},
    "-reshape_ppg=off": {"crash": "Assertion tiles > 0 failed"},
    "-transpose_ppg=off": {"time": 0.1, "fault": True},
    "-kgen:topk_algo=7": {"ignored": 1},
}


def run_saved(folder, env, x, **options):
    """The output of best.plan through the public API, in a process of its own."""
    script = """
import json, sys, numpy, tuner
x, options = json.loads(sys.argv[1])
print(json.dumps(tuner.load_engine("best.plan", **options)({"x": numpy.float32(x)})["y"].tolist()))
"""
    command = [sys.executable, "-c", script, json.dumps([x.tolist(), options])]
    return np.array(json.loads(subprocess.check_output(command, cwd=folder, env=env)))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A mixed search in which two knobs help, and the others fail in every way that TensorRT can."""
    folder = tmp_path_factory.mktemp("sweep")
    models.dense(folder / "model.onnx", "batch")
    expression = "-copy_ppg=* -slice_fusion=* -conv_lowering=* -reshape_ppg=* -transpose_ppg=* -kgen:topk_algo=[0|7]"
    summary = tune(
        folder,
        environment(effects=EFFECTS, gpu_ms=2),
        *("--onnx=model.onnx", "--saveEngine=best.plan", "--tuningSearch=mixed", *PROFILES, *QUICK),
        f"--tuneBuildRoutes={expression} -builder:optimization_level=[3|5]",
    )
    return folder, summary, trials(folder / "model.tuning.jsonl")


def row_with(rows, token):
    (row,) = (row for row in rows if token in row["build_route"].split())
    return row


def test_the_winner_combines_both_families_and_is_the_file_that_was_timed(sweep):
    folder, summary, rows = sweep
    assert (summary["verdict"], summary["backend"]) == ("faster", "tensorrt")
    assert summary["speedup"] == pytest.approx(1 / (0.8 * 0.9), rel=0.01)
    header = plan_header(folder / "best.plan")
    assert header["route"] == summary["native_route"] and "-copy_ppg=off" in header["route"]
    assert header["settings"]["builder_optimization_level"] == "5" and len(header["profiles"]) == 2
    (winner,) = (row for row in rows if row["build_route"] == summary["route"])
    assert winner["engine_hash"] == sha256(folder / "best.plan")


def test_defect_16_a_failed_build_records_tensorrts_own_first_error(sweep):
    row = row_with(sweep[2], "-conv_lowering=off")
    assert (row["status"], row["crash"]) == ("build-failed", True)
    assert row["error_message"] == "TensorRT built no engine: Could not find any implementation for node dense."


@pytest.mark.parametrize(
    ("token", "status", "reason"),
    [
        ("-reshape_ppg=off", "crashed", "Assertion tiles > 0 failed"),
        ("-transpose_ppg=off", "crashed", "illegal memory access"),
        ("-kgen:topk_algo=7", "build-failed", "invalid compilation option, ignored"),
        ("-slice_fusion=off", "inaccurate", "NaN"),
    ],
)
def test_other_failures_are_recorded_with_their_reasons(sweep, token, status, reason):
    row = row_with(sweep[2], token)
    assert row["status"] == status and reason in row["error_message"]


def test_load_engine_runs_the_saved_plan_outside_the_timed_profile(sweep):
    inputs, expected = models.dense_sample(3)
    np.testing.assert_allclose(run_saved(sweep[0], environment(), inputs["x"]), expected["y"], atol=1e-5)


def test_report_06_a_sweep_of_nonzero_on_a_device_with_room_for_one_engine(tmp_path):
    case = models.CASES["data-dependent"](tmp_path / "model.onnx")
    (tmp_path / "samples").mkdir()
    for index, (inputs, _) in enumerate(case.samples):
        np.savez(tmp_path / "samples" / f"{index}.npz", **inputs)
    env = environment(effects={"-copy_ppg=off": {"time": 0.5}}, gpu_ms=2, memory=3 << 19)
    summary = tune(tmp_path, env, "--onnx=model.onnx", "--loadInputs=samples", "--tuneBuildRoutes=-copy_ppg=*", *QUICK)
    assert (summary["verdict"], summary["loss"]) == ("faster", {"y": 0})
    method = trials(tmp_path / "model.tuning.jsonl")[1]["method"]
    assert "plain enqueues (the engine cannot be captured" in method and "timed in turn" in method


def test_a_model_that_needs_a_plugin_is_tuned_against_its_default_route(tmp_path):
    library, case = models.plugin(tmp_path, "Twice")
    env = environment(effects={"-copy_ppg=off": {"time": 0.5, "error": 1}}, gpu_ms=2)
    flags = [f"--onnx={case.model}", f"--staticPlugins={library}", "--saveEngine=best.plan", *QUICK]
    summary = tune(tmp_path, env, *flags, "--tuneBuildRoutes=-copy_ppg=*")
    assert (summary["verdict"], summary["reference"]) == ("keep-default", "default-route")
    assert summary["trials"]["inaccurate"] == 1
    assert run_saved(tmp_path, env, np.arange(4), static_plugins=[str(library)]).tolist() == [0, 2, 4, 6]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "knobs"), [("tensorrt", "-copy_ppg=* -kgen:tiling=[0|2]"), ("tensorrt-rtx", "-builder:tf32=*")]
)
def test_a_sweep_on_real_hardware(backend, knobs, tmp_path):
    require_gpu(backend)
    models.dense(tmp_path / "model.onnx", "batch")
    flags = [f"--backend={backend}", "--onnx=model.onnx", "--saveEngine=best.plan", *PROFILES]
    summary = tune(tmp_path, None, *flags, f"--tuneBuildRoutes={knobs}")
    assert summary["verdict"] in ("faster", "keep-default", "unconfirmed")
    for row in trials(tmp_path / "model.tuning.jsonl"):
        assert row["status"] in ("ok", "duplicate") and not row["notes"]
    inputs, expected = models.dense_sample(3)
    np.testing.assert_allclose(run_saved(tmp_path, None, inputs["x"], backend=backend), expected["y"], atol=0.05)
