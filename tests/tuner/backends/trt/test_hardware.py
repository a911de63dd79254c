"""Checks that hold for any TensorRT. Each runs on the stand-in and, marked `gpu`, on real hardware."""

import contextlib

import numpy as np
import pytest

import tuner
from tests.tuner.backends.trt import models
from tests.tuner.backends.trt.commands import route_of, trials
from tuner.backends import BACKENDS
from tuner.core.errors import BuildError
from tuner.settings import Settings
from tuner.settings.forms import read_settings

INPUTS, EXPECTED = models.dense_sample()
TF32_ERROR = 0.05


@pytest.fixture
def build(tmp_path):
    """Gives a back end and what it built of a route."""

    def build(route, case=None, name="tensorrt", **flags):
        case = case or models.Case(models.dense(tmp_path / "model.onnx"), [])
        backend = BACKENDS[name].open(read_settings(flags, tmp_path))
        return backend, backend.build(case.model, route, case.profiles, tmp_path)

    return build


def test_tensorrt_says_that_it_used_a_route_and_refuses_an_unknown_knob(machine, build):
    machine()
    assert build({"-copy_ppg": "off"})[1].notes == ()
    with pytest.raises(BuildError, match="is not a valid knob"):
        build({"-no_such_knob": "on"})


def test_the_compiler_takes_a_route_that_spells_out_every_searched_default(machine, build, capfd):
    machine()
    listed = BACKENDS["tensorrt"].open(Settings()).knobs([])
    route = {name: listed.knobs[name].default for name in listed.searched}
    assert build(route, tuneBuildRoutes="-.*=*")[1].notes == ()
    assert len(listed.searched) > 150 and "invalid compilation option" not in capfd.readouterr().err


def test_a_bad_value_that_got_past_our_check_is_caught_in_the_raw_output(machine, build, monkeypatch):
    machine()
    monkeypatch.setattr("tuner.backends.trt.route_proof.check_values", lambda route, knobs: None)
    with pytest.raises(BuildError, match="ignored part of the route"):
        build({"-copy_ppg": "maybe"})


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ({"memPoolSize": "workspace:512", "builderOptimizationLevel": 1, "maxAuxStreams": 1}, "around a CUDA graph"),
        ({"sparsity": "enable", "tacticSources": "-JIT_CONVOLUTIONS", "refit": True, "noTF32": True}, "TF32 off"),
        ({"hardwareCompatibilityLevel": "ampere+"}, "TF32 on"),
        ({"versionCompatible": True}, "TF32 on"),
        ({"stripWeights": True, "model": "model.onnx"}, "TF32 on"),
        ({"versionCompatible": True, "excludeLeanRuntime": True, "tempfileControls": "temporary:deny"}, "TF32 on"),
        ({"allowWeightStreaming": True, "weightStreamingBudget": "50%"}, "CUDA events"),
        ({"allocationStrategy": "runtime", "persistentCacheRatio": 0.5, "useManagedMemory": True}, "TF32 on"),
        ({"avgTiming": 1, "maxTactics": 4, "markDebug": "h", "profilingVerbosity": "none"}, "CUDA events"),
        ({"noCudaGraph": True, "noSpinWait": True}, "around plain enqueues,"),
        ({"includeDataTransfers": True, "device": 0}, "transfers included"),
    ],
)
def test_each_flag_gives_an_engine_that_is_timed_and_right(machine, build, flags, method):
    machine()
    backend, built = build({}, **flags)
    with contextlib.closing(backend.load(built.engine)) as engine:
        assert min(engine.time(INPUTS, 5)) > 0 and method in engine.method
        np.testing.assert_allclose(engine.run(INPUTS)["y"], EXPECTED["y"], atol=TF32_ERROR)


def test_a_shared_timing_cache_is_written_and_read_back(machine, build, tmp_path):
    machine()
    for value in ("on", "off"):
        assert build({"-copy_ppg": value}, timingCacheFile="timing.cache")[1].notes == ()
    assert (tmp_path / "timing.cache").stat().st_size


@pytest.mark.parametrize(("name", "knobs"), [("tensorrt", "-copy_ppg=*"), ("tensorrt-rtx", "-builder:tf32=*")])
def test_a_sweep_over_two_profiles_delivers_an_engine_that_it_checked(machine, tune, name, knobs, tmp_path):
    machine(name, gpu_ms=2)
    models.dense(tmp_path / "model.onnx", "batch")
    profiles = ["--profile=0", "--minShapes=x:1x16", "--maxShapes=x:4x16", "--profile=1", "--optShapes=x:32x16"]
    flags = [f"--backend={name}", "--onnx=model.onnx", "--saveEngine=best.plan", *profiles, "--useProfile=1"]
    summary = tune(*flags, f"--tuneBuildRoutes={knobs}")
    assert summary["verdict"] in ("faster", "keep-default", "unconfirmed")
    assert [(row["status"] in ("ok", "duplicate"), row["notes"]) for row in trials()] == [(True, [])] * 2
    assert route_of("best.plan") == summary["route"]
    inputs, expected = models.dense_sample(3)
    np.testing.assert_allclose(
        tuner.load_engine("best.plan", backend=name)(inputs)["y"], expected["y"], atol=TF32_ERROR
    )


def test_fp16_and_int8_regions_run_and_are_close_but_not_exact(machine, tune, tmp_path):
    machine(gpu_ms=2)
    models.two_regions(tmp_path / "model.onnx")
    flags = ["--shapes=x:8x64", "--noTF32", "--accuracyAlgorithm=relL2", "--accuracyThreshold=0.1"]
    summary = tune("--onnx=model.onnx", "--setBuildRoute=-precision:up.*=fp16 -precision:down.*=int8", *flags)
    assert summary["verdict"] == "built" and 1e-3 < summary["loss"]["y"] < 0.1
