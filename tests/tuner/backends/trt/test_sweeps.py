"""Whole sweeps through the command line, on a stand-in whose routes are faster, wrong or fatal as the test says."""

import json
import re

import numpy as np
import pytest

import tuner
from tests.standins.trt_setup import environment, plan_header, run_tuner
from tests.tuner.backends.trt import models
from tests.tuner.backends.trt.commands import QUICK, route_of, trials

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


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A mixed search in which two knobs help, and the others fail in every way that TensorRT can."""
    folder = tmp_path_factory.mktemp("sweep")
    models.dense(folder / "model.onnx", "batch")
    expression = "-copy_ppg=* -slice_fusion=* -conv_lowering=* -reshape_ppg=* -transpose_ppg=* -kgen:topk_algo=[0|7]"
    flags = ["--onnx=model.onnx", "--saveEngine=best.plan", "--tuningSearch=mixed", "--json", *PROFILES, *QUICK]
    flags.append(f"--tuneBuildRoutes={expression} -builder:optimization_level=[3|5]")
    done = run_tuner(["run", *flags], folder, environment(effects=EFFECTS, gpu_ms=2))
    assert done.returncode == 0, done.stderr
    return folder, json.loads(done.stdout), trials(folder / "model.tuning.jsonl")


def row_with(rows, token):
    (row,) = (row for row in rows if token in row["build_route"].split())
    return row


def test_the_winner_combines_both_families_and_is_the_file_that_was_timed(sweep):
    folder, summary, _ = sweep
    assert (summary["verdict"], summary["backend"]) == ("faster", "tensorrt")
    assert summary["speedup"] == pytest.approx(1 / (0.8 * 0.9), rel=0.01)
    header = plan_header(folder / "best.plan")
    assert header["route"] == summary["native_route"] and "-copy_ppg=off" in header["route"]
    assert header["settings"]["builder_optimization_level"] == "5" and len(header["profiles"]) == 2
    assert route_of(folder / "best.plan", summary["cache"]) == summary["route"]


def test_a_failed_build_records_tensorrts_own_first_error(sweep):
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


def test_load_engine_runs_the_saved_plan_outside_the_timed_profile(sweep, device):
    inputs, expected = models.dense_sample(3)
    np.testing.assert_allclose(tuner.load_engine(sweep[0] / "best.plan")(inputs)["y"], expected["y"], atol=1e-5)


def test_one_wrong_bit_of_a_bool_int64_or_bfloat16_output_costs_a_route_the_win(simulate, tune, tmp_path):
    wrong = {"-copy_ppg=off": "negated", "-reshape_ppg=off": "doubled", "-slice_fusion=off": "brains"}
    simulate(gpu_ms=2, effects={token: {"time": 0.5, "flip": output} for token, output in wrong.items()})
    models.every_trait(tmp_path / "model.onnx")
    flags = ["--tuneBuildRoutes=-copy_ppg=* -reshape_ppg=* -slice_fusion=*", "--accuracyThreshold=0"]
    assert tune("--onnx=model.onnx", *models.PROFILES_OF_EVERY_TRAIT, *flags)["verdict"] == "keep-default"
    for token, output in wrong.items():
        row = row_with(trials(), token)
        assert (row["status"], [name for name, loss in row["accuracy_loss"].items() if loss]) == (
            "inaccurate",
            [output],
        )


def test_engines_that_look_alike_are_duplicates_only_if_their_outputs_agree(simulate, tune, tmp_path):
    simulate(gpu_ms=2, effects={"-mha_fusion:v2:bmm2_acc=1": {"unlisted": True, "error": 0.5, "time": 0.5}})
    models.dense(tmp_path / "model.onnx")
    tune("--onnx=model.onnx", "--tuneBuildRoutes=-mha_fusion:v2:bmm2_acc=[0|1|2]")
    hidden, idle = (row_with(trials(), f"-mha_fusion:v2:bmm2_acc={value}") for value in (1, 2))
    assert (hidden["status"], idle["status"]) == ("inaccurate", "duplicate")


def test_two_engines_either_side_of_a_tick_of_the_event_clock_are_equally_fast(simulate, tune, tmp_path):
    simulate(tick_ms=0.002048, gpu_ms=0.0298, effects={"-copy_ppg=off": {"time": 0.993}})
    models.dense(tmp_path / "model.onnx")
    assert tune("--onnx=model.onnx", "--tuneBuildRoutes=-copy_ppg=*")["verdict"] == "keep-default"


def test_layers_that_name_no_nodes_are_not_said_to_have_changed(simulate, tune, tmp_path):
    simulate(gpu_ms=2, effects={"-copy_ppg=off": {"time": 0.5}})
    models.dense(tmp_path / "model.onnx")
    summary = tune("--onnx=model.onnx", "--tuneBuildRoutes=-copy_ppg=*", "--profilingVerbosity=layer_names_only")
    assert (summary["verdict"], summary["layers"]) == ("faster", [])


def test_a_sweep_of_nonzero_on_a_device_with_room_for_one_engine(simulate, tune, tmp_path):
    simulate(effects={"-copy_ppg=off": {"time": 0.5}}, gpu_ms=2, memory=3 << 19, no_room="an assertion failed")
    case = models.CASES["data-dependent"](tmp_path / "model.onnx")
    (tmp_path / "samples").mkdir()
    for index, (inputs, _) in enumerate(case.samples):
        np.savez(tmp_path / "samples" / f"{index}.npz", **inputs)
    summary = tune("--onnx=model.onnx", "--loadInputs=samples", "--tuneBuildRoutes=-copy_ppg=*")
    assert (summary["verdict"], summary["loss"]) == ("faster", {"y": 0})
    assert summary["speedup"] == pytest.approx(2, rel=0.01)
    assert "plain enqueues (the engine cannot be captured" in summary["method"] and "timed in turn" in summary["method"]


@pytest.mark.parametrize(
    ("flag", "option"),
    [
        ("staticPlugins", lambda library: {"static_plugins": [library]}),
        ("dynamicPlugins", lambda library: {"dynamic_plugins": [library]}),
        ("setPluginsToSerialize", lambda library: {"version_compatible": True}),
    ],
)
def test_a_model_that_needs_a_plugin_is_tuned_against_its_default_route(simulate, tune, flag, option, tmp_path):
    simulate(effects={"-copy_ppg=off": {"time": 0.5, "error": 1}}, gpu_ms=2)
    library, case = models.plugin(tmp_path, f"Swept_{flag}")
    flags = [f"--onnx={case.model}", f"--{flag}={library}", "--saveEngine=best.plan"]
    summary = tune(*flags, "--tuneBuildRoutes=-copy_ppg=*")
    assert (summary["verdict"], summary["reference"]) == ("keep-default", "default-route")
    assert summary["trials"]["inaccurate"] == 1
    with pytest.raises(tuner.TunerError, match=next(iter(option(library)))):
        tuner.load_engine("best.plan")
    run = tuner.load_engine("best.plan", **option(library))
    assert run({"x": np.arange(4, dtype=np.float32)})["y"].tolist() == [0, 2, 4, 6]


def test_with_no_expression_the_live_list_is_searched_less_its_unsafe_knobs(simulate, tune, tmp_path):
    simulate(knobs=["-copy_ppg", "-force_conv_nhwc"], effects={"-copy_ppg=off": {"time": 0.5}}, gpu_ms=2)
    models.dense(tmp_path / "model.onnx")
    fixed = ["--builderOptimizationLevel=3", "--noTF32", "--maxAuxStreams=0", "--sparsity=disable"]
    summary = tune("--onnx=model.onnx", *fixed)
    assert (summary["verdict"], summary["route"]) == ("faster", "-copy_ppg=off")


def test_a_broken_install_that_only_a_build_reveals_stops_the_sweep_at_once(simulate, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reason = "API Usage Error (Unable to load library: libnvinfer_builder_resource.so.11)"
    simulate(effects={"-builder:optimization_level=3": {"fail": reason}})
    ran = cli("run", f"--onnx={models.dense(tmp_path / 'model.onnx')}", "--tuneBuildRoutes=-copy_ppg=*")
    assert (ran.code, ran.err.count("--force-reinstall"), trials()) == (2, 1, [])


def test_a_long_build_says_how_long_it_has_taken(rig, cli, monkeypatch):
    monkeypatch.setattr("tuner.core.progress._HEARTBEAT_SECONDS", 0.1)
    rig.script(build_seconds=0.6)
    ran = cli(*rig.sweep("--setBuildRoute=-a=on"))
    assert ran.code == 0 and re.search(r"^Trying .*: 0:\d\d so far$", ran.err, re.MULTILINE)


def test_a_saved_plan_is_timed_at_its_own_shapes_with_no_model(sweep):
    flags = ["--loadEngine=best.plan", "--useProfile=1", "--dumpLayerInfo", "--json", *QUICK]
    done = run_tuner(["run", *flags], sweep[0], environment(effects=EFFECTS, gpu_ms=2))
    assert done.returncode == 0, done.stderr
    ran = json.loads(done.stdout)["engine_run"]
    assert (ran["shapes"], ran["profiles"][0]["x"]["max"], bool(ran["layers"])) == ("x:16x16", [4, 16], True)


def test_a_sweep_of_the_first_release_goes_on_and_reports_the_route_that_it_sent(simulate, tune, tmp_path):
    simulate(knobs=["-copy_ppg", "-reshape_ppg"], effects={"-copy_ppg=off": {"time": 0.5}}, gpu_ms=2)
    models.dense(tmp_path / "model.onnx")
    fixed = ["--builderOptimizationLevel=3", "--noTF32", "--maxAuxStreams=0", "--noBuilderCache"]
    tune("--onnx=model.onnx", "--maxTrials=1", "--tuningSearch=fast", *fixed)
    cache = tmp_path / "model.tuning.jsonl"
    cache.write_text(re.sub(r'"revision": ?\d+', '"revision": 0', cache.read_text()))
    summary = tune("--continue", "--maxTrials=3", "--saveEngine=best.plan")
    sent = plan_header(tmp_path / "best.plan")["route"]
    assert sent == summary["native_route"] == "-copy_ppg=off"


def test_a_search_of_precisions_shows_plain_fp16_beside_its_winner(simulate, tune, tmp_path):
    simulate(gpu_ms=2)
    models.dense(tmp_path / "model.onnx")
    rule = ["--accuracyAlgorithm=cos", "--accuracyThreshold=0.01", "--accuracyConfidence=0"]
    [recipe] = tune("--onnx=model.onnx", "--tunePrecision", *rule, "--maxTrials=2")["recipes"]
    assert (recipe["name"], recipe["passes"]) == ("all fp16", True)
