"""TensorRT 10.3, on a stand-in that lacks all that its real bindings lack."""

import numpy as np
import pytest

import tuner
from tests.standins.trt_setup import plan_header
from tests.tuner.backends.trt import models
from tests.tuner.backends.trt.commands import trials
from tuner.backends.doctor import ASSUMPTIONS, try_assumption
from tuner.backends.trt import releases
from tuner.core.errors import EngineError, TunerError

RELEASE = "10.3.0"
LEVEL_5 = "-builder:optimization_level=5"


@pytest.fixture
def device(device):
    device.reset(release=RELEASE)
    return device


def test_a_sweep_searches_the_builders_knobs_and_its_engine_runs(simulate, tune, tmp_path):
    simulate(release=RELEASE, gpu_ms=2, effects={LEVEL_5: {"time": 0.5}})
    models.dense(tmp_path / "model.onnx")
    summary = tune(
        "--onnx=model.onnx", "--tuningSearch=fast", "--noTF32", "--maxAuxStreams=0", "--saveEngine=best.plan"
    )
    assert (summary["verdict"], summary["route"], summary["native_route"]) == ("faster", LEVEL_5, "")
    assert len(trials()) == 5
    inputs, expected = models.dense_sample()
    np.testing.assert_allclose(tuner.load_engine("best.plan")(inputs)["y"], expected["y"], atol=1e-5)


def test_precision_regions_are_converted(simulate, tune, tmp_path):
    simulate(release=RELEASE)
    models.two_regions(tmp_path / "model.onnx")
    route = "--setBuildRoute=-precision:up.*=fp16 -precision:down.*=int8"
    tune("--onnx=model.onnx", "--shapes=x:8x64", route, "--saveEngine=mixed.plan")
    assert {"Cast", "QuantizeLinear"} <= {operator for _, operator in plan_header(tmp_path / "mixed.plan")["nodes"]}


def test_it_lists_only_the_knobs_that_it_has_and_says_why(backend):
    listed = backend(dryRun=True).knobs([])
    names = {name.removeprefix("-builder:") for name in listed.knobs}
    assert names == {"optimization_level", "tf32", "max_aux_streams", "sparsity", "avg_timing"}
    assert "10.3.0 has no build routes" in listed.notes[0]
    assert "does not have it" in backend().precision.device().lacks["FLOAT4E2M1"]


@pytest.mark.parametrize(
    "flags",
    [
        {"maxTactics": 3},
        {"tilingOptimizationLevel": 1},
        {"l2LimitForTiling": 1024},
        {"distributiveIndependence": True},
        {"monitorMemory": True},
        {"markUnfusedTensorsAsDebugTensors": True},
        {"decomposableAttentions": "*"},
        {"enablePluginOverride": True},
        {"hardwareCompatibilityLevel": "sameComputeCapability"},
        {"preview": "+runtimeActivationResize"},
    ],
    ids=lambda flags: next(iter(flags)),
)
def test_a_flag_that_came_later_is_refused_by_name(build, flags):
    with pytest.raises(TunerError, match=f"10.3.0 does not have what --{next(iter(flags))}"):
        build(**flags)


@pytest.mark.parametrize("route", ["-copy_ppg=off", "-builder:max_tactics=3", "-builder:tiling_optimization_level=2"])
def test_a_route_from_a_later_release_is_never_built_without_its_knobs(build, route):
    with pytest.raises(TunerError, match=f"10.3.0 .*{route.partition('=')[0]}"):
        build(route)


def test_its_own_tactic_sources_are_taken(build):
    assert plan_header(build(tacticSources="-cublasLt,+CUDNN").engine)["tactic_sources"] == 0b101


def test_an_engine_that_may_lack_its_weights_is_not_run(backend, build):
    with pytest.raises(EngineError, match="without its weights"):
        backend().load(build(stripWeights=True, skipInference=True).engine)


def test_the_doctor_skips_what_it_does_not_have(backend, tmp_path):
    findings = {name: try_assumption(name, backend(), tmp_path).status for name in ASSUMPTIONS}
    assert {name: status for name, status in findings.items() if status != "ok"} == dict.fromkeys(
        ("route", "bad value", "cache key", "aliasing"), "skipped"
    )


def test_an_older_release_is_refused(device):
    import tensorrt

    device.reset(release="8.6.1")
    with pytest.raises(TunerError, match=r"8\.6\.1 is too old"):
        releases.check_version(tensorrt)
